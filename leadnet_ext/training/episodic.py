"""Episodic training of a LeadNet module, a batch of episodes a step."""

import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn

from leadnet_ext.data import Episodes, EpisodeSampler
from leadnet_ext.models import LeadNet
from leadnet_ext.training import distributed
from leadnet_ext.training.checkpoint import History
from leadnet_ext.training.evaluation import EpisodeSet, wants_view
from leadnet_ext.training.inputs import Encoder, Inputs
from leadnet_ext.training.loop import Trainer
from leadnet_ext.training.settings import Runtime, Schedule

OmegaTarget = Literal["none", "column", "class"]


class HeadStep(nn.Module):
    """The head's loss as a function of tensors of fixed shapes, which a CUDA graph can hold."""

    def __init__(self, head: nn.Module, n_way: int, view: bool, omega: OmegaTarget) -> None:
        super().__init__()
        self.head: Any = head
        self.n_way, self.view, self.omega = n_way, view, omega

    def forward(
        self, features: Tensor, support_labels: Tensor, query_labels: Tensor, target: Tensor
    ) -> Tensor:
        """``features`` is ``[B, support + query (+ view), D]``; ``target`` is what Ω predicts."""
        n_support, n_query = support_labels.shape[1], query_labels.shape[1]
        support, query, *view = features.split([n_support, n_query] + [n_support] * self.view, 1)
        options: dict[str, Any] = {"n_way": self.n_way}
        if view:
            options["support_view"] = view[0]
        if self.omega != "none":
            options["task_attribute" if self.omega == "column" else "base_classes"] = target
        return self.head.loss(support, support_labels, query, query_labels, **options)


class EpisodicLoss(nn.Module):
    """This rank's part of the loss of a step's episodes."""

    def __init__(
        self,
        model: LeadNet,
        inputs: Inputs,
        sampler: EpisodeSampler,
        runtime: Runtime,
        view: bool,
        omega: OmegaTarget,
    ) -> None:
        super().__init__()
        self.device = distributed.select_device(runtime.device)
        self.encoder = Encoder(model.backbone, inputs, runtime, self.device)
        self.head_step = HeadStep(model.head, sampler.n_way, view, omega).to(self.device)
        self.sampler = sampler
        self.share = distributed.share(sampler.batch_size, "the number of episodes per step")
        self._omega_index = omega_targets(sampler, omega)
        if runtime.cuda_graph and self.device.type == "cuda":
            self._capture()

    def forward(self, step: int) -> Tensor:
        loss = self.head_step(*self._head_arguments(step))
        # DistributedDataParallel averages the ranks evenly, though their shares may be uneven.
        weight = len(self.share) * distributed.world_size() / self.sampler.batch_size
        return loss if weight == 1 else loss * weight

    def _head_arguments(self, step: int) -> tuple[Tensor, ...]:
        first = step * self.sampler.batch_size + self.share.start
        episodes: Episodes = self.sampler.episodes(first, len(self.share))
        # The support's second draw from the augmentation is its view. Queries get none.
        rows = [episodes.support, episodes.query] + [episodes.support] * self.head_step.view
        target = episodes.classes if self.head_step.omega == "class" else episodes.column
        if self.head_step.omega != "none":
            target = torch.searchsorted(self._omega_index, target)
        integers = (episodes.support_labels, episodes.query_labels, target)
        return (
            self.encoder(torch.cat(rows, 1)),
            *(part.to(self.device, non_blocking=self.device.type == "cuda") for part in integers),
        )

    def _capture(self) -> None:
        """Replace the head step by graphs of its forward and backward.

        This must precede DistributedDataParallel. The graphs read the parameters where they
        lie, and both the optimizer and ``load_state_dict`` write them in place.
        """
        state = copy.deepcopy(self.state_dict())
        with torch.random.fork_rng([self.device]), torch.cuda.device(self.device):
            features, *integers = self._head_arguments(0)
            features = features.detach().requires_grad_(features.requires_grad)
            torch.cuda.make_graphed_callables(
                self.head_step.train(), (features, *integers), allow_unused_input=True
            )
        self.load_state_dict(state)  # Warming up must not count in running statistics.


def omega_targets(sampler: EpisodeSampler, omega: OmegaTarget) -> Tensor:
    """The sorted columns or classes that Ω assigns to attribute spaces 0, 1, and so on."""
    if omega != "class":
        return torch.tensor(sampler.columns if omega == "column" else [], dtype=torch.int64)
    if len(sampler.columns) > 1:
        raise ValueError("omega='class' needs data with one label column")
    return sampler.usable_classes(sampler.columns[0])


class EpisodicTrainer(Trainer):
    """Train ``model`` on ``sampler.batch_size`` episodes a step, shared out among the ranks.

    >>> sampler = EpisodeSampler(labels, 5, 5, 15, rows=train_rows, batch_size=8)
    >>> validation = EpisodeSampler(labels, 5, 5, 15, rows=val_rows)
    >>> EpisodicTrainer(model, features, sampler, Schedule(steps=500), validation=validation).fit()

    Args:
        inputs: a tensor with a row for each of the sampler's, or an ``Inputs``.
        validation: a sampler of held-out rows, whose first ``val_episodes`` select the weights.
        view: whether to encode an augmented copy of the support. By default, at one shot.
        omega: what the regulariser Ω ties each attribute space to: a label ``"column"``, a
            training ``"class"``, or nothing. The head's ``balance`` weighs it.
        options: those of ``Trainer``.
    """

    def __init__(
        self,
        model: LeadNet,
        inputs: Inputs | Tensor,
        sampler: EpisodeSampler,
        schedule: Schedule | None = None,
        *,
        validation: EpisodeSampler | None = None,
        val_episodes: int = 500,
        view: bool | None = None,
        omega: OmegaTarget = "none",
        runtime: Runtime | None = None,
        **options: Any,
    ) -> None:
        inputs, runtime = Inputs.of(inputs), runtime or Runtime()
        viewed = wants_view(model.head, inputs, sampler.n_shot, view)
        needed, spaces = len(omega_targets(sampler, omega)), getattr(model.head, "n_attributes", 0)
        if needed > spaces:
            raise ValueError(f"omega={omega!r} needs {needed} attributes; the head has {spaces}")
        if validation is not None:
            tasks = EpisodeSet(inputs, validation, val_episodes, view=view)
            options["validate"] = lambda: tasks.accuracy(model)
        episode = [sampler.n_way, sampler.n_shot, sampler.n_query, sampler.batch_size, sampler.seed]
        super().__init__(
            EpisodicLoss(model, inputs, sampler, runtime, viewed, omega),
            schedule or Schedule(),
            runtime=runtime,
            identity={
                "episodes": episode,
                "rows": len(sampler.labels),
                "view": viewed,
                "omega": omega,
            },
            **options,
        )
        self.model = model

    def fit(self) -> History:
        history = super().fit()
        self.model.eval()
        return history
