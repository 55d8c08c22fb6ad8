"""The search for the likeliest mixture of linear regressions."""

from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 1e-8  # of each feature's sum of squares
_NOISE_FLOOR = 1e-4  # of the targets' deviation
_BLOCK = 1 << 20  # weighted features held at a time
_ITERATIONS, _ROUNDS, _PATIENCE = 10, 40, 6
_GAIN = 0.01  # in the log-likelihood of a row, for a round to count as progress


class Fit(NamedTuple):
    likelihood: float  # its log, for each row
    weights: Tensor  # [C, D]
    noise: Tensor
    shares: Tensor  # [C, M]


class Mixture:
    """Rows `x [M, D]`, standardised targets `y [M]`, and the curves `[C, M]` each may lie on."""

    def __init__(self, x: Tensor, y: Tensor, allowed: Tensor) -> None:
        self.x, self.y, self.allowed = x, y, allowed
        self.ridge = (_RIDGE * x.square().sum(0).clamp_min(1e-12)).diag()

    def search(self, positions: Tensor, starts: int) -> Fit:
        """Climb from random shares, then from swaps of the best, until they bring nothing."""
        shares = torch.randn(starts, *self.allowed.shape).to(self.x).softmax(-2)
        best, stale = self._best(shares, 3 * _ITERATIONS), 0
        for _ in range(_ROUNDS):
            found = self._best(_swaps(best, self.x, self.y, positions, starts), _ITERATIONS)
            stale = 0 if found.likelihood > best.likelihood + _GAIN else stale + 1
            best = max(best, found, key=lambda fit: fit.likelihood)
            if stale == _PATIENCE:
                break
        return best

    def _best(self, shares: Tensor, iterations: int) -> Fit:
        step = max(1, _BLOCK // (len(self.allowed) * self.x.numel()))
        fits = (self._climb(block, iterations) for block in shares.split(step))
        return max(fits, key=lambda fit: fit.likelihood)

    def _climb(self, shares: Tensor, iterations: int) -> Fit:
        """Expectation-maximisation from each of `shares [starts, C, M]`."""
        x, y = self.x, self.y
        for _ in range(iterations):
            weighted = shares.unsqueeze(-2) * x.T
            weights = torch.linalg.solve(weighted @ x + self.ridge, weighted @ y)
            squares = (weights @ x.T - y).square()
            noise = (shares * squares).sum(-2, keepdim=True).mean(-1, keepdim=True).sqrt()
            noise = noise.clamp_min(_NOISE_FLOOR)
            log_p = (-squares / (2 * noise**2) - noise.log()).where(self.allowed, -torch.inf)
            # Smaller shares would be subnormal numbers, which are slow.
            shares = (log_p - log_p.amax(-2, keepdim=True)).clamp_min(-50).softmax(-2)
        likelihood, best = log_p.logsumexp(-2).mean(-1).max(0)
        return Fit(float(likelihood), weights[best], noise.flatten()[best], shares[best])


def _swaps(fit: Fit, x: Tensor, y: Tensor, positions: Tensor, count: int) -> Tensor:
    """`count` copies of the shares, each with two curves swapped beyond or between cuts.

    Cuts fall where the two fit worst, as they do where they have been joined wrongly.
    """
    curves = torch.rand(count, len(fit.weights)).argsort(-1).to(x.device)
    pair = curves[:, [0, -1]]
    misfit = (fit.shares * (fit.weights @ x.T - y).square())[pair].sum(1) + 0.1 * fit.noise**2
    along = torch.randn(count, positions.shape[1]).to(positions) @ positions.T
    cuts = along.gather(1, torch.multinomial(misfit, 2, replacement=True))
    cuts[::2, 1] = torch.inf
    cuts[::8, 0] = -torch.inf  # everywhere, which matters if some rows' curves are known
    inside = (along >= cuts[:, :1]) != (along >= cuts[:, 1:])
    order = torch.arange(len(fit.weights), device=x.device).repeat(count, 1)
    swapped = fit.shares[order.scatter(1, pair, pair.flip(1))]
    # Near a wrong join the shares are muddled, so the first step bridges it without those rows.
    radius = torch.rand(count, 1).to(x) * along.std(-1, correction=0, keepdim=True) / 2
    clear = (along.unsqueeze(1) - cuts.unsqueeze(-1)).abs().amin(1) >= radius
    return torch.where(inside.unsqueeze(1), swapped, fit.shares) * clear.unsqueeze(1)
