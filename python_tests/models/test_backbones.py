import json
import subprocess
import sys

import pytest
import torch
import torchvision

from leadnet_ext.models import ResNet12, ResNet18, build_backbone, input_settings


@pytest.mark.parametrize(
    ("name", "shape", "options", "features"),
    [
        ("conv4", (3, 84, 84), {}, 1600),
        ("conv4", (1, 8, 8), {"width": 16}, 16),
        ("conv4", (3, 33, 20), {"pool": "mean"}, 64),
        ("resnet10", (1, 32, 32), {}, 512),
        ("resnet12", (3, 16, 16), {}, 640),
        ("mlp", (7,), {"widths": [9, 5]}, 5),
        ("none", (2, 3, 3), {}, 18),
        ("timm:test_vit", (3, 32, 32), {}, 64),
    ],
)
def test_rebuilt_from_json_with_the_stated_width(name, shape, options, features):
    settings = {"name": name, "input_shape": shape, "pretrained": False, **options}
    first, second = build_backbone(**settings), build_backbone(**json.loads(json.dumps(settings)))
    inputs = torch.randn(2, *shape)
    assert first(inputs).shape == (2, features) and first.out_features == features
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.eval()(inputs), second.eval()(inputs))


def test_resnet18_is_torchvisions():
    theirs, ours = torchvision.models.resnet18().eval(), ResNet18().eval()
    theirs.fc = torch.nn.Identity()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(ours(images), theirs(images))


def test_resnet12_drops_blocks_only_as_training_goes_on():
    block = ResNet12().layer3[0]
    maps = torch.randn(4, 160, 12, 12)
    assert (block(maps) == 0).float().mean() < 0.005
    block.bn1.num_batches_tracked.fill_(10**6)
    assert 0.07 < (block(maps) == 0).float().mean() < 0.13
    assert (block.eval()(maps) != 0).all()


def test_a_frozen_backbone_stays_fixed_in_a_training_model():
    backbone = build_backbone("conv4", (1, 8, 8), frozen=True)
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    assert not torch.nn.Sequential(backbone).train()(torch.randn(4, 1, 8, 8)).requires_grad
    torch.testing.assert_close(backbone.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("conv5", (3, 8, 8), {}, "conv4.*'conv5'"),
        ("conv4", (8,), {}, "'mlp' or 'none'"),
        ("conv4", (3, 8, 8), {"widht": 3}, "no option 'widht'"),
        ("timm:nothing", (3, 8, 8), {}, "no model 'nothing'"),
    ],
)
def test_bad_settings_are_named(name, shape, options, message):
    with pytest.raises(ValueError, match=message):
        build_backbone(name, shape, **options)


def test_input_settings_follow_the_weights():
    assert input_settings("timm:resnet18.a1_in1k")["crop_fraction"] == 0.95
    assert input_settings("conv4") == {}


def test_import_needs_only_torch():
    code = "import sys, leadnet_ext.models; print({'timm','torchvision','PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_conv3_averages_shifted_copies_in_eval_mode_only():
    plain, shifting = (
        build_backbone("conv3", (1, 9, 8), width=8, depths=[1, 2, 1], normalize=True, shift=shift)
        for shift in (0, 1)
    )
    shifting.load_state_dict(plain.state_dict())
    images = torch.nn.functional.pad(torch.randn(3, 1, 7, 6), [1] * 4)
    assert shifting(images).equal(plain(images))
    moves = [(0, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)]
    copies = torch.stack([plain.eval()(images.roll(move, (2, 3))) for move in moves])
    torch.testing.assert_close(shifting.eval()(images), copies.mean(0))
    for bad in ({"shift": -1}, {"depths": [1, 1]}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
            build_backbone("conv3", (1, 8, 8), **bad)
