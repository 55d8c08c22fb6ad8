import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch

from leadnet_ext.data import DataError, dataset_from_arrays, open_dataset, open_inputs, sources

from .samples import noise, split_sizes, stored

IMAGES = noise(6, 8, 8, 3)
Y = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 800)


def saved(tmp_path, name="set.npz", **arrays):
    np.savez_compressed(tmp_path / name, **arrays)
    return tmp_path / name


@pytest.mark.parametrize(
    "x",
    [
        IMAGES,
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES / 255,
        IMAGES / 127.5 - 1,
        IMAGES.astype(np.float32),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16) * 257,
    ],
)
def test_images_in_any_order_and_range(tmp_path, x):
    assert (stored(open_dataset(saved(tmp_path, x=x, y=Y))) == IMAGES).all()
    assert (stored(dataset_from_arrays(x, torch.from_numpy(Y))) == IMAGES).all()


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"y": Y, "classes": np.array(["あ", "NA", "007"])}, ["あ", "NA", "007"]),
        ({"Labels": np.array([b"a", b"b", b"c"])[Y]}, ["a", "b", "c"]),
        ({"kind": np.array(["a", None, "c"], object)[Y]}, ["a", "", "c"]),
        ({"y": np.eye(3)[Y]}, ["0", "1", "2"]),
        ({"y": np.array([1.0, np.nan, 2.0])[Y, None]}, ["1", "", "2"]),
        ({"y": Y - 1}, ["", "0", "1"]),
        ({"y": np.array([-1, 1, 1])[Y]}, ["-1", "1", "1"]),
    ],
)
def test_labels(tmp_path, arrays, names):
    assert open_dataset(saved(tmp_path, images=IMAGES, **arrays)).labels.names() == names * 2


def test_features_with_ids_and_several_columns(tmp_path):
    features = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float16)
    data = open_dataset(saved(tmp_path, features=features, id=np.arange(6) + 10, a=Y, b=Y > 0))
    assert (data.kind, data.labels.columns, data.ids[0]) == ("features", ("a", "b"), "10")
    assert (stored(data) == features).all()
    features[4, 2] = np.nan
    with pytest.raises(DataError, match="row 4: its features include NaN"):
        stored(open_inputs(saved(tmp_path, x=features)))


@pytest.mark.parametrize("key", ["{0}_{1}", "{1}_{0}"])
def test_splits_named_in_the_keys(tmp_path, key):
    parts = {"test": (IMAGES[:2], Y[:2]), "train": (IMAGES[2:], Y[2:])}
    arrays = {key.format(s, k): v for s in parts for k, v in zip("xy", parts[s], strict=True)}
    data = open_dataset(saved(tmp_path, **arrays))
    assert split_sizes(data) == {"train": 4, "test": 2}
    assert (stored(data)[data.splits["train"]] == IMAGES[2:]).all()


def test_images_arranged_by_class(tmp_path):
    data = open_dataset(saved(tmp_path, x=IMAGES[..., 0].reshape(3, 2, 8, 8)))
    assert data.labels.names() == list("001122") and (stored(data) == IMAGES[..., :1]).all()


def test_kuzushiji_49(tmp_path):
    for split, rows in (("train", slice(4)), ("test", slice(4, 6))):
        np.savez(tmp_path / f"k49-{split}-imgs.npz", IMAGES[rows, ..., 0])
        np.savez(tmp_path / f"k49-{split}-labels.npz", Y[rows])
    data = open_dataset(tmp_path)
    assert split_sizes(data) == {"train": 4, "test": 2} and data.labels.names() == list("012012")
    assert (stored(data) == IMAGES[..., :1]).all()


def test_tiered_imagenet_numbers_each_split_from_zero(tmp_path):
    for split, rows in (("train", slice(3)), ("val", slice(3, 6))):
        saved(tmp_path, f"{split}_images.npz", images=IMAGES[rows])
        (tmp_path / f"{split}_labels.pkl").write_bytes(pickle.dumps({"labels": list(Y[rows])}))
    data = open_dataset(tmp_path)
    assert data.labels.names()[2:4] == ["train/2", "val/0"] and (stored(data) == IMAGES).all()
    assert (stored(open_dataset(tmp_path, bgr=True)) == IMAGES[..., ::-1]).all()


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_miniimagenet_pickles(tmp_path, protocol):
    for split, rows in (("train", slice(3)), ("validation", slice(3, 6))):
        classes = defaultdict(list, {f"{split}1": [0, 2], f"{split}2": np.array([1])})
        content = pickle.dumps({"image_data": IMAGES[rows], "class_dict": classes}, protocol)
        (tmp_path / f"mini-imagenet-cache-{split}.pkl").write_bytes(content)
    data = open_dataset(tmp_path)
    assert data.labels.names()[:4] == ["train1", "train2", "train1", "validation1"]
    assert split_sizes(data) == {"train": 3, "val": 3} and (stored(data) == IMAGES).all()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "set.pkl").write_bytes(pickle.dumps({"x": IMAGES, "y": Touches(marker)}))
    inside = saved(tmp_path, x=IMAGES, y=np.array([Touches(marker)] * 6))
    for path in (tmp_path / "set.pkl", inside):
        with pytest.raises(DataError, match=r"refers to .*open"):
            open_dataset(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": Y[:5]}, "x has 6 rows, but y has shape"),
        ({"x": IMAGES}, "has no labels"),
        ({"a": IMAGES, "b": IMAGES}, r"which of its arrays \(a, b\)"),
        ({"x": IMAGES * np.nan, "y": Y}, "NaN"),
        ({"x": IMAGES[:0], "y": Y[:0]}, "expected numbers"),
        ({"x": IMAGES, "y": Y, "classes": np.array(["a", "b"])}, "y holds 2, but 2 classes"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    with pytest.raises(DataError, match=message):
        open_dataset(saved(tmp_path, **arrays))


def test_a_truncated_file(tmp_path):
    path = saved(tmp_path, x=IMAGES, y=Y)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(DataError, match=r"set\.npz is damaged"):
        open_dataset(path)
