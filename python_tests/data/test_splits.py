import numpy as np
import pytest

from leadnet_ext.data import (
    DataError,
    cache_rows,
    choose_preprocessing,
    dataset_from_arrays,
    split_dataset,
)


def features(rows):
    return np.arange(rows, dtype=np.float32)[:, None].repeat(2, 1)


def split(x, labels, given=None, **options):
    data = dataset_from_arrays(x, labels, splits=given)
    return split_dataset(data, cache_rows(data, choose_preprocessing(data)), **options)


def sizes(splits):
    return [len(rows) for rows in splits.values()]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("by", ["class", "row"])
def test_no_content_is_in_two_splits(by, seed):
    rng = np.random.default_rng(seed)
    content, y = rng.integers(0, 400, 600), rng.integers(0, 20, 600)
    splits = split(features(400)[content], y, by=by, seed=seed)
    parts = [set(content[rows]) for rows in splits.values()]
    assert sum(map(len, parts)) == len(set(content)) == len(set.union(*parts))
    classes = [set(y[rows]) for rows in splits.values()]
    assert list(map(len, classes)) == ([10, 5, 5] if by == "class" else [20, 20, 20])
    assert splits.by == by and "copies" in splits.notes[0]


def test_auto_is_by_class_only_with_enough_large_classes_in_one_column():
    y = np.arange(300) % 15
    assert split(features(300), y).by == "class"
    assert split(features(300), y, min_rows=21).by == "row"
    assert split(features(300), y, n_way=6).by == "row"
    assert split(features(300), {"a": y, "b": y % 2}).by == "row"
    with pytest.raises(DataError, match=r"needs 18 classes .* has 15"):
        split(features(300), y, by="class", n_way=6)


def test_a_row_split_is_stratified_seeded_and_fills_episodes():
    y = np.arange(150) % 3
    splits = split(features(150), y)
    assert [np.bincount(y[rows]).tolist() for rows in splits.values()] == [
        [30] * 3,
        [10] * 3,
        [10] * 3,
    ]
    assert sizes(split(features(150), y, min_rows=16)) == [54, 48, 48]
    assert not split(features(150), y, seed=1)["test"].equal(splits["test"])


def test_stored_runs_get_the_same_split_in_every_release():
    assert split(features(10), np.arange(10) % 2)["test"].tolist() == [2, 7]
    assert split(features(6), np.arange(6), n_way=2)["test"].tolist() == [1, 2]


def test_given_splits_are_kept_and_copies_of_test_rows_leave_training():
    x, y = features(100), np.arange(100) % 2
    x[0] = x[99]
    splits = split(x, y, {"train": np.arange(80), "test": np.arange(80, 100)})
    assert splits["test"].tolist() == list(range(80, 100))
    assert sorted(splits["train"].tolist() + splits["val"].tolist()) == list(range(1, 80))


def test_rows_without_a_label_are_left_out():
    splits = split(features(12), ["a", "b", ""] * 4)
    assert sum(sizes(splits)) == 8 and splits.notes == ["Left out 4 rows with no label."]


@pytest.mark.parametrize("options", [{"by": "file"}, {"fractions": (0.5, 0.2, 0.2)}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        split(features(4), np.arange(4), **options)


def test_labels_drawn_from_the_splits_own_seed_are_still_spread_evenly():
    y = (np.random.default_rng(0).random(900) * 3).astype(int)
    train = split(features(900), {"other": np.arange(900) % 2, "y": y}, by="row", seed=0)["train"]
    shares = np.bincount(y[train], minlength=3) / np.bincount(y)
    assert np.allclose(shares, 0.6, atol=0.1)
