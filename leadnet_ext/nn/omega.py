"""The regulariser Ω: the cross-entropy of v or κ against attributes known in training."""

from typing import NamedTuple

import torch
from torch import Tensor

from leadnet_ext.nn.labels import pick
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.rows import Rows
from leadnet_ext.nn.scorer import Task, log_softmax
from leadnet_ext.reference import checks


class KnownAttributes(NamedTuple):
    argument: str
    of_classes: Tensor  # [..., N]


def known_attributes(
    task: Task, task_attribute: Tensor | None, base_classes: Tensor | None
) -> KnownAttributes | None:
    """Check the caller's attributes, and spread them over the classes."""
    shape = task.classes.shape
    if task_attribute is not None and base_classes is not None:
        raise ValueError("give task_attribute or base_classes, not both")
    if base_classes is not None:
        checks.per_row("base_classes", base_classes, task.keys)
        return KnownAttributes("base_classes", base_classes.long().expand(shape))
    if task_attribute is None:
        return None
    given = checks.tensor("task_attribute", task_attribute, task.keys, checks.INTEGERS)
    if len(given) > 0 and given != shape[:-1]:
        raise checks.bad_shape("task_attribute", f"{list(shape[:-1])}, one an episode", given)
    return KnownAttributes("task_attribute", task_attribute.long().unsqueeze(-1).expand(shape))


def omega(
    options: HeadOptions, task: Task, query: Rows, query_columns: Tensor, known: KnownAttributes
) -> Tensor | float:
    """The mean over classes (v), or over prototypes and queries (κ). 0 for a head with no v."""
    target = known.of_classes
    counted = torch.ones_like(target, dtype=torch.bool) if task.empty is None else ~task.empty
    if options.omega_on == "kappa":
        assert task.kappa_logits is not None and query.kappa_logits is not None
        log_p = log_softmax(torch.cat([task.kappa_logits, query.kappa_logits], -2))
        target = torch.cat([target, target.gather(-1, query_columns)], -1)
        counted = torch.cat([counted, torch.ones_like(query_columns, dtype=torch.bool)], -1)
    elif task.log_v is not None:
        log_p = task.log_v.expand(*target.shape, -1)
    else:
        return 0.0
    return -(pick(known.argument, log_p, target * counted) * counted).sum() / counted.sum()
