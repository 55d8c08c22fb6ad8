"""What every single-attribute head does: from support and query rows to scores and a loss."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from leadnet_ext.nn.dropout import centred_dropout
from leadnet_ext.nn.episode import Features, check_episode, episode_rows
from leadnet_ext.nn.evidence import EvidenceContext
from leadnet_ext.nn.labels import SupportLabels, pick, query_columns, read_support_labels
from leadnet_ext.nn.omega import known_attributes, omega
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.prior import RowPrior
from leadnet_ext.nn.rows import EncodedRows, Rows
from leadnet_ext.nn.scorer import Scorer, Task, log_softmax
from leadnet_ext.nn.support_set import SupportSet
from leadnet_ext.nn.triplets import TripletContext
from leadnet_ext.reference.checks import readable


class Details(NamedTuple):
    """A head's scores, with what led to them."""

    scores: Tensor  # [..., Q, N]
    classes: Tensor  # [..., N], the label of each column
    v: Tensor  # [..., N, C]; equal along N unless the context is one-vs-rest
    kappa_query: Tensor | None  # [..., Q, C]
    kappa_key: Tensor | None  # [..., N, C]
    loss: Tensor | None  # given query_labels


class _Call(NamedTuple):
    """What the scores, the details and the loss of one call share."""

    labels: SupportLabels
    numbered: bool  # the caller's labels are the columns
    support: Rows
    query: Rows
    task: Task
    fused: Tensor


class Head(Scorer):
    """The base of `LeadNetHead` and `ProtoNetHead`. It keeps no state between calls."""

    kind: ClassVar[str]

    def __init__(self, options: HeadOptions) -> None:
        super().__init__(options)
        self.context: EvidenceContext | TripletContext | None = None
        if options.context == "evidence":
            self.context = EvidenceContext(options.n_attributes)
        elif options.context != "none":
            self.context = TripletContext(options)
        self.prior = RowPrior(options) if options.prior and options.context == "evidence" else None

    @property
    def config(self) -> dict[str, Any]:
        """JSON-ready keywords from which `type(head)(**config)` rebuilds the head."""
        return asdict(self.options)

    @property
    def uses_view(self) -> bool:
        """Whether `support_view` affects the scores."""
        return self.context is not None

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items())

    def forward(
        self,
        support: Features,
        support_labels: Tensor,
        query: Features,
        *,
        support_view: Features | None = None,
        support_mask: Tensor | None = None,
        n_way: int | None = None,
    ) -> Tensor:
        """Support `[..., M, D]`, its labels `[..., M]` or `[M]`, queries -> scores `[..., Q, N]`.

        Columns follow each episode's sorted distinct labels. `n_way=N` promises labels 0..N-1,
        and then nothing synchronises with the host; a class with no rows scores `-inf`.
        `support_view` is an augmented copy of the support, which joins the context and never the
        prototypes. Rows where `support_mask` is false are left out.
        """
        call = self._call(support, support_labels, query, support_view, support_mask, n_way)
        return self.scores(call.task, call.fused)

    def details(
        self,
        support: Features,
        support_labels: Tensor,
        query: Features,
        *,
        support_view: Features | None = None,
        support_mask: Tensor | None = None,
        n_way: int | None = None,
        query_labels: Tensor | None = None,
        task_attribute: Tensor | None = None,
        base_classes: Tensor | None = None,
    ) -> Details:
        """The call's scores with v and κ and, given `query_labels`, the value of `loss`."""
        call = self._call(support, support_labels, query, support_view, support_mask, n_way)
        task, loss = call.task, None
        if query_labels is not None:
            loss = self._loss(call, query_labels, task_attribute, base_classes)
        kappa_query, kappa_key = (
            None if logits is None else logits.softmax(-1)
            for logits in (call.query.kappa_logits, task.kappa_logits)
        )
        scores = self.scores(task, call.fused)
        return Details(scores, task.classes, self.v(task), kappa_query, kappa_key, loss)

    def loss(
        self,
        support: Features,
        support_labels: Tensor,
        query: Features,
        query_labels: Tensor,
        *,
        support_view: Features | None = None,
        support_mask: Tensor | None = None,
        n_way: int | None = None,
        task_attribute: Tensor | None = None,
        base_classes: Tensor | None = None,
    ) -> Tensor:
        """The head's own objective, averaged over queries.

        `balance` times Ω is added given `task_attribute [...]`, each episode's attribute, or
        `base_classes [..., N]`, each column's attribute. Both are in 0..C-1.
        """
        call = self._call(support, support_labels, query, support_view, support_mask, n_way)
        return self._loss(call, query_labels, task_attribute, base_classes)

    def spaces(self, rows: Tensor) -> Tensor:
        """Rows `[..., R, D]` in each attribute space, `[..., R, C, E]`."""
        self.check_rows("rows", rows)
        return self.maps.spaces(self.maps(rows))

    def encode(self, rows: Tensor) -> EncodedRows:
        """Do once all the work that depends on a single row of `[..., R, D]`.

        `encoded[index]` then stands for `rows[index]` in any call, until the weights change.
        """
        self.check_rows("rows", rows)
        features = rows.flatten(0, -2)
        if self.training and self.options.input_dropout > 0:
            features = centred_dropout(features, features, None, self.options.input_dropout)
        kappa_logits = None if self.kappa is None else self.kappa(features)
        terms = None
        if isinstance(self.context, TripletContext):
            terms = torch.cat(self.context.terms(features), -1)
        needed = kappa_logits is not None or terms is not None
        table = Rows(self.maps(features), features if needed else None, kappa_logits, terms)
        index = torch.arange(len(features), device=rows.device).view(rows.shape[:-1])
        return EncodedRows(table, index, self.options)

    @torch.no_grad()
    def fit(
        self,
        support: Tensor,
        support_labels: Tensor,
        *,
        support_view: Tensor | None = None,
        class_names: Sequence[str] | None = None,
    ) -> SupportSet:
        """Freeze support `[M, D]` and the present weights into a classifier, as in eval mode.

        `class_names` follow the sorted distinct labels. Past 256 rows, a triplet context is read
        from a small episode around each class, so that its cost is not cubic.
        """
        check_episode(self, support, support, support_view)
        if not isinstance(support, Tensor) or support.dim() != 2:
            raise ValueError(f"support must be one tensor [M, D], got shape {list(support.shape)}")
        sides = self._sides(support, support_view)
        for name, side in zip(("support", "support_view"), sides, strict=False):
            spoilt = (~side.isfinite()).any(-1).nonzero()[:, 0].tolist()
            if spoilt:
                raise ValueError(f"{name} must be finite, got NaN or inf in rows {spoilt[:10]}")
        labels = read_support_labels(support, support_labels, None, None)
        with torch.autocast(support.device.type, enabled=False):
            rows = [Rows(self.maps(side), side) for side in sides]
            task = self._task(rows, labels, bounded=True)
            if self.kappa is not None:
                task = task._replace(kappa_logits=self.kappa(labels.means(support)[0]))
        return SupportSet.freeze(self.options, self.state_dict(), task, class_names)

    def _sides(self, support: Any, view: Any) -> list[Any]:
        return [support] if view is None or not self.uses_view else [support, view]

    def _call(
        self,
        support: Features,
        support_labels: Tensor,
        query: Features,
        view: Features | None,
        mask: Tensor | None,
        n_way: int | None,
    ) -> _Call:
        check_episode(self, support, query, view)
        labels = read_support_labels(support, support_labels, mask, n_way)
        rate = self.options.input_dropout if self.training else 0
        *sides, rows = episode_rows(self.maps, self._sides(support, view), query, labels.mask, rate)
        task = self._task(sides, labels, may_be_empty=n_way is not None)
        if self.kappa is not None:
            assert sides[0].features is not None
            prototypes, _ = labels.means(sides[0].features)
            if rows.features is None:
                of_keys = self.kappa(prototypes)
            else:
                together = self.kappa(torch.cat([prototypes, rows.features], -2))
                of_keys, of_queries = together.split_with_sizes([labels.n_way, query.shape[-2]], -2)
                rows = rows._replace(kappa_logits=of_queries)
            task = task._replace(kappa_logits=of_keys)
        fused = self.fuse(task, rows.points, rows.kappa_logits)
        return _Call(labels, n_way is not None, sides[0], rows, task, fused)

    def _loss(
        self,
        call: _Call,
        query_labels: Tensor,
        task_attribute: Tensor | None,
        base_classes: Tensor | None,
    ) -> Tensor:
        task, options = call.task, self.options
        columns = query_columns(call.fused, query_labels, None if call.numbered else task.classes)
        as_printed = options.fusion == "paper"  # Eq. 8 does not renormalise Eq. 10
        log_p = call.fused if as_printed else self.log_probabilities(task, call.fused)
        loss = -pick("query_labels", log_p, columns).mean()
        known = known_attributes(task, task_attribute, base_classes)
        if known is not None and options.balance > 0:
            loss = loss + options.balance * omega(options, task, call.query, columns, known)
        if self.training and self.prior is not None and task.log_v is not None:
            loss = loss + self.prior.imitation(call.support.points, call.labels, task.log_v)
        return loss

    def _task(
        self,
        sides: list[Rows],
        labels: SupportLabels,
        *,
        may_be_empty: bool = False,
        bounded: bool = False,
    ) -> Task:
        keys, count = labels.means(sides[0].points)
        prior = None if self.prior is None else self.prior(keys, count)
        empty = (
            count == 0 if may_be_empty and not (readable(count) and count.numpy().all()) else None
        )
        origin = None
        if self.options.center:
            if empty is None:
                origin = keys.mean(-2, keepdim=True)
            else:
                present = count.count_nonzero(-1).clamp_min(1)[..., None, None]
                origin = keys.sum(-2, keepdim=True) / present
            keys = keys - origin
        task = Task(labels.classes, keys, origin, empty, None)
        if self.context is None:
            return task
        rows = sides[0]
        if len(sides) > 1:
            rows, labels = rows.join(sides[1]), labels.twice()
        if isinstance(self.context, TripletContext):
            assert rows.features is not None
            if bounded:
                logits = self.context.bounded(rows.features, labels)
            else:
                logits = self.context(rows.features, rows.triplet_terms, labels)
        else:
            points = rows.points if origin is None else rows.points - origin
            means, count = labels.means(points) if len(sides) > 1 else (keys, count)
            logits = self.context(points, labels, means, count, self.maps, self.temperature)
        return task._replace(log_v=log_softmax(logits if prior is None else logits + prior))
