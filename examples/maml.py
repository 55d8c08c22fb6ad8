"""A fused op in a MAML loop that adapts C diagonal maps to each task."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from leadnet_ext import ops


def plain_logits(query: Tensor, prototypes: Tensor, scale: Tensor) -> Tensor:
    query, prototypes = (F.normalize(x * scale[:, None], dim=-1) for x in (query, prototypes))
    return (query @ prototypes.mT / 0.1).log_softmax(-1).logsumexp(0)


def fused_logits(query: Tensor, prototypes: Tensor, scale: Tensor) -> Tensor:
    return ops.attribute_logits(query, prototypes, scale=scale, temperature=0.1)


def meta_gradient(
    logits: Callable[..., Tensor],
    scale: Tensor,
    task: tuple[Tensor, Tensor, Tensor, Tensor],
    second_order: bool,
) -> Tensor:
    """The gradient of the query loss after one step on the support."""
    support, support_labels, query, query_labels = task
    prototypes, _ = ops.prototypes(support, support_labels)
    inner = F.cross_entropy(logits(support, prototypes, scale), support_labels)
    (gradient,) = torch.autograd.grad(inner, scale, create_graph=second_order)
    outer = F.cross_entropy(logits(query, prototypes, scale - 0.5 * gradient), query_labels)
    return torch.autograd.grad(outer, scale)[0]


def random_task(dim: int, n_shot: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """5 classes, with `n_shot` support rows and 15 queries each."""
    centres, shots, queries = (
        torch.randn(5, dim),
        torch.arange(5 * n_shot) % 5,
        torch.arange(75) % 5,
    )
    support, query = (centres[y] + 3 * torch.randn(len(y), dim) for y in (shots, queries))
    return support, shots, query, queries


if __name__ == "__main__":
    torch.manual_seed(0)
    maps, one_task = (1 + 0.1 * torch.randn(8, 64)).requires_grad_(), random_task(64, 5)
    for form in (plain_logits, fused_logits):
        norm = meta_gradient(form, maps, one_task, second_order=True).norm()
        print(f"{form.__name__}: the meta-gradient has norm {norm:.5f}")
