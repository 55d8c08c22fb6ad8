"""Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning", 2017."""

from typing import Any

from leadnet_ext.nn.head import Head
from leadnet_ext.nn.options import HeadOptions

_SHARED = ("dim", "metric", "temperature", "learn_temperature", "input_dropout", "center")


class ProtoNetHead(Head):
    """One space and no context: the features themselves, or a learned `dim × map_dim` map."""

    kind = "protonet"

    def __init__(
        self,
        dim: int,
        *,
        map_dim: int | None = None,
        metric: str = "cosine",
        temperature: float = 0.1,
        learn_temperature: bool = True,
        input_dropout: float = 0.0,
        center: bool = False,
    ) -> None:
        options = HeadOptions(
            dim,
            n_attributes=1,
            maps="none" if map_dim is None else "linear",
            map_dim=dim if map_dim is None else map_dim,
            context="none",
            metric=metric,
            temperature=temperature,
            learn_temperature=learn_temperature,
            input_dropout=input_dropout,
            center=center,
        )
        super().__init__(options)

    @property
    def config(self) -> dict[str, Any]:
        map_dim = None if self.options.maps == "none" else self.options.map_dim
        return {**{name: getattr(self.options, name) for name in _SHARED}, "map_dim": map_dim}
