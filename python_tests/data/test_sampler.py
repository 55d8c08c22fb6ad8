import numpy as np
import pytest
import torch

from leadnet_ext.data import DataError, EpisodeSampler, Labels, SmallClassesError


def table(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(np.stack([rng.integers(-1, 7, rows), rng.integers(-1, 12, rows)], 1))


@pytest.mark.parametrize(("way", "shot", "query"), [(5, 1, 3), (7, 4, 1), (1, 2, 9)])
def test_rows_are_distinct_in_the_split_and_carry_their_label(way, shot, query):
    codes, rows = table(), torch.arange(0, 600, 2)
    drawn = EpisodeSampler(codes, way, shot, query, rows=rows).episodes(0, 200)
    picked = torch.cat([drawn.support, drawn.query], 1)
    labels = torch.cat([drawn.support_labels, drawn.query_labels], 1)
    assert picked.shape == (200, way * (shot + query))
    assert torch.equal(codes[picked, drawn.column[:, None]], drawn.classes.gather(1, labels))
    assert (picked % 2 == 0).all() and (drawn.classes >= 0).all()
    assert (picked.sort().values.diff() > 0).all()
    assert (drawn.classes.sort().values.diff() > 0).all()
    assert set(drawn.column.tolist()) == {0, 1}


def test_an_episode_depends_only_on_seed_and_index():
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    whole = EpisodeSampler(table(), 5, 2, 3, seed=4).episodes(0, 40)
    sampler = EpisodeSampler(table(), 5, 2, 3, seed=4, batch_size=8)
    for index in (3, 0, 3):
        assert torch.equal(sampler.batch(index).query, whole.query[8 * index : 8 * index + 8])
    other = EpisodeSampler(table(), 5, 2, 3, seed=5).episodes(0, 40)
    assert not torch.equal(other.query, whole.query)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()


def test_every_ordered_draw_is_equally_likely():
    drawn = EpisodeSampler(torch.zeros(4, dtype=torch.long), 1, 1, 2).episodes(0, 24_000)
    _, counts = torch.cat([drawn.support, drawn.query], 1).unique(dim=0, return_counts=True)
    assert len(counts) == 24 and (counts - 1000).abs().max() < 130  # four deviations


def test_small_classes_are_named_and_can_be_skipped():
    labels = Labels.from_names({"kind": ["a"] * 5 + ["b"] * 5 + ["rare"] * 2, "flat": ["x"] * 12})
    with pytest.raises(SmallClassesError, match=r"(?s)'flat' has 1.*'rare' of 'kind' has 2.*skip"):
        EpisodeSampler(labels, 2, 1, 3)
    sampler = EpisodeSampler(labels, 2, 1, 3, skip_small=True)
    assert len(sampler.skipped) == 2 and sampler.episodes(0, 50).query.max() == 9
    with pytest.raises(DataError, match="no label column has 3"):
        EpisodeSampler(labels, 3, 1, 3, skip_small=True)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="n_shot"):
        EpisodeSampler(table(), 5, 0, 1)
    with pytest.raises(ValueError, match="from_names"):
        EpisodeSampler(table() * 10**12, 5, 1, 1)
    with pytest.raises(TypeError, match="labels"):
        EpisodeSampler(table().float(), 5, 1, 1)


def test_a_class_keeps_to_one_of_its_groups_in_an_episode():
    codes, groups = torch.arange(90) % 5, torch.arange(90) % 3
    groups[0] = 7
    labels = Labels.from_codes(codes).grouped(groups)
    with pytest.raises(SmallClassesError, match="class '0' of 'label' has 1 rows in one group"):
        EpisodeSampler(labels, 3, 2, 2)
    sampler = EpisodeSampler(labels, 3, 2, 2, skip_small=True)
    episodes = sampler.episodes(0, 200)
    rows = torch.cat([episodes.support.view(200, 3, 2), episodes.query.view(200, 3, 2)], -1)
    assert (codes[rows] == episodes.classes[..., None]).all()
    assert (groups[rows] == groups[rows[..., :1]]).all()
    assert (rows.sort().values.diff() > 0).all()
    assert len(groups[rows[..., 0]].unique(dim=0)) == 3**3
    assert rows.unique().equal(torch.arange(1, 90))
    assert sampler.episodes(150, 50).query.equal(episodes.query[150:])
    with pytest.raises(ValueError, match=r"groups must have shape \[90\]"):
        labels.grouped(groups[1:])
