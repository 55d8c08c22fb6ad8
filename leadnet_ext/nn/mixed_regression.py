"""Regression with mixed attributes: each point lies on one of C curves, nobody says which."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from leadnet_ext.nn.labels import per_row, pick
from leadnet_ext.nn.mixed_options import require_sizes
from leadnet_ext.nn.mixture import Mixture
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.regression import NeighbourAverage, read_task
from leadnet_ext.reference import checks

UNKNOWN = -1


def read_known(known: Tensor | None, rows: Tensor, n_attributes: int) -> Tensor:
    """Check each row's attribute, where -1 is unknown."""
    if known is None:
        return torch.full(rows.shape[:-1], UNKNOWN, device=rows.device)
    known = per_row("known", known, rows, checks.INTEGERS).long()
    if ((known < UNKNOWN) | (known >= n_attributes)).any():
        raise ValueError(f"known must be in 0..{n_attributes - 1}, or -1 where it is unknown")
    return known


class MixedRidgeHead(nn.Module):
    """A ridge regression for each attribute, fitted by expectation-maximisation from many starts.

    Curves that cross can be joined up in several ways. The likeliest is kept, which is the one
    that the features fit best: use smooth features, and no more than the curves need.

    >>> head = MixedRidgeHead(features.shape[-1], 3).fit(features, targets, positions=x)
    >>> head(query)  # [..., Q, C]: each curve's value
    """

    kind = "mixed_ridge"
    weight: Tensor
    noise: Tensor

    def __init__(self, dim: int, n_attributes: int, *, restarts: int = 64) -> None:
        super().__init__()
        self.config = {"dim": dim, "n_attributes": n_attributes, "restarts": restarts}
        require_sizes(**self.config)
        self.register_buffer("weight", torch.zeros(n_attributes, dim + 1, dtype=torch.float64))
        self.register_buffer("noise", torch.zeros((), dtype=torch.float64))

    def forward(self, query: Tensor) -> Tensor:
        """`[..., Q, D]` -> each attribute's prediction `[..., Q, C]`."""
        dim = self.config["dim"]
        if checks.tensor("query", query, self.weight)[-1:] != (dim,):
            raise checks.bad_shape("query", f"[..., {dim}]", query.shape)
        if self.noise == 0:
            raise ValueError("the head is not fitted yet: call fit(rows, targets) first")
        return (_with_ones(query) @ self.weight.double().T).to(query.dtype)

    @torch.no_grad()
    def fit(
        self,
        rows: Tensor,
        targets: Tensor,
        *,
        known: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Self:
        """Fit `rows [M, D]` and `targets [M]`. The search follows torch's generator.

        `known [M]` gives the attribute of some rows, and -1 for the rest. The search swaps two
        curves beyond random cuts through `positions [M, P]`: the rows, or better the raw inputs.
        """
        dim, n_attributes = self.config["dim"], self.config["n_attributes"]
        rows, targets, _ = read_task(dim, rows, targets, rows, None)
        positions = rows if positions is None else positions
        for name, value in (("rows", rows), ("positions", positions)):
            if len(checks.tensor(name, value, rows)) != 2 or len(value) != len(targets):
                raise checks.bad_shape(name, "[M, D], one set with a row per target", value.shape)
        if not (rows.isfinite().all() and targets.isfinite().all()):
            raise ValueError("rows and targets must be finite, got NaN or inf")
        known = read_known(known, rows, n_attributes)
        allowed = torch.arange(n_attributes, device=rows.device).unsqueeze(-1) == known
        centre, spread = targets.double().mean(), targets.double().std(correction=0)
        spread = spread.where(spread > 0, 1)
        y = (targets.double() - centre) / spread
        mixture = Mixture(_with_ones(rows), y, allowed | (known == UNKNOWN))
        best = mixture.search(positions.double(), self.config["restarts"])
        self.weight.copy_(best.weights * spread)
        self.weight[:, -1] += centre
        self.noise.copy_(best.noise * spread)
        return self


def _with_ones(rows: Tensor) -> Tensor:
    return nn.functional.pad(rows.double(), (0, 1), value=1.0)


class MixedAverageHead(nn.Module):
    """Eq. 5 in each attribute space, with a selector v(x, y) that sorts the points among them.

    By default each space averages over the support as v weighs it, the loss is a Gaussian
    mixture's, and v learns from that mixture's shares. `paper` and `minus` use the square loss
    of the fused prediction. All are less accurate than `MixedRidgeHead`.
    """

    def __init__(
        self,
        dim: int,
        n_attributes: int,
        *,
        map_dim: int = 16,
        hidden_dim: int = 64,
        printed: bool = False,
        selector: bool = True,
    ) -> None:
        super().__init__()
        self.printed = printed
        options = HeadOptions(
            dim,
            n_attributes,
            map_dim=map_dim,
            hidden_dim=hidden_dim,
            temperature=1.0 if printed else 0.01,
            learn_temperature=not printed,
        )
        self.average = NeighbourAverage(options)
        self.selector = None
        if selector:
            layers = [nn.Linear(dim + 1, hidden_dim), nn.ReLU()]
            layers += [] if printed else [nn.Linear(hidden_dim, hidden_dim), nn.ReLU()]
            self.selector = nn.Sequential(*layers, nn.Linear(hidden_dim, n_attributes))

    @classmethod
    def paper(cls, dim: int, n_attributes: int, **options: Any) -> Self:
        """Section 5.1 as printed."""
        return cls(dim, n_attributes, **{"printed": True} | options)

    @classmethod
    def minus(cls, dim: int, n_attributes: int, **options: Any) -> Self:
        """LeadNet⁻: no selector, so every space counts alike."""
        return cls.paper(dim, n_attributes, **{"selector": False} | options)

    def log_v(self, rows: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each attribute for each (row, target), `[..., R, C]`."""
        if self.selector is None:
            count = self.average.n_attributes
            return rows.new_full((*rows.shape[:-1], count), -math.log(count))
        pairs = torch.cat([rows, targets.unsqueeze(-1).to(rows.dtype)], -1)
        return self.selector(pairs).log_softmax(-1)

    def forward(self, support: Tensor, support_targets: Tensor, query: Tensor) -> Tensor:
        """Each attribute's prediction `[..., Q, C]`, from the support rows that v gives it."""
        support, targets, _ = read_task(self.average.dim, support, support_targets, query, None)
        log_v = self.log_v(support, targets)
        if self.printed:  # a row serves only its likeliest attribute, unless that leaves none
            chosen = log_v == log_v.amax(-1, keepdim=True)
            log_v = (chosen | ~chosen.any(-2, keepdim=True)).to(log_v.dtype).log()
        return self.average(support, targets, query, log_v)

    def loss(
        self,
        support: Tensor,
        support_targets: Tensor,
        query: Tensor,
        query_targets: Tensor,
        *,
        known: Tensor | None = None,
        noise: float = 0.1,
    ) -> Tensor:
        """`known [..., Q]` gives some queries' attribute, and -1 for the rest.

        `noise` is the mixture's deviation: lower it in training, from about that of the targets.
        """
        support, targets, _ = read_task(self.average.dim, support, support_targets, query, None)
        wanted = per_row("query_targets", query_targets, query, checks.FLOATS)
        known = read_known(known, query, self.average.n_attributes)
        if not noise > 0:
            raise ValueError(f"noise must be above 0, got {noise!r}")
        log_v = self.log_v(query, wanted)
        bias = (
            targets.new_zeros(*targets.shape, 1) if self.printed else self.log_v(support, targets)
        )
        errors = self.average(support, targets, query, bias) - wanted.unsqueeze(-1)
        if self.printed:
            loss = (log_v.exp() * errors).sum(-1).square().mean()
        else:
            log_p = -errors.square() / (2 * noise**2)
            shares = log_p.detach().softmax(-1)
            loss = -(2 * noise**2 * log_p.logsumexp(-1) + (shares * log_v).sum(-1)).mean()
        told = pick("known", errors.square() - log_v, known.clamp_min(0)).where(known != UNKNOWN, 0)
        return loss + told.sum() / (known != UNKNOWN).sum().clamp_min(1)
