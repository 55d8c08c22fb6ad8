import gzip

import numpy as np
import pytest

from leadnet_ext.data import DataError, cache_rows, choose_preprocessing, open_dataset

IMAGES = np.random.default_rng(0).integers(256, size=(9, 6, 6), dtype=np.uint8)
LABELS = np.arange(9, dtype=np.uint8) % 3


def save(folder, suffixes=("",), separator="-"):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, rows in (("train", slice(3, None)), ("t10k", slice(3))):
        for kind, array in (("images", IMAGES[rows]), ("labels", LABELS[rows])):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            for suffix in suffixes:
                path = folder / f"{prefix}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
                path.write_bytes((gzip.compress if suffix else bytes)(header + array.tobytes()))


@pytest.mark.parametrize(
    ("inside", "suffixes", "separator"),
    [("", [""], "."), ("", [".gz"], "-"), ("MNIST/raw", ["", ".gz"], "-")],
)
def test_the_ways_mnist_is_kept(tmp_path, inside, suffixes, separator):
    save(tmp_path / inside, suffixes, separator)
    data = open_dataset(tmp_path)
    store = cache_rows(data, choose_preprocessing(data))
    assert data.labels.names() == list(map(str, LABELS))
    assert np.array_equal(store[data.splits["test"]][:, 0], IMAGES[:3])
    assert np.array_equal(store[data.splits["train"]][:, 0], IMAGES[3:])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_faults_name_the_file(tmp_path, suffix):
    save(tmp_path, [suffix])
    path = tmp_path / f"train-labels-idx1-ubyte{suffix}"
    with pytest.raises(DataError, match="give their folder"):
        open_dataset(path)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match=r"train-labels.* is damaged"):
        open_dataset(tmp_path)
    path.write_bytes((tmp_path / f"t10k-labels-idx1-ubyte{suffix}").read_bytes())
    with pytest.raises(DataError, match="one for each label"):
        open_dataset(tmp_path)
    path.unlink()
    with pytest.raises(DataError, match="needs both"):
        open_dataset(tmp_path)
