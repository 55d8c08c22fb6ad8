"""Loads the compiled libraries, and tells what they offer. Nothing is compiled here."""

import os
import platform
from pathlib import Path
from typing import Any

import torch  # loads libtorch, which the libraries link

try:
    from . import _C  # links the CPU library, which registers torch.ops.leadnet
except ImportError as error:
    raise ImportError(
        f"the compiled part of leadnet_ext did not load from {Path(__file__).parent} ({error})."
        " In a source checkout, run `pip install --no-build-isolation -e .`"
    ) from error

__version__ = _C.version
_CUDA_LIBRARY = Path(__file__).with_name("libleadnet_cuda.so")


def _load_cuda() -> str | None:
    """Load the CUDA kernels, or say why not."""
    if not _CUDA_LIBRARY.exists():
        return "this install of leadnet_ext was built without CUDA kernels"
    if not torch.version.cuda:
        return "this torch has no CUDA support"
    try:
        torch.ops.load_library(str(_CUDA_LIBRARY))
    except OSError as error:
        return f"the CUDA kernels did not load ({error.__cause__ or error})"
    return None


CUDA_PROBLEM = _load_cuda()


def set_cpu_isa(name: str) -> None:
    """Run the CPU kernels with `"avx512"`, `"avx2"` or `"baseline"`. The default is the best."""
    if not _C.select_isa(name.strip().lower()):
        raise ValueError(
            "the CPU instruction set (LEADNET_CPU_ISA) must be one that this machine has,"
            f" {' or '.join(_C.available_isas())}, got {name!r}"
        )


if os.environ.get("LEADNET_CPU_ISA"):
    set_cpu_isa(os.environ["LEADNET_CPU_ISA"])


def build_info() -> dict[str, Any]:
    """Versions, the CPU instruction set in use, and the state of the CUDA kernels."""
    problem = CUDA_PROBLEM or (None if torch.cuda.is_available() else "torch finds no GPU")
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "compiler": _C.compiler,
        "cpu_isa": _C.current_isa(),
        "cpu_isas": _C.available_isas(),
        "threads": torch.get_num_threads(),
        "cuda_built": _CUDA_LIBRARY.exists(),
        "cuda_usable": problem is None,
        "cuda_problem": problem,
    }
