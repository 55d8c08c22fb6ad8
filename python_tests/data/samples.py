"""Small files for the tests to read."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from leadnet_ext.data import cache_rows, choose_preprocessing


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_images(root, names):
    """Lossless 8×8 noise that depends on the name, whatever the extension says."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels_of(name)).save(path, "PNG")
    return root


def pixels_of(name):
    return noise(8, 8, 3, seed=zlib.crc32(name.encode(errors="replace")))


def stored(data, **settings):
    """Every row as the cache holds it; images as `[R, S, S, C]`."""
    rows = cache_rows(data, choose_preprocessing(data, **settings))[:]
    return (rows.movedim(1, -1) if data.kind == "images" else rows).numpy()


def labelled(data, root):
    """`{path below root: (label, ...)}`."""
    names = zip(*map(data.labels.names, range(len(data.labels.columns))), strict=True)
    return {str(Path(p).relative_to(root)): row for p, row in zip(data.ids, names, strict=True)}


def split_sizes(data):
    return {name: len(rows) for name, rows in data.splits.items()}
