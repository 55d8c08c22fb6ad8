"""A head as an easyfsl classifier, and the episode sampler behind easyfsl's interface."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from easyfsl.methods import FewShotClassifier
from torch import Tensor, nn
from torch.utils.data import Sampler

from leadnet_ext.data import EpisodeSampler, Labels
from leadnet_ext.nn import Head


class LeadNetClassifier(FewShotClassifier):
    """`head` on the features of `backbone`. Other keywords are `FewShotClassifier`'s."""

    def __init__(self, backbone: nn.Module | None, head: Head, **options: Any) -> None:
        super().__init__(backbone, **options)
        self.head = head
        self.view_features: Tensor | None = None

    def process_support_set(
        self, support_images: Tensor, support_labels: Tensor, support_view: Tensor | None = None
    ) -> None:
        """Keep the support's features, and those of an augmented view of it if one is given."""
        self.support_features = self.compute_features(support_images)
        self._raise_error_if_features_are_multi_dimensional(self.support_features)
        self.support_labels = support_labels
        self.view_features = None if support_view is None else self.compute_features(support_view)

    def forward(self, query_images: Tensor) -> Tensor:
        """Scores `[Q, N]`, whose columns follow the sorted distinct support labels."""
        if self.support_features.dim() != 2:
            raise RuntimeError("call process_support_set before classifying queries")
        query = self.compute_features(query_images)
        scores = self.head(
            self.support_features, self.support_labels, query, support_view=self.view_features
        )
        return self.softmax_if_specified(scores)

    @staticmethod
    def is_transductive() -> bool:
        return False


class TaskSampler(Sampler[list[int]]):
    """easyfsl's `TaskSampler`, seeded. `dataset` is any with `get_labels()`.

    Each pass gives new tasks, which depend only on `seed` and `epoch`. The default seed is drawn
    from torch's generator.
    """

    def __init__(
        self,
        dataset: Any,
        n_way: int,
        n_shot: int,
        n_query: int,
        n_tasks: int,
        *,
        seed: int | None = None,
        skip_small: bool = False,
    ) -> None:
        names = [str(label) for label in np.asarray(dataset.get_labels()).tolist()]
        self.episodes = EpisodeSampler(
            Labels.from_names({"label": names}),
            n_way,
            n_shot,
            n_query,
            seed=int(torch.randint(2**62, ())) if seed is None else seed,
            skip_small=skip_small,
        )
        self.n_way, self.n_shot, self.n_query, self.n_tasks = n_way, n_shot, n_query, n_tasks
        self.epoch = 0

    def __len__(self) -> int:
        return self.n_tasks

    def __iter__(self) -> Iterator[list[int]]:
        tasks = self.episodes.episodes(self.epoch * self.n_tasks, self.n_tasks)
        self.epoch += 1
        for support, query in zip(tasks.support, tasks.query, strict=True):
            yield support.tolist() + query.tolist()

    def episodic_collate_fn(
        self, items: Sequence[tuple[Tensor, Any]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
        """Support images and labels, query images and labels, and each label's true class."""
        support, query = items[: self.n_way * self.n_shot], items[self.n_way * self.n_shot :]
        labels = torch.arange(self.n_way)
        return (
            torch.stack([image for image, _ in support]),
            labels.repeat_interleave(self.n_shot),
            torch.stack([image for image, _ in query]),
            labels.repeat_interleave(self.n_query),
            [int(label) for _, label in support[:: self.n_shot]],
        )
