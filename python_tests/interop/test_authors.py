import json
from pathlib import Path

import numpy as np
import pytest
import torch

from leadnet_ext.interop import (
    authors_key,
    backbone_from_feat,
    head_from_authors,
    model_from_authors,
)
from leadnet_ext.models import ResNet12

GOLDEN = Path(__file__).parent / "golden"


def golden(prefix):
    with np.load(GOLDEN / "authors_head.npz") as arrays:
        return {
            key.removeprefix(prefix): torch.from_numpy(arrays[key])
            for key in arrays
            if key.startswith(prefix)
        }


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("promise_n_way", [False, True])
@pytest.mark.parametrize("episode", ["five_shot", "one_shot"])
def test_head_reproduces_the_released_code(episode, promise_n_way, encoded):
    head, want = head_from_authors(golden("weights/")), golden(f"{episode}/")
    support, query = want["support"].requires_grad_(), want["query"].requires_grad_()
    prepare = head.encode if encoded else lambda rows: rows
    details = head.details(
        prepare(support),
        want["support_labels"],
        prepare(query),
        query_labels=want["query_labels"],
        support_view=prepare(want["support_view"]) if "support_view" in want else None,
        n_way=len(want["context"]) if promise_n_way else None,
    )
    details.loss.backward()
    got = {
        "logits": details.scores,
        "context": details.v,
        "loss": details.loss,
        "grad_support": support.grad,
        "grad_query": query.grad,
        **{f"grad/{authors_key(name)}": value.grad for name, value in head.named_parameters()},
    }
    assert {key for key in want if key.startswith("grad")} <= set(got)
    torch.testing.assert_close(got, {key: want[key] for key in got}, rtol=1e-10, atol=1e-13)


def test_head_copies_the_tensors_and_draws_no_random_numbers():
    state, generator = golden("weights/"), torch.get_rng_state()
    head = head_from_authors({"params": state}, balance=0.0)
    assert torch.equal(generator, torch.get_rng_state())
    assert head.config["balance"] == 0 and not head.training
    head.maps.shift.data.zero_()
    assert state["decompose.bias.weight"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"get_affiliation.cls.bias": None}, "missing.*get_affiliation.cls.bias"),
        ({"slf_attn.w": torch.ones(1)}, "unexpected.*slf_attn.w"),
        ({"decompose.bias.weight": torch.ones(6, 9)}, r"decompose.bias.weight is \[6, 9\]"),
        ({"decompose.scale.weight": None}, "no matrix 'decompose.scale.weight'"),
        ({"module.decompose.bias.weight": torch.ones(6, 24)}, "both with and without"),
    ],
)
def test_a_key_that_does_not_match_is_named(change, message):
    state = {k: v for k, v in (golden("weights/") | change).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        head_from_authors(state)


@pytest.fixture(scope="module")
def params():
    """Random weights under the keys and shapes of the authors' real checkpoints."""
    generator = torch.Generator().manual_seed(0)

    def fill(key, shape):
        if key.endswith("num_batches_tracked"):
            return torch.tensor(7)
        if len(shape) == 1:
            return torch.rand(shape, generator=generator) + 0.5
        return torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5

    layout = json.loads((GOLDEN / "authors_checkpoint_layout.json").read_text())
    return {key: fill(key, shape) for key, shape in layout.items()}


def encoder_of(params, prefix):
    return {
        prefix + key.removeprefix("encoder."): value
        for key, value in params.items()
        if key.startswith("encoder.")
    }


def test_model_is_the_head_on_the_encoder(params, tmp_path):
    torch.save({"params": params}, tmp_path / "max_acc.pth")
    model = model_from_authors(tmp_path / "max_acc.pth")
    encoder = ResNet12().eval()
    encoder.load_state_dict(encoder_of(params, ""))
    images, labels = torch.randn(7, 3, 16, 16), torch.tensor([0, 1, 0, 1])
    with torch.no_grad():
        features = encoder(images)
        want = head_from_authors(params)(features[:4], labels, features[4:])
        torch.testing.assert_close(model(images[:4], labels, images[4:]), want)
    assert all(value.requires_grad for value in model.parameters())


def test_pre_trained_backbone_from_several_gpus(params, tmp_path):
    path = tmp_path / "Res12-pre.pth"
    classifier = {"fc.weight": torch.ones(64, 640), "fc.bias": torch.ones(64)}
    torch.save({"params": encoder_of(params, "encoder.module.") | classifier}, path)
    torch.testing.assert_close(dict(backbone_from_feat(path).state_dict()), encoder_of(params, ""))
    with pytest.raises(ValueError, match=r"unexpected.*fc\.weight"):
        backbone_from_feat(path, ignore=())
    with pytest.raises(ValueError, match="backbone_from_feat"):
        model_from_authors(path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"params": MakesAFolder(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="more than tensors"):
        model_from_authors(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()
