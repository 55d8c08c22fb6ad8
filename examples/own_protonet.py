"""Fused ops in your own ProtoNet: two calls replace the class means and the distances."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from leadnet_ext import ops


def plain_logits(support: Tensor, labels: Tensor, query: Tensor, n_way: int) -> Tensor:
    members = F.one_hot(labels, n_way).to(support.dtype)
    prototypes = members.mT @ support / members.sum(-2).unsqueeze(-1)
    return -(query.unsqueeze(-2) - prototypes.unsqueeze(-3)).square().sum(-1)


def fused_logits(support: Tensor, labels: Tensor, query: Tensor, n_way: int) -> Tensor:
    prototypes, _ = ops.prototypes(support, labels, n_way=n_way)
    return ops.attribute_logits(query, prototypes, metric="sqeuclidean", fusion="sum")


def train(logits: Callable[..., Tensor], steps: int = 30) -> list[float]:
    """Learn to ignore the noisy half of the inputs. Returns each step's loss."""
    torch.manual_seed(0)
    encoder, labels, losses = torch.nn.Linear(16, 8), torch.arange(5).repeat(10), []
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
    for _ in range(steps):
        inputs = torch.cat([torch.randn(5, 8)[labels], 2 * torch.randn(50, 8)], 1)
        support, query = encoder(inputs).chunk(2)
        loss = F.cross_entropy(logits(support, labels[:25], query, 5), labels[25:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for form in (plain_logits, fused_logits):
        history = train(form)
        print(f"{form.__name__}: loss {history[0]:.4f} -> {history[-1]:.4f}")
