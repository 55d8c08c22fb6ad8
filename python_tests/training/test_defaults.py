import pytest
import torch

from leadnet_ext.data import Labels
from leadnet_ext.training.config import EpisodeSection
from leadnet_ext.training.defaults import fit_episode


@pytest.mark.parametrize(
    ("sizes", "given", "expected"),
    [
        ([100] * 10, {}, (5, 5, 15)),
        ([100] * 3, {}, (3, 5, 15)),
        ([100, 100, 100, 2], {}, (3, 5, 15)),
        ([100] * 9 + [3], {}, (5, 5, 15)),
        ([30, 25, 14, 22, 28], {}, (5, 5, 9)),
        ([6] * 10, {}, (5, 3, 3)),
        ([2] * 10, {}, (5, 1, 1)),
        ([6] * 10, {"n_shot": 1}, (5, 1, 5)),
        ([6] * 10, {"n_query": 2}, (5, 4, 2)),
        ([6] * 3, {"n_way": 9, "n_shot": 9, "n_query": 9}, (9, 9, 9)),
    ],
)
def test_only_unset_sizes_shrink_and_not_for_a_rare_class(sizes, given, expected):
    codes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = [torch.arange(len(codes))]
    found = fit_episode(EpisodeSection(**given), given, Labels.from_codes(codes), rows)
    assert (found.n_way, found.n_shot, found.n_query) == expected
