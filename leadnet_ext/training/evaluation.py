"""Evaluation that encodes each row once, and runs episodes in batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from leadnet_ext.data import Episodes, EpisodeSampler
from leadnet_ext.models import LeadNet
from leadnet_ext.nn import Head, ProtoNetHead
from leadnet_ext.training.inputs import Inputs, device_of, encode_rows
from leadnet_ext.training.loop import Progress
from leadnet_ext.training.scores import Evaluation, Interval, Predictions
from leadnet_ext.training.seeding import seeded

# Support and query rows per call of the head.
_ROWS_PER_CALL = 4800


def wants_view(head: nn.Module, inputs: Inputs, n_shot: int, view: bool | None) -> bool:
    """By default a view is drawn at one shot, where the support alone has no pair of a class."""
    if view and inputs.augmentation is None:
        raise ValueError("view=True needs inputs with an augmentation to draw the view from")
    wanted = n_shot == 1 if view is None else view
    return wanted and inputs.augmentation is not None and getattr(head, "uses_view", True)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


class EpisodeSet:
    """The first ``count`` episodes of a sampler, ready to be put to any number of models."""

    def __init__(
        self,
        inputs: Inputs | Tensor,
        sampler: EpisodeSampler,
        count: int,
        *,
        view: bool | None = None,
        progress: Progress | None = None,
    ) -> None:
        if count < 1:
            raise ValueError(f"the number of episodes must be 1 or more, got {count}")
        self.inputs, self.sampler, self.view, self.progress = (
            Inputs.of(inputs),
            sampler,
            view,
            progress,
        )
        self.episodes: Episodes = sampler.episodes(0, count)
        used = torch.zeros(len(sampler.labels), dtype=torch.bool)
        used[self.episodes.support] = used[self.episodes.query] = True
        self.rows = used.nonzero()[:, 0]
        position = used.cumsum(0) - 1
        self._support, self._query = position[self.episodes.support], position[self.episodes.query]

    def features(self, model: LeadNet, *, augment: bool = False) -> Tensor:
        """Of ``rows``: those that the episodes use."""
        device = device_of(model)
        with _evaluating(model), seeded(self.sampler.seed % 2**63):
            return encode_rows(
                model.backbone,
                self.inputs,
                self.rows,
                device=device,
                augment=augment,
                progress=self.progress,
            )

    def predict(self, model: LeadNet, features: Tensor | None = None) -> Predictions:
        features = self.features(model) if features is None else features
        viewed = wants_view(model.head, self.inputs, self.sampler.n_shot, self.view)
        views = self.features(model, augment=True) if viewed else None
        return self.predict_features(cast(Head, model.head), features, views)

    def predict_features(
        self, head: Head, features: Tensor, views: Tensor | None = None
    ) -> Predictions:
        device, count = features.device, len(self.episodes)
        size = max(1, _ROWS_PER_CALL // (self._support.shape[1] + self._query.shape[1]))
        size *= 16 if device.type == "cuda" else 1
        parts = (self._support, self.episodes.support_labels, self._query)
        labels, context, finite = [], [], []
        with _evaluating(head):
            rows = head.encode(features)
            view_rows = None if views is None else head.encode(views)
            for support, support_labels, query in zip(
                *(part.to(device).split(size) for part in parts), strict=True
            ):
                details = head.details(
                    rows[support],
                    support_labels,
                    rows[query],
                    support_view=None if view_rows is None else view_rows[support],
                    n_way=self.sampler.n_way,
                )
                best = details.scores.max(-1)
                labels.append(best.indices)
                finite.append(best.values.isfinite().all())
                context.append(details.v.mean(-2))
                if self.progress:
                    self.progress("Episodes", min(len(labels) * size, count), count)
        if not torch.stack(finite).all():
            raise FloatingPointError("the model's scores are not finite, so it has no accuracy")
        return Predictions(self.episodes, torch.cat(labels).cpu(), torch.cat(context).cpu())

    def accuracy(self, model: LeadNet) -> float:
        """The mean over the episodes, in percent."""
        return float(self.predict(model).percents.mean())


def plain_prototypes(features: Tensor) -> Head:
    """The cosine prototype classifier, which needs no training."""
    return ProtoNetHead(features.shape[-1]).to(features)


def evaluate(
    model: LeadNet,
    inputs: Inputs | Tensor,
    sampler: EpisodeSampler,
    n_episodes: int = 10_000,
    *,
    protonet: LeadNet | None = None,
    view: bool | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Score ``model`` and a ProtoNet on the sampler's first ``n_episodes`` episodes.

    Without a trained ``protonet``, it is the cosine prototype classifier on ``model``'s features.
    """
    tasks = EpisodeSet(inputs, sampler, n_episodes, view=view, progress=progress)
    features = tasks.features(model)
    ours = tasks.predict(model, features)
    if protonet is None:
        theirs = tasks.predict_features(plain_prototypes(features), features)
    else:
        theirs = tasks.predict(protonet, features if protonet.backbone is model.backbone else None)
    return Evaluation(
        n_way=sampler.n_way,
        n_shot=sampler.n_shot,
        n_query=sampler.n_query,
        n_episodes=n_episodes,
        leadnet=ours.scores(sampler.labels),
        protonet=theirs.scores(sampler.labels),
        protonet_trained=protonet is not None,
        gain=Interval.of(ours.percents - theirs.percents),
    )
