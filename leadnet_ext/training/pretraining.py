"""Supervised pre-training of a backbone: by a classifier for each label column, or on pairs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leadnet_ext.data import EpisodeSampler, Labels
from leadnet_ext.training import distributed
from leadnet_ext.training.checkpoint import History
from leadnet_ext.training.evaluation import EpisodeSet, plain_prototypes
from leadnet_ext.training.inputs import Encoder, Inputs, encode_rows
from leadnet_ext.training.loop import Trainer
from leadnet_ext.training.pair_loss import PairLoss, PairSampler
from leadnet_ext.training.seeding import derive_seed, seeded
from leadnet_ext.training.settings import Pairs, Runtime, Schedule


class ClassificationLoss(nn.Module):
    """Cross-entropy on a step's rows. Each epoch is a fresh shuffle; missing labels add nothing."""

    def __init__(
        self, encoder: Encoder, labels: Labels, rows: Tensor, batch_size: int, seed: int
    ) -> None:
        super().__init__()
        self.encoder, self.codes, self.rows, self.seed = encoder, labels.codes, rows, seed
        self.batch_size = min(batch_size, len(rows))
        self.share = distributed.share(self.batch_size, "the pre-training batch size")
        self.sizes = [len(names) for names in labels.classes]
        sample = encode_rows(encoder.backbone.eval(), encoder.inputs, rows[:1])
        with seeded(derive_seed(seed, "classifier")):
            self.classifier = nn.Linear(sample.shape[1], sum(self.sizes), dtype=sample.dtype)
        self._epoch, self._order = -1, rows

    def forward(self, step: int) -> Tensor:
        epoch, index = divmod(step, len(self.rows) // self.batch_size)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "epoch", epoch))
            self._order = self.rows[torch.randperm(len(self.rows), generator=generator)]
            self._epoch = epoch
        rows = self._order[index * self.batch_size :][self.share.start : self.share.stop]
        logits = self.classifier(self.encoder(rows)).split(self.sizes, -1)
        targets = self.codes[rows].to(self.encoder.device).unbind(-1)
        losses = [
            F.cross_entropy(column, target, ignore_index=-1, reduction="sum")
            for column, target in zip(logits, targets, strict=True)
        ]
        return torch.stack(losses).mean() * distributed.world_size() / self.batch_size


def pretrain(
    backbone: nn.Module,
    inputs: Inputs | Tensor,
    labels: Labels,
    rows: Tensor,
    schedule: Schedule,
    *,
    batch_size: int = 128,
    pairs: Pairs | None = None,
    validation: EpisodeSampler | None = None,
    val_episodes: int = 500,
    runtime: Runtime | None = None,
    seed: int = 0,
    **options: Any,
) -> History:
    """Train ``backbone`` to classify ``rows``. ``options`` are those of ``Trainer``.

    Validation classes may be new to the classifier, so the weights are selected by the accuracy
    of cosine prototypes on ``validation``'s episodes.

    With ``pairs`` there is no classifier: each row of a batch must find the other one of its class.
    """
    inputs, runtime = Inputs.of(inputs), runtime or Runtime()
    encoder = Encoder(backbone, inputs, runtime, distributed.select_device(runtime.device))
    if validation is not None:
        tasks = EpisodeSet(inputs, validation, val_episodes)

        def validate() -> float:
            features = encode_rows(backbone, inputs, tasks.rows)
            return float(
                tasks.predict_features(plain_prototypes(features), features).percents.mean()
            )

        options["validate"] = validate
    objective: nn.Module
    if pairs is None:
        objective = ClassificationLoss(encoder, labels, rows, batch_size, seed)
    else:
        objective = PairLoss(encoder, PairSampler(inputs, labels, rows, batch_size, pairs))
    identity = {"batch_size": batch_size, "rows": len(rows), "pairs": pairs and pairs.model_dump()}
    return Trainer(
        objective, schedule, runtime=runtime, seed=seed, identity=identity, **options
    ).fit()
