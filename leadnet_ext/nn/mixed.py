"""LeadNet for mixed attributes per task (MAT): a label is of one attribute, nobody says which."""

from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from leadnet_ext.nn.labels import SupportLabels, pick, query_columns, read_support_labels
from leadnet_ext.nn.mixed_options import MIXED_MINUS, MIXED_PAPER, MixedOptions
from leadnet_ext.nn.pairs import PairGate, PairSelector
from leadnet_ext.nn.scorer import Scorer, log_softmax

_SELECTOR_SHOTS = 8  # rows of each label that `remember` shows to Eq. 11


class MixedAttributeHead(Scorer):
    """Sorts the labels 0..n_labels-1 into attributes, and learns a space for each attribute.

    A row has one label, such as "red" or "seven", and a label means the same in every task.
    `options` are the fields of `MixedOptions`.

    >>> head = MixedAttributeHead(64, 2, n_labels=16)
    >>> head.loss(support, support_labels, query, query_labels).backward()
    >>> head.remember(features, labels)  # once trained
    >>> head.predict(query)  # [..., Q, C]: a label in each space
    """

    kind = "mixed"
    keys: Tensor
    offered: Tensor

    def __init__(self, dim: int, n_attributes: int, n_labels: int, **options: Any) -> None:
        mixed = MixedOptions(dim, n_attributes, n_labels, **options)
        super().__init__(mixed.scoring())
        self.mixed = mixed
        self.table = None
        if mixed.selector == "table":
            self.table = nn.Parameter(0.01 * torch.randn(n_labels, n_attributes))
        self.selector = PairSelector(mixed) if mixed.selector == "pairs" else None
        self.gate = PairGate(mixed) if mixed.tau == "free" else None
        self.register_buffer("keys", torch.zeros(n_labels, dim))
        self.register_buffer("offered", torch.zeros(n_labels, n_attributes, dtype=torch.bool))

    @classmethod
    def paper(cls, dim: int, n_attributes: int, n_labels: int, **options: Any) -> Self:
        """Eq. 11 and 12 as printed. From scratch it does not separate the attributes."""
        return cls(dim, n_attributes, n_labels, **MIXED_PAPER | options)

    @classmethod
    def minus(cls, dim: int, n_attributes: int, n_labels: int, **options: Any) -> Self:
        """LeadNet⁻: Eq. 6 and 7, with neither selector nor τ."""
        return cls(dim, n_attributes, n_labels, **MIXED_MINUS | options)

    @property
    def config(self) -> dict[str, Any]:
        """JSON-ready keywords from which `MixedAttributeHead(**config)` rebuilds the head."""
        return asdict(self.mixed)

    def forward(
        self,
        support: Tensor,
        support_labels: Tensor,
        query: Tensor,
        query_labels: Tensor,
        *,
        support_mask: Tensor | None = None,
    ) -> Tensor:
        """The log-likelihood `[..., Q]` of each query's own label, which picks its attribute.

        Rows are `[..., R, D]` and labels `[..., R]` or `[R]`. A query whose label has no support
        row scores `-inf`.
        """
        return self._fit(support, support_labels, query, query_labels, support_mask)[0]

    def loss(
        self,
        support: Tensor,
        support_labels: Tensor,
        query: Tensor,
        query_labels: Tensor,
        *,
        support_mask: Tensor | None = None,
    ) -> Tensor:
        """Eq. 8, averaged over the queries whose label has a support row.

        With the table, each space is weighted by its share of the labels to the power
        `parsimony`. That charges for dividing an attribute, so spare spaces end up empty.
        """
        log_p, log_v = self._fit(
            support, support_labels, query, query_labels, support_mask, self.mixed.parsimony
        )
        counted = ~log_p.isneginf()
        loss = -log_p.where(counted, 0).sum() / counted.sum().clamp_min(1)
        if log_v is None:
            return loss
        use = (log_v.exp() * counted.unsqueeze(-1)).flatten(0, -2).sum(0)
        use = (use / counted.sum().clamp_min(1)).clamp_min(1e-12)
        divergence = (use * (use * self.n_attributes).log()).sum()
        return loss + self.mixed.evenness * divergence

    def spaces(self, rows: Tensor) -> Tensor:
        """Rows `[..., R, D]` in each attribute space, `[..., R, C, E]`."""
        self.check_rows("rows", rows)
        return self.maps.spaces(self.maps(rows))

    @torch.no_grad()
    def remember(self, rows: Tensor, labels: Tensor) -> None:
        """Store each label's prototype of `rows [R, D]`, and the space that it belongs to.

        They are the buffers `keys [n_labels, D]` and `offered [n_labels, C]`, which `predict`
        reads. Call it again whenever the weights or the features change.
        """
        self.check_rows("rows", rows)
        if rows.dim() != 2 or not len(rows) or not rows.isfinite().all():
            raise ValueError(f"rows must be finite, [R, D] and not empty, got {list(rows.shape)}")
        read = read_support_labels(rows, labels, None, self.mixed.n_labels)
        keys, count = read.means(rows)
        sorted_labels, order = read.columns.sort(stable=True)
        rank = (
            torch.arange(len(rows), device=rows.device) - (count.cumsum(0) - count)[sorted_labels]
        )
        few = order[rank < _SELECTOR_SHOTS]
        log_a = self._membership(rows[few], read._replace(columns=read.columns[few]))
        offered = (count > 0).unsqueeze(-1)
        if log_a is not None:
            offered = offered & nn.functional.one_hot(log_a.argmax(-1), self.n_attributes).bool()
        self.keys.copy_(keys)
        self.offered.copy_(offered)

    def predict(self, query: Tensor) -> Tensor:
        """`[..., Q, D]` -> `[..., Q, C]`: in each space, the nearest of the labels that it owns.

        A space that owns no label gives -1.
        """
        self.check_rows("query", query, self.keys)
        if not self.offered.any():
            raise ValueError("the head has no prototypes yet: call remember(rows, labels) first")
        if not query.isfinite().all():
            raise ValueError("query must be finite, got NaN or inf")
        rows = query.flatten(0, -2)
        similarity = self.maps.similarity(self.maps(rows), self.maps(self.keys))
        if self.kappa is not None:
            similarity = similarity * self.kappa(self.keys).softmax(-1)
        best = similarity.masked_fill(~self.offered, -torch.inf).argmax(-2)
        return best.where(self.offered.any(0), -1).unflatten(0, query.shape[:-1])

    def _membership(self, support: Tensor, labels: SupportLabels) -> Tensor | None:
        """The log-probability that each label is of each attribute, `[..., n_labels, C]`."""
        if self.table is not None:
            return log_softmax(self.table).expand(*support.shape[:-2], -1, -1)
        if self.selector is None:
            return None
        v = self.selector(support, labels, support, labels.columns).exp()
        return labels.means(v)[0].clamp_min(1e-12).log()

    def _fit(
        self,
        support: Tensor,
        support_labels: Tensor,
        query: Tensor,
        query_labels: Tensor,
        mask: Tensor | None,
        parsimony: float = 0.0,
    ) -> tuple[Tensor, Tensor | None]:
        """Each query's log-likelihood `[..., Q]`, and its log v `[..., Q, C]`."""
        self.check_rows("support", support)
        self.check_rows("query", query, support)
        if query.shape[:-2] != support.shape[:-2]:
            raise ValueError(
                f"query must have the support's leading sizes {list(support.shape[:-2])}, "
                f"got shape {list(query.shape)}"
            )
        labels = read_support_labels(support, support_labels, mask, self.mixed.n_labels)
        if labels.mask is not None:  # padding may hold anything, and NaN times 0 is NaN
            support = support.where(labels.mask.unsqueeze(-1), 0)
        own = query_columns(query, query_labels, None)
        own = pick("query_labels", labels.classes.unsqueeze(-2).expand(*own.shape, -1), own)
        keys, count = labels.means(support)

        log_a = log_v = tau = None
        if self.table is not None or self.mixed.tau == "tied":
            log_a = self._membership(support, labels)
        if self.table is not None:
            log_v = nn.functional.embedding(own, log_softmax(self.table))
        elif self.selector is not None:
            log_v = self.selector(support, labels, query, own)
        if self.gate is not None:
            tau = self.gate(query, own, keys)
        elif self.mixed.tau == "tied" and log_v is not None and log_a is not None:
            tau = (log_v.exp() @ log_a.exp().mT).clamp(1e-12, 1)
        bias = log_a if self.table is not None and log_a is not None else keys.new_zeros(())
        bias = torch.where((count == 0).unsqueeze(-1), -torch.inf, bias)
        log_context = None if log_v is None else log_v.unsqueeze(-2)
        if self.table is not None and log_context is not None and parsimony > 0:
            log_share = log_softmax(log_softmax(self.table).logsumexp(0))
            log_context = log_context + parsimony * log_share

        scores = self.maps.logits(
            self.maps(query),
            self.maps(keys),
            kappa_query=None if self.kappa is None else self.kappa(query).softmax(-1),
            kappa_key=None if self.kappa is None else self.kappa(keys).softmax(-1),
            bias=bias.unsqueeze(-3),
            tau=tau,
            log_context=log_context,
            temperature=self.temperature,
            fusion=self.mixed.fusion,
        )
        return pick("query_labels", scores, own), log_v
