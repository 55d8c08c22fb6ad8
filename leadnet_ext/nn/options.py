"""The options of a head, with the defaults and the two presets."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

_CHOICES = {
    "maps": ("linear", "diagonal", "none"),
    "metric": ("cosine", "projection", "sqeuclidean"),
    "fusion": ("per_attribute", "paper", "sum"),
    "context": ("evidence", "triplet", "one_vs_rest", "none"),
    "pooling": ("mean", "sum"),
    "omega_on": ("context", "kappa"),
}
_SIZES = ("dim", "n_attributes", "map_dim", "hidden_dim")
_FLAGS = (
    "center",
    "kappa",
    "rescale_kappa",
    "deep_context",
    "learn_temperature",
    "normalize",
    "prior",
)
_UPPER_BOUNDS = {
    "temperature": math.inf,
    "margin": math.inf,
    "balance": math.inf,
    "input_dropout": 1,
    "map_dropout": 1,
}


@dataclass(frozen=True)
class HeadOptions:
    """Everything that defines a head apart from its weights. docs/heads.md explains each field."""

    dim: int
    n_attributes: int
    maps: str = "linear"
    map_dim: int = 64
    center: bool = True
    metric: str = "cosine"
    fusion: str = "per_attribute"
    normalize: bool = True
    temperature: float = 0.1
    learn_temperature: bool = True
    input_dropout: float = 0.2
    map_dropout: float = 0.0
    kappa: bool = False
    rescale_kappa: bool = True
    context: str = "evidence"
    pooling: str = "mean"
    margin: float = 0.8
    deep_context: bool = False
    hidden_dim: int = 128
    omega_on: str = "context"
    balance: float = 0.1
    prior: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        for name in _SIZES:
            size = getattr(self, name)
            whole = isinstance(size, Integral) and not isinstance(size, bool)
            self._require(name, whole and size > 0, "a positive int")
        for name in _FLAGS:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name, bound in _UPPER_BOUNDS.items():
            value = getattr(self, name)
            in_range = isinstance(value, Real) and 0 <= float(value) < bound
            self._require(name, in_range, f"a number in [0, {bound})")
        self._require("temperature", self.temperature > 0, "above 0")
        self._require(
            "n_attributes", self.maps != "none" or self.n_attributes == 1, "1 with maps='none'"
        )
        self._require(
            "omega_on", self.kappa or self.omega_on != "kappa", "'context' unless kappa=True"
        )
        for field in fields(self):  # numpy's scalars would not survive JSON or safe loading
            plain: Any = field.type
            object.__setattr__(self, field.name, plain(getattr(self, field.name)))

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")


_PUBLISHED: dict[str, Any] = {
    "center": False,
    "temperature": 1.0,
    "learn_temperature": False,
    "input_dropout": 0.0,
    "kappa": True,
    "rescale_kappa": False,
    "pooling": "sum",
}
PAPER: dict[str, Any] = {**_PUBLISHED, "fusion": "paper", "context": "triplet"}
AUTHORS: dict[str, Any] = {
    **_PUBLISHED,
    "maps": "diagonal",
    "metric": "projection",
    "fusion": "sum",
    "normalize": False,
    "map_dropout": 0.5,
    "context": "one_vs_rest",
    "deep_context": True,
    "omega_on": "kappa",
    "balance": 1e-3,
}
