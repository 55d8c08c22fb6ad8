import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from leadnet_ext.data import DataError, cache_rows, choose_preprocessing, decoding, open_dataset
from leadnet_ext.data.row_log import RowLog

from .samples import noise, pixels_of, stored, write_images

NAMES = [f"{label}/{number}.png" for label in "ab" for number in range(5)]
PIXELS = np.stack([pixels_of(name) for name in NAMES])


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path, NAMES)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files decoded so far."""
    names, read = [], decoding.read_image
    monkeypatch.setattr(decoding, "_FILES_PER_TASK", 4)
    monkeypatch.setattr(
        decoding, "read_image", lambda path, how: names.append(path[-7:]) or read(path, how)
    )
    return names


def store_of(root, **options):
    data = open_dataset(root)
    return cache_rows(data, choose_preprocessing(data), **options)


def test_only_new_and_changed_files_are_decoded(root, decoded):
    first = store_of(root)
    assert store_of(root).fingerprint == first.fingerprint and decoded == NAMES
    before = os.stat(root / "a/1.png")
    shutil.copyfile(root / "b/1.png", root / "a/1.png")
    os.utime(root / "a/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(root / "a/1.png").st_size == before.st_size
    write_images(root, ["b/7.png"])
    (root / "a/0.png").unlink()
    second = store_of(root)
    assert decoded[10:] == ["a/1.png", "b/7.png"] and second.fingerprint != first.fingerprint
    assert torch.equal(second[0], first[6]) and second.digests[0] == first.digests[6]
    assert (first[:].movedim(1, -1).numpy() == PIXELS).all()


def test_an_interrupted_build_carries_on(root, decoded, cache_dir):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store_of(root, progress=interrupt)
    for path in cache_dir.glob("*/*.bin"):  # as if killed in the middle of a write
        path.write_bytes(path.read_bytes() + b"torn")
    assert (stored(open_dataset(root)) == PIXELS).all() and decoded == NAMES


def test_stale_rows_do_not_pile_up(tmp_path, cache_dir):
    stores = []
    for seed in range(3):
        np.savez(tmp_path / "set.npz", x=noise(4, 8, 8, seed=seed), y=np.arange(4))
        stores.append(store_of(tmp_path))
        stores.append(pickle.dumps(stores[-1]))
    assert next(cache_dir.glob("*/rows.bin")).stat().st_size == 4 * 64
    for seed in range(3):
        assert (stores[2 * seed][:][:, 0].numpy() == noise(4, 8, 8, seed=seed)).all()
    with pytest.raises(DataError, match="rebuilt while in use"):
        pickle.loads(stores[1])


def test_spawned_workers_take_over_a_long_job(root, decoded, monkeypatch):
    monkeypatch.setattr(decoding, "_SECONDS_MEASURED", -1)
    monkeypatch.setattr(decoding, "_SECONDS_WORTH_WORKERS", -1)
    monkeypatch.setattr(decoding.joblib, "cpu_count", lambda: 2)
    assert (stored(open_dataset(root)) == PIXELS).all() and decoded == NAMES[:4]


def test_a_store_travels_to_a_spawned_loader_without_its_pixels(root):
    store = store_of(root)
    assert len(pickle.dumps(store)) < PIXELS.nbytes
    loader = torch.utils.data.DataLoader(store, 10, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(next(iter(loader)), store[:])


def test_a_file_that_vanished_is_named(root):
    data = open_dataset(root)
    (root / "b/2.png").unlink()
    with pytest.raises(DataError, match=r"(?s)missing.*b/2\.png"):
        stored(data)


def test_too_little_disk_is_refused_before_decoding(root, decoded, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DataError, match="LEADNET_CACHE"):
        store_of(root)
    assert not decoded


def test_format_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/cache_v1", tmp_path / "cache")
    log = RowLog(folder, np.dtype(("u1", (2, 2, 1))))
    log.prepare("")
    assert log.values().ravel().tolist() == list(range(8))
    assert log.entries().tolist() == [(b"a" * 16, b"c" * 16), (b"b" * 16, b"d" * 16)]
    (folder / "about.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(DataError, match="format version 2"):
        log.prepare("")
