"""The data path: its share of a training step, its growth with the data, and the sampler."""

import itertools
import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from leadnet_ext.data import (
    Augmentation,
    EpisodeSampler,
    cache_rows,
    choose_preprocessing,
    open_dataset,
    split_dataset,
)
from leadnet_ext.models import Conv4, LeadNet
from leadnet_ext.nn import LeadNetHead


def write_jpegs(root, count, size):
    """Smooth random pictures, which compress about as photographs do, in 20 class folders."""
    rng = np.random.default_rng(0)
    for index in range(count):
        folder = root / f"class{index % 20}"
        folder.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (size // 4, size // 4, 3), np.uint8))
        coarse.resize((size, size)).save(folder / f"{index}.jpg")
    return root


@pytest.mark.parametrize("jitter", [0.0, 0.4])
@pytest.mark.parametrize("size", [28, pytest.param(84, marks=pytest.mark.full)])
def test_episode_input(timed, device, tmp_path, size, jitter):
    """Sampling, reading and augmenting an episode. The Conv4 step should take 10 times as long."""
    data = open_dataset(write_jpegs(tmp_path / "images", 500, size))
    prep = choose_preprocessing(data, mean=[0.5], std=[0.25])
    store = cache_rows(data, prep, cache_dir=tmp_path / "cache")
    sampler, steps = EpisodeSampler(data.labels, 5, 5, 15), itertools.count()
    augment = Augmentation(flip=jitter > 0, jitter=jitter)
    changes = [transforms.RandomHorizontalFlip(), transforms.ColorJitter(jitter, jitter, jitter)]
    usual = transforms.Compose(
        [
            transforms.RandomResizedCrop(size, (augment.min_area, 1)),
            *(changes if jitter else []),
            transforms.ToTensor(),
            transforms.Normalize(prep.mean, prep.std),
        ]
    )

    def rows():
        episode = sampler.batch(next(steps))
        return torch.cat([episode.support[0], episode.query[0]])

    def batched():
        return augment(store[rows()].to(device), prep, seed=next(steps))

    def one_by_one():
        return torch.stack([usual(Image.open(data.ids[row])) for row in rows()]).to(device)

    backbone = Conv4(prep.input_shape)
    model = LeadNet(backbone, LeadNetHead(backbone.out_features, 4))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    images, episode = batched(), sampler.batch(0).to(device)

    def step():
        optimizer.zero_grad()
        labels, answers = episode.support_labels[0], episode.query_labels[0]
        model.loss(images[:25], labels, images[25:], answers, n_way=5).backward()
        optimizer.step()

    forms = {"fused": batched, "decode each episode": one_by_one, "Conv4 step": step}
    shape = f"100 images of {size}x{size}, {'crop, flip, jitter' if jitter else 'crop'}"
    timed(forms, op="episode input", mode="training", shape=shape)


def test_preparing_a_folder(timed, quick, tmp_path):
    """Open, decode, split and measure, from an empty cache. The ratio should be at most 10."""
    base = 300 if quick else 1000

    def preparing(count):
        root = write_jpegs(tmp_path / f"{count} images", count, 84)

        def prepare():
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            data = open_dataset(root)
            prep = choose_preprocessing(data)
            store = cache_rows(data, prep, cache_dir=tmp_path / "cache")
            return prep.fitted(store, split_dataset(data, store)["train"])

        return prepare

    forms = {"fused": preparing(base), "ten times the images": preparing(10 * base)}
    timed(forms, op="prepare data", mode="cold", shape=f"{base} images of 84x84", rounds=3)
    tracemalloc.start()
    forms["fused"]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 + 1000 * base  # an image is 21,168 bytes


@pytest.mark.parametrize(("way", "shot"), [(5, 5), (20, 1)])
def test_sampler(timed, way, shot):
    labels = torch.arange(60_000) % 100
    sampler = EpisodeSampler(labels, way, shot, 15)
    members = [(labels == label).nonzero()[:, 0].tolist() for label in range(100)]

    def loop():
        draws = (random.sample(members, way) for _ in range(10_000))
        return torch.tensor([[random.sample(rows, shot + 15) for rows in draw] for draw in draws])

    forms = {"fused": lambda: sampler.episodes(0, 10_000), "Python loop": loop}
    timed(forms, op="sampler", mode="10,000 episodes", shape=f"{way}-way {shot}-shot", rounds=3)
