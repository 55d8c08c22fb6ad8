"""The validated options of the training loop, usable from Python and as tables of a recipe."""

from typing import Literal

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)


class Section(BaseModel):
    """A table of options. A misspelt key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        return (
            str(value).lower() if isinstance(value, bool) and annotation in (int, float) else value
        )


class Schedule(Section):
    """How long to train, with which optimizer, and how often to validate."""

    steps: NonNegativeInt = 1200
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 2e-3
    head_lr_factor: PositiveFloat = 1.0
    """The learning rate of everything but the backbone, over ``lr``."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """Nesterov momentum for SGD; β₁ for AdamW."""
    weight_decay: NonNegativeFloat = 0.05
    decay_vectors: bool = False
    """Whether biases, norm layers and temperatures decay too."""
    lr_schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    decay_every: PositiveInt = 1000
    decay_factor: PositiveFloat = 0.5
    clip_norm: NonNegativeFloat = 0.0
    """The largest gradient norm; 0 does not clip."""
    validations: PositiveInt = 10
    """How many times to validate, evenly spaced and ending on the last step."""


class Pairs(Section):
    """Pre-training on pairs of rows, which starts far sooner than a classifier of many classes."""

    scale: PositiveFloat = 16.0
    """The logits are this multiple of the cosines."""
    poses: bool = False
    """Whether each quarter turn and mirror image of a class is a class of its own."""
    neighbours: PositiveInt = 1
    """Classes are drawn in runs of this many, in their order, and a run shares its pose."""


class Runtime(Section):
    """Where and how to compute. A run may be resumed under other values."""

    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the backbone in training. The head and evaluation use float32."""
    channels_last: bool = True
    compile: bool = False
    cuda_graph: bool = False
    checkpoint_seconds: NonNegativeFloat = 30.0

    def dtype(self, device: torch.device) -> torch.dtype:
        """``"auto"`` is bfloat16 on hardware that has it, else float16 on CUDA, else float32."""
        if self.precision != "auto":
            return getattr(torch, self.precision)
        if device.type == "cuda":
            return (
                torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.half
            )
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        # Without oneDNN's kernels, bfloat16 convolutions are ten times slower than float32's.
        native = (
            native
            and torch.backends.mkldnn.is_available()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        return torch.bfloat16 if native else torch.float32
