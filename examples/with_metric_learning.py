"""Semi-hard triplet training in pytorch-metric-learning: as it is, then with each fused part."""

from collections.abc import Callable

import torch
from pytorch_metric_learning import losses, miners
from torch import Tensor

from leadnet_ext.interop.pytorch_metric_learning import TripletMarginLoss, TripletMarginMiner

Criterion = Callable[[Tensor, Tensor], Tensor]


def plain() -> Criterion:
    miner, loss = miners.TripletMarginMiner(0.2, "semihard"), losses.TripletMarginLoss(0.2)
    return lambda embeddings, labels: loss(embeddings, labels, miner(embeddings, labels))


def fused_miner() -> Criterion:
    miner, loss = TripletMarginMiner(0.2, "semihard"), losses.TripletMarginLoss(0.2)
    return lambda embeddings, labels: loss(embeddings, labels, miner(embeddings, labels))


def fused_loss() -> Criterion:
    return TripletMarginLoss(0.2, type_of_triplets="semihard")


def train(criterion: Criterion, steps: int = 10) -> list[float]:
    """Returns each step's loss."""
    torch.manual_seed(0)
    encoder, labels, history = torch.nn.Linear(32, 16).double(), torch.arange(64) % 8, []
    inputs = (torch.randn(8, 32)[labels] + torch.randn(64, 32)).double()
    optimizer = torch.optim.SGD(encoder.parameters(), lr=2.0)
    for _ in range(steps):
        loss = criterion(encoder(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


if __name__ == "__main__":
    for form in (plain, fused_miner, fused_loss):
        trace = train(form())
        print(f"{form.__name__}: loss {trace[0]:.4f} -> {trace[-1]:.4f}")
