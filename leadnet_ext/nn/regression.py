"""Few-shot regression with one attribute per task: ridge heads, and Eq. 5."""

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.labels import per_row
from leadnet_ext.nn.maps import LinearMaps
from leadnet_ext.nn.mixed_options import require_sizes
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.scorer import Scorer
from leadnet_ext.reference import checks

_NOISE_FLOOR = 1e-6


def read_task(
    dim: int, support: Tensor, targets: Tensor, query: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Check a task. Return its support, targets and mask in full, with masked rows set to 0."""
    for name, rows in (("support", support), ("query", query)):
        shape = checks.tensor(name, rows, support)
        if len(shape) < 2 or shape[-1] != dim or shape[:-2] != support.shape[:-2]:
            sizes = [*map(str, support.shape[:-2]), "rows", str(dim)]
            raise checks.bad_shape(name, f"[{', '.join(sizes)}]", shape)
    if support.shape[-2] == 0:
        raise ValueError("support must have at least one row, got none")
    targets = per_row("support_targets", targets, support, checks.FLOATS)
    if mask is None:
        return support, targets, torch.ones_like(targets, dtype=torch.bool)
    mask = per_row("support_mask", mask, support, checks.BOOLS)
    return support.where(mask.unsqueeze(-1), 0), targets.where(mask, 0), mask


class RegressionHead(nn.Module):
    """Each attribute predicts from the support, and the task's context v weighs them."""

    kind: ClassVar[str]
    config: dict[str, Any]
    """JSON-ready keywords from which `type(head)(**config)` rebuilds the head."""

    def attributes(
        self, support: Tensor, targets: Tensor, query: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def details(
        self,
        support: Tensor,
        support_targets: Tensor,
        query: Tensor,
        *,
        support_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each attribute's prediction `[..., Q, C]`, and v `[..., C]`."""
        support, targets, mask = read_task(
            self.config["dim"], support, support_targets, query, support_mask
        )
        predictions, logits = self.attributes(support, targets, query, mask)
        dtype = torch.promote_types(query.dtype, targets.dtype)
        return predictions.to(dtype), logits.softmax(-1).to(dtype)

    def forward(
        self,
        support: Tensor,
        support_targets: Tensor,
        query: Tensor,
        *,
        support_mask: Tensor | None = None,
    ) -> Tensor:
        """Support `[..., M, D]`, targets `[..., M]`, queries `[..., Q, D]` -> `[..., Q]`."""
        predictions, v = self.details(support, support_targets, query, support_mask=support_mask)
        return (predictions * v.unsqueeze(-2)).sum(-1)

    def loss(
        self,
        support: Tensor,
        support_targets: Tensor,
        query: Tensor,
        query_targets: Tensor,
        *,
        support_mask: Tensor | None = None,
    ) -> Tensor:
        """The mean squared error on the queries."""
        predictions = self(support, support_targets, query, support_mask=support_mask)
        targets = per_row("query_targets", query_targets, query, checks.FLOATS)
        return (predictions - targets).square().mean()


class RidgeHead(RegressionHead):
    """A ridge regression in each attribute space, weighted by its evidence for the support.

    A ridge regression is a Gaussian process, so v is the exact posterior over attributes. The
    solve is in float64, where the noise can be small enough to fit exact targets. It is cubic in
    the smaller of M and `map_dim`.
    """

    kind = "ridge"

    def __init__(self, dim: int, n_attributes: int, *, map_dim: int = 8) -> None:
        super().__init__()
        require_sizes(dim=dim, n_attributes=n_attributes, map_dim=map_dim)
        self.config = {"dim": dim, "n_attributes": n_attributes, "map_dim": map_dim}
        self.maps = LinearMaps(HeadOptions(dim, n_attributes, map_dim=map_dim))
        self.shift = nn.Parameter(0.1 * torch.randn(n_attributes, map_dim))
        self.log_noise = nn.Parameter(torch.full((n_attributes,), math.log(0.01)))
        self.log_prior = nn.Parameter(torch.zeros(n_attributes))

    def attributes(
        self, support: Tensor, targets: Tensor, query: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(support.device.type, enabled=False):
            z, z_query = (self._spaces(rows) for rows in (support, query))  # [..., C, rows, E]
        z, y = z * mask[..., None, :, None], targets.double()[..., None, :, None]
        noise = (self.log_noise.double().exp() + _NOISE_FLOOR)[:, None, None]
        dual = z.shape[-2] <= z.shape[-1]
        gram = z @ z.mT if dual else z.mT @ z
        size = gram.shape[-1]
        gram = gram + noise * torch.eye(size, dtype=gram.dtype, device=gram.device)
        root, failed = torch.linalg.cholesky_ex(gram)
        solved = torch.cholesky_solve(y if dual else z.mT @ y, root)
        weights = z.mT @ solved if dual else solved
        misfit = ((y - z @ weights).square() / noise).sum((-2, -1)) + weights.square().sum((-2, -1))
        log_det = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_det = log_det + (mask.sum(-1, keepdim=True) - size) * noise.flatten().log()
        logits = (self.log_prior - (misfit + log_det) / 2).where(failed == 0, torch.nan)
        return (z_query @ weights).squeeze(-1).mT, logits

    def _spaces(self, rows: Tensor) -> Tensor:
        points = self.maps.spaces(self.maps(rows.to(self.shift.dtype))) + self.shift
        return points.double().transpose(-3, -2)


class NeighbourAverage(Scorer):
    """Eq. 5 in each attribute space: the support's targets, averaged by similarity."""

    def forward(self, support: Tensor, targets: Tensor, query: Tensor, bias: Tensor) -> Tensor:
        """`bias [..., M, C]`, or `[..., M, 1]`, is each row's log-weight -> `[..., Q, C]`."""
        return ops.weighted_average(
            self.maps.similarity(self.maps(query), self.maps(support)),
            targets.unsqueeze(-1),
            bias=bias.unsqueeze(-3),
            temperature=self.temperature,
        ).squeeze(-1)


class AverageHead(RegressionHead):
    """Eq. 5 in each attribute space, weighted by a network on the support's (row, target) pairs.

    With one attribute it is the paper's ProtoNet for regression. It never predicts outside the
    range of the support's targets: prefer `RidgeHead`.
    """

    kind = "average"

    def __init__(
        self,
        dim: int,
        n_attributes: int,
        *,
        map_dim: int = 16,
        hidden_dim: int = 64,
        temperature: float = 0.1,
        learn_temperature: bool = True,
    ) -> None:
        super().__init__()
        self.config = {"dim": dim, "n_attributes": n_attributes, "map_dim": map_dim}
        self.config |= {"hidden_dim": hidden_dim, "temperature": temperature}
        self.config |= {"learn_temperature": learn_temperature}
        self.average = NeighbourAverage(HeadOptions(**self.config))
        self.pair = nn.Linear(dim + 1, hidden_dim)
        self.classifier = nn.Linear(hidden_dim, n_attributes)

    @classmethod
    def paper(cls, dim: int, n_attributes: int, **options: Any) -> Self:
        """Eq. 5 as printed, with no temperature."""
        printed: dict[str, Any] = {"temperature": 1.0, "learn_temperature": False}
        return cls(dim, n_attributes, **printed | options)

    def attributes(
        self, support: Tensor, targets: Tensor, query: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        kept = mask.unsqueeze(-1).to(support.dtype)
        pairs = self.pair(torch.cat([support, targets.unsqueeze(-1).to(support.dtype)], -1)).relu()
        logits = self.classifier((pairs * kept).sum(-2) / kept.sum(-2).clamp_min(1))
        return self.average(support, targets, query, kept.log()), logits
