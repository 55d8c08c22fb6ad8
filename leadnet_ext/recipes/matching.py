"""Which learned space stands for which true attribute."""

from torch import Tensor


def best_matching(scores: Tensor) -> list[int]:
    """A column of its own for each row of `scores [A, C]`, with the highest sum."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    return linear_sum_assignment(scores.cpu().numpy(), maximize=True)[1].tolist()
