"""The half of a head that scores queries against a summarised support set."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leadnet_ext.nn.maps import MAPS
from leadnet_ext.nn.networks import KappaNetwork
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.rows import EncodedRows
from leadnet_ext.reference import checks


def log_softmax(logits: Tensor) -> Tensor:
    """Over attributes, in at least float32, so that v sums to 1 under autocast too."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


class Task(NamedTuple):
    """All that scoring needs to know of a support set."""

    classes: Tensor  # [..., N]
    keys: Tensor  # [..., N, P], the prototypes' points less the origin
    origin: Tensor | None  # [..., 1, P]
    empty: Tensor | None  # [..., N], true for a class without rows
    log_v: Tensor | None  # [..., 1, C], or [..., N, C] with a context per class
    kappa_logits: Tensor | None = None  # [..., N, C]


class Scorer(nn.Module):
    """The maps, κ and the temperature: Eq. 6, 7 and 10 for a given context."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        self.options = options
        self.maps = MAPS[options.maps](options)
        self.kappa = KappaNetwork(options) if options.kappa else None
        self.log_temperature = None
        if options.learn_temperature:
            self.log_temperature = nn.Parameter(torch.full((), math.log(options.temperature)))

    @property
    def dim(self) -> int:
        return self.options.dim

    @property
    def n_attributes(self) -> int:
        return self.options.n_attributes

    @property
    def temperature(self) -> Tensor | float:
        if self.log_temperature is None:
            return self.options.temperature
        return self.log_temperature.exp()

    def check_rows(self, name: str, rows: Tensor | EncodedRows, like: Any = None) -> None:
        if not isinstance(rows, EncodedRows):
            checks.tensor(name, rows, like)
        elif rows.options != self.options:
            raise ValueError(f"{name} was encoded by a head with other options")
        shape = rows.shape
        if len(shape) < 2 or shape[-1] != self.dim:
            raise checks.bad_shape(name, f"[..., rows, {self.dim}]", shape)

    def fuse(self, task: Task, points: Tensor, kappa_logits: Tensor | None) -> Tensor:
        """Queries' points `[..., Q, P]` -> the output of `attribute_logits`, `[..., Q, N]`."""
        options, temperature = self.options, self.temperature
        kappa_query = kappa_key = bias = None
        if kappa_logits is not None and task.kappa_logits is not None:
            kappa_query, kappa_key = kappa_logits.softmax(-1), task.kappa_logits.softmax(-1)
            if options.rescale_kappa:  # a uniform κ then changes nothing
                temperature = temperature / options.n_attributes**2
        if task.empty is not None:
            bias = torch.zeros_like(task.empty, dtype=points.dtype)
            bias = bias.masked_fill(task.empty, -math.inf)[..., None, :, None]
        return self.maps.logits(
            points if task.origin is None else points - task.origin,
            task.keys,
            kappa_query=kappa_query,
            kappa_key=kappa_key,
            bias=bias,
            log_context=None if task.log_v is None else task.log_v.unsqueeze(-3),
            temperature=temperature,
            fusion=options.fusion,
            dropout_p=options.map_dropout if self.training else 0.0,
        )

    def log_probabilities(self, task: Task, fused: Tensor) -> Tensor:
        shared_v = self.options.context in ("evidence", "triplet") or self.n_attributes == 1
        if self.options.fusion == "per_attribute" and shared_v:
            return fused
        if task.empty is None:
            return fused.log_softmax(-1)
        empty = task.empty.unsqueeze(-2)  # an episode with no rows at all must not give NaN
        finite = fused.masked_fill(empty, torch.finfo(fused.dtype).min)
        return finite.log_softmax(-1).masked_fill(empty, -math.inf)

    def scores(self, task: Task, fused: Tensor) -> Tensor:
        return self.log_probabilities(task, fused) if self.options.normalize else fused

    def v(self, task: Task) -> Tensor:
        """The weight of each attribute for each class, `[..., N, C]`."""
        shape = (*task.classes.shape, self.n_attributes)
        if task.log_v is None:
            return task.keys.new_full(shape, 1 / self.n_attributes)
        return task.log_v.exp().expand(shape)
