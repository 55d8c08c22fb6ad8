"""Optimizers, and learning rates that depend on nothing but the step number."""

import math
from typing import Any

import torch
from torch import nn

from leadnet_ext.training.settings import Schedule


def build_optimizer(module: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    """Parameters under a submodule named ``backbone`` learn at ``lr``, the rest as the head."""
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            factor = 1.0 if "backbone" in name.split(".") else schedule.head_lr_factor
            decays = parameter.ndim > 1 or schedule.decay_vectors
            members.setdefault((factor, schedule.weight_decay * decays), []).append(parameter)
    if not members:
        raise ValueError("the model has no trainable parameters")
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr_factor": factor, "weight_decay": decay}
        for (factor, decay), parameters in members.items()
    ]
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, schedule.lr, momentum=schedule.momentum, nesterov=True)
    return torch.optim.AdamW(groups, schedule.lr, betas=(schedule.momentum, 0.999), fused=True)


def learning_rate(schedule: Schedule, step: int) -> float:
    """The backbone's learning rate at ``step``, counted from 0."""
    lr = schedule.lr * min(1.0, (step + 1) / (schedule.warmup_steps + 1))
    if schedule.lr_schedule == "cosine":
        return lr * (1 + math.cos(math.pi * step / schedule.steps)) / 2
    if schedule.lr_schedule == "step":
        return lr * schedule.decay_factor ** (step // schedule.decay_every)
    return lr
