"""A tiny run on images whose class is their colour."""

import numpy as np
import pytest
from PIL import Image

from leadnet_ext.recipes import load_recipe, run_recipe

COLOURS = {
    "007": (200, 30, 30),
    "<b>猫&$x$": (30, 200, 30),
    "=1+1": (30, 30, 200),
}


def paint(root, count, seed):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = (colour + rng.integers(-25, 25, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="package", autouse=True)
def cache_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEADNET_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="package")
def images(tmp_path_factory):
    return paint(tmp_path_factory.mktemp("images"), 20, seed=0)


@pytest.fixture(scope="package")
def run(tmp_path_factory, images, cache_dir):
    settings = {
        "data.path": str(images),
        "model.backbone_options": {"width": 8},
        "model.n_attributes": 2,
        "episode": {"n_way": 3, "n_shot": 2, "n_query": 2},
        "train.steps": 20,
        "train.validations": 2,
        "train.protonet": True,
        "eval": {"episodes": 20, "val_episodes": 10},
    }
    folder = tmp_path_factory.mktemp("run")
    run_recipe(load_recipe("default", settings), folder)
    return folder


@pytest.fixture
def support(tmp_path):
    return paint(tmp_path / "support", 3, seed=1)
