import dataclasses
import errno
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leadnet_ext.nn import LeadNetHead, SupportSet, triplets

from .conftest import DIM, build, rows

VERSION_1 = Path(__file__).parent / "support_set_v1.pt"


def test_it_scores_as_the_head_does_in_eval_mode(head, episode):
    support, labels, query, _ = episode
    labels, view = torch.tensor([42, 7, 35])[labels], support + 0.1 * rows(8)
    want = head.details(support, labels, query, support_view=view)
    fitted = head.train().fit(support, labels, support_view=view)
    assert head.training
    assert_close((fitted(query), fitted.classes, fitted.v), (want.scores, want.classes, want.v))
    assert_close(torch.stack([fitted(row) for row in query]), want.scores)
    assert fitted.predict(query[2]) == want.classes[want.scores[2].argmax()]
    assert fitted(query[:0]).shape == (0, 3)


def test_nothing_changes_it(head, episode):
    support, labels, query, _ = episode
    fitted = head.fit(support, labels)
    before = fitted(query), fitted.predict(query)
    with torch.no_grad():
        for value in (support, labels, fitted.classes, fitted.v, *head.parameters()):
            value.zero_()
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted.class_names = ("a", "b", "c")
    assert_close((fitted(query), fitted.predict(query)), before, rtol=0, atol=0)


def test_gradients_reach_the_query_after_inference_mode(episode):
    head, (support, labels, query, _) = build("triplet"), episode
    with torch.inference_mode():
        fitted = head.fit(support, labels)
    scores = fitted(query.requires_grad_()), head(support, labels, query)
    assert_close(*(torch.autograd.grad(part[:, 0].sum(), query) for part in scores))


def test_save_and_load(head, episode, tmp_path):
    fitted = head.fit(*episode[:2], class_names=["007", "NA", "猫"])
    fitted.save(tmp_path / "new" / "shoes.pt")
    loaded = SupportSet.load(tmp_path / "new" / "shoes.pt")
    for other in (loaded, loaded.to("cpu"), pickle.loads(pickle.dumps(fitted))):
        assert torch.equal(other(episode[2]), fitted(episode[2]))
        assert other.class_names == ("007", "NA", "猫")


def test_options_given_as_numpy_scalars_can_be_stored(episode, tmp_path):
    head = LeadNetHead(np.int64(DIM), 2, temperature=np.float32(0.5), context=np.str_("none"))
    head.fit(*episode[:2]).save(tmp_path / "file.pt")
    assert_close(SupportSet.load(tmp_path / "file.pt")(episode[2]), head.eval()(*episode[:3]))


def test_version_1_opens_and_gives_the_scores_it_gave():
    fitted = SupportSet.load(VERSION_1)
    assert fitted.class_names == ("boot", "clog", "mule") and fitted.classes.tolist() == [7, 35, 42]
    want = torch.tensor([-11.0213, -0.15926, -1.91591])
    assert_close(fitted(torch.linspace(-1, 1, DIM)), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"kind": "run"}, "not a saved support set"),
        ({"weights": {}}, "damaged"),
        ({"class_names": Path("code")}, "more than tensors"),
    ],
)
def test_other_files_are_refused(change, message, tmp_path):
    torch.save(torch.load(VERSION_1, weights_only=True) | change, tmp_path / "file.pt")
    with pytest.raises(ValueError, match=message):
        SupportSet.load(tmp_path / "file.pt")


@pytest.mark.parametrize("size", [0, 3, 2000, -30])
def test_a_truncated_file_is_refused(size, tmp_path):
    (tmp_path / "file.pt").write_bytes(VERSION_1.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"file\.pt is damaged"):
        SupportSet.load(tmp_path / "file.pt")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left")

    fitted, path = SupportSet.load(VERSION_1), tmp_path / "file.pt"
    path.write_bytes(b"old")
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match=r"No space.*file\.pt"):
        fitted.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_bad_input_is_named(episode):
    head, (support, labels, query, _) = build("default"), episode
    fitted = head.fit(support, labels)
    with pytest.raises(ValueError, match="class_names must name 3 classes"):
        head.fit(support, labels, class_names=["a"])
    with pytest.raises(ValueError, match=r"support must be one tensor \[M, D\]"):
        head.fit(support[None], labels)
    with pytest.raises(ValueError, match=r"query must have shape \[..., 7\]"):
        fitted(query.T)
    support[6, 0] = query[1, 0] = torch.inf
    with pytest.raises(ValueError, match=r"support must be finite.*\[6\]"):
        head.fit(support, labels)
    with pytest.raises(ValueError, match=r"query must be finite.*\[1\]"):
        fitted.predict(query)


@pytest.mark.parametrize("name", ["default", "triplet", "authors"])
def test_a_thousand_uneven_classes_in_any_order(name):
    head, centres = build(name), rows(1000)
    labels = torch.arange(1000).repeat_interleave(1 + torch.arange(1000) % 7)
    support, order = centres[labels] + 0.01 * rows(len(labels)), torch.randperm(len(labels))
    fitted, shuffled = head.fit(support, labels), head.fit(support[order], -labels[order])
    assert_close(fitted(centres[:50]), shuffled(centres[:50]).flip(-1))
    if name == "default":
        assert fitted.predict(centres[:200]).eq(torch.arange(200)).double().mean() > 0.95


@pytest.mark.parametrize("name", ["triplet", "authors"])
def test_neighbourhoods_that_hold_every_row_give_the_exact_context(name, episode, monkeypatch):
    head = build(name)
    monkeypatch.setattr(triplets, "_EXACT_ROWS", 0)
    assert_close(head.fit(*episode[:2]).v, head.details(*episode[:3]).v)
