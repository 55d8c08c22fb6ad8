"""LeadNet for PyTorch: fused ops (`ops`), their plain twins (`reference`) and heads (`nn`)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import nn, ops, reference
    from .native import __version__, build_info, set_cpu_isa

__all__ = ["__version__", "build_info", "nn", "ops", "reference", "set_cpu_isa"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `leadnet --help` does not wait for torch."""
    if name in ("nn", "ops", "reference"):
        return import_module(f".{name}", __name__)
    if name in __all__:
        return getattr(import_module(".native", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
