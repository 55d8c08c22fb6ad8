"""Shapes that nobody tuned for, drawn from a seed."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

MOST_BYTES = 2 << 30


class Shape(NamedTuple):
    """B episodes of N ways and K shots, Q queries, C attributes, and widths D and E (or H)."""

    B: int = 1
    Q: int = 75
    N: int = 5
    C: int = 1
    D: int = 64
    E: int = 64
    K: int = 5
    dtype: torch.dtype = torch.float32
    threads: int | None = None  # None: all
    drawn: bool = False

    @property
    def M(self):
        return self.N * self.K

    def label(self, axes):
        words = [f"{axis}={getattr(self, axis)}" for axis in axes]
        words += ["bf16"] * (self.dtype == torch.bfloat16) + ["1 thread"] * (self.threads == 1)
        return " ".join(words)


class Cost(NamedTuple):
    """A plain form's forward, roughly: its multiply-adds in GEMMs, and the elements it writes."""

    products: float
    elements: float

    def within(self, seconds):
        """Whether forward and backward fit. Fixed rates keep a seed's draws the same anywhere."""
        return self.products / 1e10 + self.elements / 5e7 < seconds and (
            24 * self.elements < MOST_BYTES
        )


class Sweep(NamedTuple):
    """The shapes of one benchmark: `fixed` ones, of which --quick takes two, and draws."""

    axes: str
    cost: Callable[[Shape], Cost] | None  # None: no draws
    fixed: tuple[Shape, ...] = ()


def sweep(axes, cost, *fixed):
    """Give a benchmark its `shape` argument."""
    return pytest.mark.sweep.with_args(Sweep(axes, cost, fixed))


def draw(rng):
    def between(low, high):  # evenly on a log scale
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    def often_one(high):
        return 1 if rng.random() < 0.25 else between(1, high)

    return Shape(
        B=often_one(512),
        Q=between(1, 10_000),
        N=between(2, 1000),
        C=between(1, 351),
        D=between(16, 2048),
        E=between(16, 256),
        K=between(1, 50),
        dtype=torch.bfloat16 if rng.random() < 0.25 else torch.float32,
        threads=rng.choice([1, None]),
        drawn=True,
    )


def draws(seed, count, cost, seconds):
    """The first `count` draws whose baseline would stay under `seconds` and 2 GB."""
    rng = random.Random(seed)
    shapes = (draw(rng) for _ in itertools.count())
    return list(itertools.islice((s for s in shapes if cost(s).within(seconds)), count))
