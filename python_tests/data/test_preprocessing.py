import json

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as tv

from leadnet_ext.data import (
    Augmentation,
    DataError,
    Preprocessing,
    cache_rows,
    choose_preprocessing,
    dataset_from_arrays,
)
from leadnet_ext.data.augment import _jitter

from .samples import noise

VERSION_1 = """{"format_version": 1, "kind": "images", "size": 8, "channels": 3,
"crop_fraction": 0.8, "fit": "crop", "interpolation": "bilinear",
"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}"""
PREP = Preprocessing.from_dict(json.loads(VERSION_1))
BATCH = torch.from_numpy(noise(2, 20, 10, 10, 3)).movedim(-1, -3)


def test_version_1_crops_and_normalises_like_torchvision():
    expected = tv.normalize(tv.center_crop(BATCH / 255, 8), PREP.mean, PREP.std)
    torch.testing.assert_close(PREP(BATCH), expected)
    assert PREP(BATCH[0]).is_contiguous(memory_format=torch.channels_last)
    assert PREP.to_dict() == json.loads(VERSION_1)
    with pytest.raises(DataError, match="format version 2"):
        Preprocessing.from_dict(PREP.to_dict() | {"format_version": 2})


@pytest.mark.parametrize("shape", [(40, 6, 6, 3), (40, 7)])
def test_statistics_come_from_the_training_rows_alone(shape):
    x = noise(*shape) // 2
    x[30:] = 255
    data = dataset_from_arrays(x, np.arange(40))
    prep = choose_preprocessing(data)
    store, rows = cache_rows(data, prep), torch.arange(30)
    inputs = prep.fitted(store, rows)(store[rows])
    assert inputs.transpose(0, 1).flatten(1).mean(1).abs().max() < 1e-5
    assert inputs.std(correction=0) == pytest.approx(1, abs=1e-4)


def test_data_of_another_kind_or_width_is_refused():
    data = dataset_from_arrays(np.zeros((2, 7)), [0, 1])
    with pytest.raises(DataError, match="takes images, but the data holds features"):
        cache_rows(data, PREP)
    with pytest.raises(DataError, match="takes 5 features, but the data has 7"):
        cache_rows(data, Preprocessing("features", 5))


def test_augmentation_depends_only_on_its_seed():
    augment, state = Augmentation(flip=True, jitter=0.4, noise=0.1), torch.get_rng_state()
    same = BATCH[:1, :1].expand_as(BATCH)
    first = augment(same, PREP, seed=(3, 7, 0))
    assert first.shape == (2, 20, 3, 8, 8) and len(first.flatten(0, 1).unique(dim=0)) == 40
    assert torch.equal(first, augment(same, PREP, seed=(3, 7, 0)))
    assert not torch.equal(first, augment(same, PREP, seed=(3, 7, 1)))
    assert torch.equal(state, torch.get_rng_state())


def test_default_crops_keep_colour_and_side_and_cover_the_stated_area():
    ramp = torch.arange(0, 250, 5, dtype=torch.uint8).expand(50, 50)
    batch = torch.stack([ramp, ramp.T, torch.full_like(ramp, 77)]).expand(300, 3, 50, 50)
    crops = Augmentation()(batch, Preprocessing("images", 50), seed=0) * 255
    area = (crops[:, 0, 0, -1] - crops[:, 0, 0, 0]) * (crops[:, 1, -1, 0] - crops[:, 1, 0, 0])
    assert 0.69 < area.min() / 245**2 < 0.72 and 0.97 < area.max() / 245**2 < 1.001
    assert (crops[:, 0].diff() > 0).all() and (crops[:, 2] - 77).abs().max() < 1e-3


def test_flips_mirror_the_centre_crop():
    plain, flipped = PREP(BATCH), Augmentation(min_area=1, flip=True)(BATCH, PREP, seed=0)
    kept, mirrored = ((flipped - x).abs().amax((2, 3, 4)) < 1e-4 for x in (plain, plain.flip(-1)))
    assert (kept ^ mirrored).all() and 10 < mirrored.sum() < 30


def test_jitter_is_torchvisions():
    images = BATCH[0] / 255
    expected = tv.adjust_saturation(tv.adjust_contrast(tv.adjust_brightness(images, 0.8), 0.7), 0.6)
    got = _jitter(images * 255, *torch.tensor([0.8, 0.7, 0.6])) / 255
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def test_a_warp_moves_each_entry_of_the_affine_map_within_its_bound():
    ramp = torch.arange(0, 250, 5, dtype=torch.uint8).expand(50, 50)
    batch = torch.stack([ramp, ramp.T, ramp]).expand(300, 3, 50, 50)
    read = (
        Augmentation(min_area=1, warp=0.2)(batch, Preprocessing("images", 50), seed=0)[:, :2] * 255
    )
    across, down = (read[..., 25, 35] - read[..., 25, 15], read[..., 35, 25] - read[..., 15, 25])
    linear = torch.stack([across, down], -1) / 100 - torch.eye(2)
    shift = read[..., 24:26, 24:26].mean((2, 3)) / 125 - 0.98
    for change in (linear, shift):
        assert ((change.abs().amax(0) - 0.195).abs() < 0.006).all()
    with pytest.raises(ValueError, match="warp must be"):
        Augmentation(warp=0.5)
