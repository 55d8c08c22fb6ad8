"""The tables of a recipe. docs/training.md explains each key."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from leadnet_ext.training.episodic import OmegaTarget
from leadnet_ext.training.settings import Pairs, Runtime, Schedule, Section


class BaseConfig(Section):
    """What the recipe of every procedure has."""

    procedure: str
    seed: NonNegativeInt = 0
    runtime: Runtime = Runtime()

    @classmethod
    def from_tables(cls, tables: Mapping[str, Any]) -> Self:
        """Validate, with one line for each fault that names its key."""
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            faults = [cls._explain(fault) for fault in error.errors()]
            raise ValueError("\n".join(faults)) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] != "extra_forbidden":
            return f"{key}: {fault['msg']}, got {fault['input']!r}"
        if isinstance(fault["input"], dict) and fault["input"]:
            key += f".{next(iter(fault['input']))}"
        keys = list(flatten(cls.model_construct().model_dump()))
        close = [k for k in keys if k.endswith(f".{key.rpartition('.')[2]}")]
        close = sorted(close, key=lambda k: -difflib.SequenceMatcher(None, key, k).ratio())
        close = close or difflib.get_close_matches(key, keys, n=1)
        return f"unknown key {key}" + (f"; did you mean {' or '.join(close)}?" if close else "")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Take from ``defaults`` each key that the recipe does not set."""
        return self.from_tables(merge(defaults, self.model_dump(exclude_unset=True)))


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    return merged


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


class DataSection(Section):
    path: str | None = None
    label_columns: list[str] | None = None
    path_column: str | None = None
    images: str | None = None
    bgr: bool = False
    split_by: Literal["auto", "class", "row"] = "auto"
    fractions: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.6, 0.2, 0.2)
    split_seed: NonNegativeInt = 0
    split_way: PositiveInt = 5
    split_rows: PositiveInt = 1
    skip_small: bool = False

    @field_validator("label_columns", mode="before")
    @classmethod
    def _names_between_commas(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, str | int) else value


class InputSection(Section):
    """Keywords of ``choose_preprocessing``."""

    size: PositiveInt | None = None
    crop_fraction: float | None = None
    channels: int | None = None
    fit: str | None = None
    interpolation: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


class AugmentSection(Section):
    """Fields of ``Augmentation``."""

    enabled: bool = True
    min_area: float = Field(default=0.7, gt=0, le=1)
    flip: bool = False
    jitter: NonNegativeFloat = 0.0
    noise: NonNegativeFloat = 0.0
    warp: float = Field(default=0.0, ge=0, lt=0.5)


class ModelSection(Section):
    backbone: str = "conv4"
    frozen: bool = False
    pretrained: bool = True
    backbone_options: dict[str, Any] = Field(default_factory=dict)
    preset: Literal["default", "paper", "authors"] = "default"
    n_attributes: PositiveInt = 4
    head_options: dict[str, Any] = Field(default_factory=dict)
    protonet_options: dict[str, Any] = Field(default_factory=dict)


class EpisodeSection(Section):
    n_way: int = Field(default=5, ge=2)
    n_shot: PositiveInt = 5
    n_query: PositiveInt = 15
    view: bool | None = None


class PretrainSection(Schedule):
    steps: NonNegativeInt = 0
    batch_size: PositiveInt = 128
    pairs: Pairs | None = None


class TrainSection(Schedule):
    steps: PositiveInt = 1200
    episodes_per_step: PositiveInt = 8
    n_way: int = Field(default=5, ge=2)
    n_shot: PositiveInt = 5
    n_query: PositiveInt = 15
    omega: OmegaTarget = "none"
    protonet: bool = True


class EvalSection(Section):
    episodes: PositiveInt = 10_000
    val_episodes: PositiveInt = 500


class Config(BaseConfig):
    """A recipe of the ``episodic`` procedure: pre-train, train, select, test."""

    procedure: str = "episodic"
    data: DataSection = DataSection()
    input: InputSection = InputSection()
    augment: AugmentSection = AugmentSection()
    model: ModelSection = ModelSection()
    episode: EpisodeSection = EpisodeSection()
    pretrain: PretrainSection = PretrainSection()
    train: TrainSection = TrainSection()
    eval: EvalSection = EvalSection()
