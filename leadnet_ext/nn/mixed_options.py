"""The options of `MixedAttributeHead`, with its presets."""

from dataclasses import dataclass
from typing import Any

from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.reference import checks


def require_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a positive int, got {size!r}")


@dataclass(frozen=True)
class MixedOptions:
    """Everything that defines the head apart from its weights. See docs/equations.md."""

    dim: int
    n_attributes: int
    n_labels: int
    map_dim: int = 32
    selector: str = "table"
    pooling: str = "mean"
    tau: str = "none"
    fusion: str = "per_attribute"
    kappa: bool = False
    temperature: float = 0.1
    hidden_dim: int = 64
    evenness: float = 0.0
    parsimony: float = 0.9

    def __post_init__(self) -> None:
        require_sizes(n_labels=self.n_labels)
        checks.option("selector", self.selector, ("table", "pairs", "none"))
        checks.option("tau", self.tau, ("none", "tied", "free"))
        checks.option("fusion", self.fusion, ("per_attribute", "paper"))
        checks.number("evenness", self.evenness)
        checks.number("parsimony", self.parsimony)
        if not 0 <= self.parsimony <= 1:
            raise ValueError(f"parsimony must be in 0..1, got {self.parsimony!r}")
        if self.tau == "tied" and self.selector == "none":
            raise ValueError("tau='tied' needs a selector to be tied to, got selector='none'")

    def scoring(self) -> HeadOptions:
        """Those that the maps, κ and the temperature read, checked."""
        shared = ("dim", "n_attributes", "map_dim", "hidden_dim", "pooling", "kappa", "temperature")
        return HeadOptions(
            **{name: getattr(self, name) for name in shared},
            learn_temperature=False,
            rescale_kappa=False,
        )


_PRINTED: dict[str, Any] = {"fusion": "paper", "kappa": True, "temperature": 1.0, "evenness": 0.0}
MIXED_PAPER = _PRINTED | {"selector": "pairs", "pooling": "sum", "tau": "free"}
MIXED_MINUS = _PRINTED | {"selector": "none"}
