"""What an evaluation found: accuracy overall, per attribute and per class."""

import math
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from leadnet_ext.data import Episodes, Labels


class Interval(BaseModel):
    """A mean over episodes and the half-width of its 95% interval, in percent."""

    mean: float
    ci95: float

    @classmethod
    def of(cls, percents: Tensor) -> "Interval":
        """One episode says nothing of the spread, so its interval covers every accuracy."""
        count = len(percents)
        half_width = 1.96 * float(percents.std()) / math.sqrt(count) if count > 1 else 100.0
        return cls(mean=float(percents.mean()), ci95=half_width)

    def __str__(self) -> str:
        return f"{self.mean:.2f} ± {self.ci95:.2f}"


class AttributeScores(BaseModel):
    """The episodes labelled by one column."""

    accuracy: Interval
    n_episodes: int
    classes: list[str]
    class_accuracy: dict[str, float]
    confusions: list[tuple[str, str, int]]
    """(true class, predicted class, queries), for every pair that occurred."""
    chosen: list[int]
    """How many episodes gave each attribute space the most weight; empty with one space."""


class Scores(BaseModel):
    accuracy: Interval
    attributes: dict[str, AttributeScores]


class Evaluation(BaseModel):
    """LeadNet and ProtoNet on the same episodes."""

    n_way: int
    n_shot: int
    n_query: int
    n_episodes: int
    leadnet: Scores
    protonet: Scores
    protonet_trained: bool
    """Whether ProtoNet was trained alike, or takes plain prototypes of LeadNet's features."""
    gain: Interval
    """LeadNet less ProtoNet, episode by episode."""

    def results(self, **extra_metrics: float) -> dict[str, Any]:
        """As ``results.json`` holds it."""
        return {"metrics": self.metrics() | extra_metrics, "evaluation": self.model_dump()}

    def added_to(self, results: dict[str, Any], prefix: str) -> dict[str, Any]:
        """``results`` with this as a second test: ``<prefix>_evaluation``, and metrics likewise."""
        metrics = {f"{prefix}_{name}": value for name, value in self.metrics().items()}
        return results | {
            "metrics": results["metrics"] | metrics,
            f"{prefix}_evaluation": self.model_dump(),
        }

    def metrics(self) -> dict[str, float]:
        """A flat map: ``leadnet``, ``leadnet_ci95``, ``leadnet/<column>`` and so on."""
        intervals = {"leadnet": self.leadnet.accuracy, "protonet": self.protonet.accuracy}
        intervals["gain"] = self.gain
        flat = {name: interval.mean for name, interval in intervals.items()}
        flat |= {f"{name}_ci95": interval.ci95 for name, interval in intervals.items()}
        for name, scores in (("leadnet", self.leadnet), ("protonet", self.protonet)):
            flat |= {f"{name}/{column}": s.accuracy.mean for column, s in scores.attributes.items()}
        return flat


class Predictions:
    """A model's answers: ``labels`` ``[B, Q]`` in 0..N-1, and the episodes' context ``[B, C]``."""

    def __init__(self, episodes: Episodes, labels: Tensor, context: Tensor) -> None:
        self.episodes, self.labels, self.context = episodes, labels, context
        self.percents = (labels == episodes.query_labels).double().mean(-1) * 100

    def scores(self, labels: Labels) -> Scores:
        attributes = {
            labels.columns[column]: self._attribute(column, labels.classes[column])
            for column in self.episodes.column.unique().tolist()
        }
        return Scores(accuracy=Interval.of(self.percents), attributes=attributes)

    def _attribute(self, column: int, names: tuple[str, ...]) -> AttributeScores:
        mine = self.episodes.column == column
        classes = self.episodes.classes[mine]
        true = classes.gather(1, self.episodes.query_labels[mine]).flatten()
        predicted = classes.gather(1, self.labels[mine]).flatten()
        pairs, counts = (true * len(names) + predicted).unique(return_counts=True)
        total = true.bincount(minlength=len(names)).tolist()
        right = true[true == predicted].bincount(minlength=len(names)).tolist()
        accuracy = {n: 100 * r / t for n, r, t in zip(names, right, total, strict=True) if t}
        n_spaces = self.context.shape[-1]
        chosen = torch.bincount(self.context[mine].argmax(-1), minlength=n_spaces)
        return AttributeScores(
            accuracy=Interval.of(self.percents[mine]),
            n_episodes=len(classes),
            classes=list(accuracy),
            class_accuracy=accuracy,
            confusions=[
                (names[pair // len(names)], names[pair % len(names)], count)
                for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True)
            ],
            chosen=chosen.tolist() if n_spaces > 1 else [],
        )
