"""A contrastive loss: each row of a batch must find the other one of its class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leadnet_ext.data import DataError, Labels
from leadnet_ext.data.augment import POSES
from leadnet_ext.training import distributed
from leadnet_ext.training.inputs import Encoder, Inputs
from leadnet_ext.training.settings import Pairs


class PairSampler:
    """Two rows of each of up to ``batch_size / 2`` classes. Each rank draws its own share."""

    def __init__(
        self, inputs: Inputs, labels: Labels, rows: Tensor, batch_size: int, options: Pairs
    ) -> None:
        if len(labels.columns) != 1:
            raise DataError(
                f"pre-training on pairs needs one label column, got {len(labels.columns)}"
            )
        shape = inputs.source[rows[:1]].shape[1:]
        if options.poses and (len(shape) != 3 or shape[1] != shape[2]):
            raise DataError(f"poses need square images, but a row has shape {list(shape)}")
        codes, order = labels.codes[rows, 0].sort(stable=True)
        classes, sizes = codes.unique_consecutive(return_counts=True)
        usable = (classes >= 0) & (sizes > 1)
        self.options, self._rows = options, rows[order]
        self._first, self._sizes = (sizes.cumsum(0) - sizes)[usable], sizes[usable]
        self.count = min(batch_size // 2 // distributed.world_size(), len(self._sizes))
        if self.count < 2:
            raise DataError(
                "pre-training on pairs needs two classes of two rows, and a batch of 4 for each "
                f"rank; got {len(self._sizes)} such classes and batch_size {batch_size}"
            )

    def draw(self) -> tuple[Tensor, Tensor | None]:
        """Rows ``[2, count]`` and their poses, from torch's global generator."""
        n_classes, length = len(self._sizes), self.options.neighbours
        runs = torch.randperm(math.ceil(n_classes / length))
        places = (runs[:, None] * length + torch.arange(length)).flatten()
        places = places[places < n_classes][: self.count]
        classes = (places + torch.randint(n_classes, ())) % n_classes
        sizes, uniform = self._sizes[classes], torch.rand(2, self.count, dtype=torch.float64)
        one = (uniform[0] * sizes).long()
        other = (one + 1 + (uniform[1] * (sizes - 1)).long()) % sizes
        rows = self._rows[self._first[classes] + torch.stack([one, other])]
        if not self.options.poses:
            return rows, None
        return rows, torch.randint(POSES, runs.shape)[places // length].expand(2, -1)


class PairLoss(nn.Module):
    """The supervised contrastive loss of Khosla et al. (2020), with one positive for each row."""

    def __init__(self, encoder: Encoder, sampler: PairSampler) -> None:
        super().__init__()
        self.encoder, self.sampler = encoder, sampler

    def forward(self, step: int) -> Tensor:
        points = F.normalize(self.encoder(*self.sampler.draw()).flatten(0, 1))
        logits = (self.sampler.options.scale * points @ points.T).fill_diagonal_(-math.inf)
        partners = torch.arange(len(points), device=points.device).roll(self.sampler.count)
        return F.cross_entropy(logits, partners)
