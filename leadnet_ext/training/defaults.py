"""Values for the keys that a recipe leaves unset, chosen from its data."""

import statistics
from collections.abc import Container, Iterable

import torch
from torch import Tensor

from leadnet_ext.data import Labels
from leadnet_ext.training.config import Config, EpisodeSection


def _class_sizes(labels: Labels, rows: Tensor) -> list[Tensor]:
    """For each column, the sizes of the classes that have any of ``rows``."""
    counts = [codes[codes >= 0].bincount() for codes in labels.codes[rows].unbind(1)]
    return [count[count > 0] for count in counts]


def fit_episode(
    wanted: EpisodeSection, given: Container[str], labels: Labels, splits: Iterable[Tensor]
) -> EpisodeSection:
    """Shrink the sizes that are not ``given`` until the data's ordinary classes fill them.

    Classes far smaller than the rest shrink nothing: the sampler names them.
    """
    n_way, per_class = wanted.n_way, wanted.n_shot + wanted.n_query
    for rows in splits:
        columns = [sizes for sizes in _class_sizes(labels, rows) if len(sizes) > 1]
        if not columns:
            continue
        # The size of the class that a typical row is in.
        typical = statistics.median_low(int(s.repeat_interleave(s).median()) for s in columns)
        room = min(per_class, typical)
        ordinary = [sizes[2 * sizes >= room] for sizes in columns]
        if "n_way" not in given:
            n_way = max(2, min(n_way, statistics.median_low(map(len, ordinary))))
        if sum(map(len, ordinary)) == sum(map(len, columns)):
            room = min(room, *(int(sizes.min()) for sizes in columns))
        per_class = max(2, room)
    n_shot, n_query = wanted.n_shot, wanted.n_query
    if "n_shot" not in given:
        left = per_class - n_query if "n_query" in given else per_class // 2
        n_shot = max(1, min(n_shot, left))
    if "n_query" not in given:
        n_query = max(1, min(n_query, per_class - n_shot))
    return wanted.model_copy(update={"n_way": n_way, "n_shot": n_shot, "n_query": n_query})


def resolve_model(config: Config, kind: str, labels: Labels) -> Config:
    """The choices that come before the data is decoded and split."""
    several = len(labels.columns) > 1
    backbone = "conv4" if kind == "images" else "none"
    return config.with_defaults(
        {
            # A rare value of one column costs no row, which still serves the other columns.
            "data": {"skip_small": several},
            "model": {"backbone": backbone},
        }
    )


def resolve_split(config: Config, labels: Labels) -> Config:
    """The room that each split leaves. It is recorded, since the episode may then shrink."""
    everything = [torch.arange(len(labels.codes))]
    episode = fit_episode(config.episode, config.episode.model_fields_set, labels, everything)
    room = {"split_way": episode.n_way, "split_rows": episode.n_shot + episode.n_query}
    return config.with_defaults({"data": room})


def resolve_training(
    config: Config, labels: Labels, splits: Iterable[Tensor], trainable: bool, ranks: int
) -> Config:
    """The choices that follow from the splits, and from whether the backbone is ``trainable``."""
    episode = fit_episode(
        config.episode, config.episode.model_fields_set, labels, splits
    ).model_dump()
    images = trainable and config.model.backbone != "mlp"
    train = {key: episode[key] for key in ("n_way", "n_shot", "n_query")} | {
        "steps": 2000 if images else 1200,
        "episodes_per_step": max(ranks, 1 if images else 8),
    }
    defaults = {"episode": episode, "train": train, "augment": {"enabled": trainable}}
    if trainable and config.model.pretrained and config.model.backbone.startswith("timm:"):
        gently = {"lr": 1e-4, "head_lr_factor": 20.0}
        defaults |= {"train": train | gently, "pretrain": gently}
    return config.with_defaults(defaults)


def resolve_head(config: Config, tied: int, columns: int) -> Config:
    """A space for each thing that Ω is ``tied`` to; else for each label column, and at least 4."""
    config = config.with_defaults({"model": {"n_attributes": tied or max(4, columns)}})
    if config.model.n_attributes < tied:
        raise ValueError(f"train.omega needs model.n_attributes of {tied} or more")
    return config
