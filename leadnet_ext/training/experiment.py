"""The ``episodic`` procedure: check the data, pre-train, train, select on validation, test."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leadnet_ext.data import (
    Augmentation,
    Dataset,
    choose_preprocessing,
    split_dataset,
)
from leadnet_ext.models import LeadNet, build_backbone, input_settings
from leadnet_ext.nn import Head, LeadNetHead, ProtoNetHead
from leadnet_ext.training import distributed
from leadnet_ext.training.config import Config, ModelSection
from leadnet_ext.training.defaults import (
    resolve_head,
    resolve_model,
    resolve_split,
    resolve_training,
)
from leadnet_ext.training.episodic import EpisodicTrainer, omega_targets
from leadnet_ext.training.inputs import Inputs, encode_rows
from leadnet_ext.training.loop import Progress
from leadnet_ext.training.model_file import TrainedModel, load_model
from leadnet_ext.training.pair_loss import PairSampler
from leadnet_ext.training.pretraining import pretrain
from leadnet_ext.training.run import Run
from leadnet_ext.training.run_data import (
    SPLITS,
    Beginning,
    decode,
    episode_sampler,
    open_section,
    resumed,
    save_splits,
)
from leadnet_ext.training.run_evaluation import evaluate_saved
from leadnet_ext.training.seeding import derive_seed, seeded

logger = logging.getLogger(__name__)

Results = dict[str, Any]


def build_heads(section: ModelSection, dim: int, protonet: bool) -> dict[str, Head]:
    """The ProtoNet mirrors LeadNet's head: one learned map as wide as all its spaces together."""
    presets = {"default": LeadNetHead, "paper": LeadNetHead.paper, "authors": LeadNetHead.authors}
    table = "head_options"
    try:
        ours = presets[section.preset](dim, section.n_attributes, **section.head_options)  # type: ignore[operator]
        if not protonet:
            return {"leadnet": ours}
        options, table = ours.options, "protonet_options"
        alike: dict[str, Any] = {
            "map_dim": options.n_attributes * options.map_dim if options.maps == "linear" else None,
            "center": options.center,
            "input_dropout": options.input_dropout,
        }
        alike |= section.protonet_options
        alike["map_dim"] = alike["map_dim"] or None  # TOML has no None, so 0 says "no map".
        return {"leadnet": ours, "protonet": ProtoNetHead(dim, **alike)}
    except (TypeError, ValueError) as error:
        raise ValueError(f"model.{table}: {error}") from None


class Experiment:
    """Construction checks the recipe and the data, and writes nothing. ``train`` does the rest.

    ``splits`` gives the train, val and test rows of a procedure that chooses its own.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset | None = None,
        *,
        splits: dict[str, Tensor] | None = None,
        beginning: Beginning | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.progress, self.device = progress, distributed.select_device(config.runtime.device)
        self.dataset = dataset = open_section(config.data) if dataset is None else dataset
        config = resolve_model(config, dataset.kind, dataset.labels)
        wanted = input_settings(config.model.backbone) if dataset.kind == "images" else {}
        preprocessing = choose_preprocessing(
            dataset, **wanted | config.input.model_dump(exclude_none=True)
        )
        self.backbone_spec = {
            "name": config.model.backbone,
            "input_shape": preprocessing.input_shape,
            "frozen": config.model.frozen,
            **config.model.backbone_options,
        }
        with seeded(derive_seed(config.seed, "backbone")):
            self.backbone = build_backbone(**self.backbone_spec, pretrained=config.model.pretrained)
        trainable = any(parameter.requires_grad for parameter in self.backbone.parameters())
        if config.pretrain.steps and not trainable:
            raise ValueError("pretrain.steps is set, but the backbone has nothing to train")

        self.store = decode(dataset, preprocessing, progress)
        config = resolve_split(config, dataset.labels)
        if beginning is not None and beginning.fingerprint == self.store.fingerprint:
            self.splits, ranks = beginning.splits, beginning.ranks
        else:
            self.splits, ranks = splits or self._split(config), distributed.world_size()
        config = resolve_training(config, dataset.labels, self.splits.values(), trainable, ranks)
        augmentation = None
        if config.augment.enabled:
            augmentation = Augmentation(**config.augment.model_dump(exclude={"enabled"}))
        preprocessing = preprocessing.fitted(self.store, self.splits["train"])
        self.inputs = Inputs(self.store, preprocessing, augmentation)

        # Validation and test episodes do not follow the seed, so that runs can be compared.
        self.samplers = {
            name: episode_sampler(
                dataset,
                name,
                rows,
                config.train if name == "train" else config.episode,
                batch_size=config.train.episodes_per_step,
                seed=derive_seed(config.seed, "episodes") if name == "train" else 0,
                skip_small=config.data.skip_small,
            )
            for name, rows in self.splits.items()
        }
        if config.pretrain.steps and (pairs := config.pretrain.pairs):
            # What would fail at the first step fails here, before anything is written.
            PairSampler(
                self.inputs, dataset.labels, self.splits["train"], config.pretrain.batch_size, pairs
            )
        tied = len(omega_targets(self.samplers["train"], config.train.omega))
        config = resolve_head(config, tied, len(self.samplers["train"].columns))
        with seeded(derive_seed(config.seed, "heads")):
            self.heads = build_heads(
                config.model, self.backbone.out_features, config.train.protonet
            )
        # With every option written out, the recipe means the same when a default changes.
        options = {
            "head_options" if name == "leadnet" else "protonet_options": {
                key: value
                for key, value in head.config.items()
                if key not in ("dim", "n_attributes") and value is not None
            }
            for name, head in self.heads.items()
        }
        self.config = config.with_defaults({"model": options})

    def _split(self, config: Config) -> dict[str, Tensor]:
        data = config.data
        splits = split_dataset(
            self.dataset,
            self.store,
            by=data.split_by,
            fractions=data.fractions,
            seed=data.split_seed,
            n_way=data.split_way,
            min_rows=data.split_rows,
        )
        sizes = ", ".join(f"{len(splits[name]):,} {name}" for name in SPLITS)
        for note in (*splits.notes, f"Rows, split by {splits.by}: {sizes}"):
            logger.info(note)
        return {name: splits[name] for name in SPLITS}

    def complete(
        self, run: Run, overwrite: bool, extend: Callable[[Results], Results] | None = None
    ) -> Results:
        """Claim ``run``, train and finish it. ``extend`` adds to the results, on rank 0."""
        with run.writing(self.config, fingerprint=self.store.fingerprint, overwrite=overwrite):
            results = self.train(run)
            return distributed.on_rank_zero(
                lambda: run.finish(extend(results) if extend else results)
            )

    def train(self, run: Run) -> dict[str, Any]:
        """Train or resume each stage in ``run``, and test. Every rank returns the results."""
        config, episode = self.config, self.config.episode
        distributed.on_rank_zero(lambda: save_splits(run, self.splits, self.store))
        logger.info(
            f"{episode.n_way}-way {episode.n_shot}-shot episodes with {episode.n_query} queries a "
            f"class; backbone {config.model.backbone}, on {self.device}"
        )
        if config.train.protonet:
            logger.info(
                "A ProtoNet is trained alike, to compare with; train.protonet=false skips it"
            )
        shared: dict[str, Any] = {
            "validation": self.samplers["val"],
            "val_episodes": config.eval.val_episodes,
            "runtime": config.runtime,
            "seed": config.seed,
            "progress": self.progress,
        }
        if config.pretrain.steps:
            pretrain(
                self.backbone,
                self.inputs,
                self.dataset.labels,
                self.splits["train"],
                config.pretrain,
                batch_size=config.pretrain.batch_size,
                pairs=config.pretrain.pairs,
                name="Pre-training",
                **shared,
                **run.stage("pretrain"),
            )
        features = self._frozen_features()
        metrics = {}
        for name, head in self.heads.items():
            model = LeadNet(copy.deepcopy(self.backbone), head)
            history = EpisodicTrainer(
                model if features is None else LeadNet(None, head),
                self.inputs if features is None else features,
                self.samplers["train"],
                config.train,
                view=episode.view,
                omega=config.train.omega if name == "leadnet" else "none",
                name="LeadNet" if name == "leadnet" else "ProtoNet",
                **shared,
                **run.stage(name),
            ).fit()
            metrics[f"{name}_val"] = history.best_score
            path = run.model_path if name == "leadnet" else run.protonet_path
            distributed.on_rank_zero(partial(self._trained(model).save, path))
        return distributed.on_rank_zero(lambda: self._test(run, metrics))

    def _frozen_features(self) -> Tensor | None:
        """Without augmentation, a frozen backbone need see each row only once."""
        if not self.backbone.frozen or self.inputs.augmentation is not None:
            return None
        rows = torch.cat([self.splits["train"], self.splits["val"]])
        backbone = self.backbone.to(self.device)
        encoded = encode_rows(
            backbone, self.inputs, rows, device=self.device, progress=self.progress
        )
        return encoded.new_zeros(len(self.dataset), encoded.shape[1]).index_put_([rows], encoded)

    def _trained(self, model: LeadNet) -> TrainedModel:
        labels = self.dataset.labels
        return TrainedModel(
            model,
            self.inputs.preprocessing,
            self.inputs.augmentation,
            self.config.episode.view,
            dict(zip(labels.columns, map(list, labels.classes), strict=True)),
            self.backbone_spec,
        )

    def _test(self, run: Run, metrics: dict[str, Any]) -> dict[str, Any]:
        """Of the saved files, so that the figures are those that a user of the files gets."""
        evaluation = evaluate_saved(
            run,
            load_model(run.model_path, self.device),
            self.inputs,
            self.samplers["test"],
            self.config.eval.episodes,
            self.progress,
        )
        skipped = {name: sampler.skipped for name, sampler in self.samplers.items()}
        return evaluation.results(**metrics) | {"skipped": skipped}


def train_episodic(
    config: Config, run: Run, *, overwrite: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    experiment = Experiment(config, beginning=resumed(run, overwrite), progress=progress)
    return experiment.complete(run, overwrite)
