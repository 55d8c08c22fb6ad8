"""Small tasks with two label columns, and models for them."""

import numpy as np
import torch
from PIL import Image

from leadnet_ext.data import (
    Augmentation,
    EpisodeSampler,
    cache_rows,
    choose_preprocessing,
    dataset_from_arrays,
)
from leadnet_ext.models import LeadNet, build_backbone
from leadnet_ext.nn import LeadNetHead
from leadnet_ext.recipes import load_recipe, run_recipe
from leadnet_ext.training import EpisodicTrainer, Inputs, Runtime, Schedule


def features(rows=600, classes=6, seed=0):
    """16 features: 8 for each label column. The class centres do not depend on the seed."""
    centres = np.random.default_rng(99).normal(size=(2, classes, 8))
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=(rows, 2))
    x = np.concatenate([centres[a, labels[:, a]] for a in range(2)], 1)
    x += 0.5 * random.normal(size=x.shape)
    return torch.from_numpy(x).float(), torch.from_numpy(labels)


def images(rows=240, classes=4, seed=0):
    """8×8 noise, with a bright row for one label and a bright column for the other."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=(rows, 2))
    x = random.integers(100, size=(rows, 8, 8, 3), dtype=np.uint8)
    x[np.arange(rows), 2 * labels[:, 0], :, 0] = 255
    x[np.arange(rows), :, 2 * labels[:, 1], 1] = 255
    return x, labels


def save_features(path, **options):
    x, labels = features(**options)
    np.savez(path, features=x.numpy(), shape=labels[:, 0].numpy(), size=labels[:, 1].numpy())
    return path


def image_inputs():
    x, labels = images()
    data = dataset_from_arrays(x, {"row": labels[:, 0], "column": labels[:, 1]})
    preprocessing = choose_preprocessing(data)
    store = cache_rows(data, preprocessing)
    preprocessing = preprocessing.fitted(store, torch.arange(len(x)))
    return Inputs(store, preprocessing, Augmentation(min_area=0.8)), data.labels


def image_trainer(steps=12, schedule=None, runtime=None, **options):
    """Everything that has state or is random: batch norm, dropout, augmentation, a view."""
    inputs, labels = image_inputs()
    torch.manual_seed(0)
    backbone = build_backbone("conv4", (3, 8, 8), width=8)
    model = LeadNet(backbone, LeadNetHead(backbone.out_features, 2, map_dim=8))
    return EpisodicTrainer(
        model,
        inputs,
        EpisodeSampler(labels, 3, 1, 3, rows=torch.arange(160), batch_size=2),
        Schedule(**{"steps": steps, "validations": 3, **(schedule or {})}),
        validation=EpisodeSampler(labels, 3, 1, 3, rows=torch.arange(160, 240)),
        val_episodes=20,
        runtime=Runtime(**{"device": "cpu", "checkpoint_seconds": 0, **(runtime or {})}),
        **options,
    )


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


QUICK = {
    "train.steps": 12,
    "train.validations": 2,
    "eval.episodes": 40,
    "eval.val_episodes": 10,
    "model.head_options.map_dim": 4,
    "runtime.device": "cpu",
}


def train(data, out, settings=None, **options):
    """The default recipe, cut short."""
    config = load_recipe("default", {"data.path": data, **QUICK, **(settings or {})})
    return run_recipe(config, out, **options)


def arguments(data, out, settings=None):
    """The same as a command line."""
    pairs = (QUICK | (settings or {})).items()
    return ["train", "default", "--data", str(data), "--out", str(out)] + [
        f"--set={key}={value}" for key, value in pairs
    ]


def save_class_folders(folder, sizes):
    random = np.random.default_rng(0)
    for name, size in sizes.items():
        (folder / name).mkdir(parents=True)
        pattern = random.integers(200, size=(8, 8, 3))
        for index in range(size):
            pixels = pattern + random.integers(56, size=pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


class Crash(Exception):
    pass


def crash_at(stage, step):
    """A progress callback that raises before the step is saved."""

    def progress(name, done, total):
        if (name, done) == (stage, step):
            raise Crash

    return progress
