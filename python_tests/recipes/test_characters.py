"""The Kuzushiji and Omniglot recipes, on a few tiny images."""

import numpy as np
import pytest
import torch
from PIL import Image

from leadnet_ext.cli.tables import print_results
from leadnet_ext.data import EpisodeSampler
from leadnet_ext.recipes import load_recipe, run_recipe
from leadnet_ext.recipes.colored_kuzushiji import ColorsSection, colored_arrays
from leadnet_ext.recipes.omniglot import omniglot_experiment
from leadnet_ext.training import Run, evaluate_run, figures, select_rows
from python_tests.training import toy

TINY = {
    "input.size": 8,
    "model.backbone_options.width": 8,
    "episode.n_way": 2,
    "episode.n_query": 1,
    "train.n_way": 2,
    "train.n_query": 1,
    "train.steps": 1,
    "eval.episodes": 4,
    "eval.val_episodes": 2,
    "runtime.device": "cpu",
    "runtime.precision": "float32",
}
KUZUSHIJI = TINY | {"colors.base_classes": 3, "colors.val_classes": 2}
OMNIGLOT = TINY | {"pretrain.steps": 2, "omniglot.val_alphabets": 1}


def pixels(*shape):
    return np.random.default_rng(shape).integers(256, size=(*shape, 8, 8), dtype="u1")


def refused(recipe, settings, message, out):
    with pytest.raises(ValueError, match=message):
        run_recipe(load_recipe(recipe, settings), out)
    assert not out.exists()


@pytest.fixture
def k49(tmp_path):
    (folder := tmp_path / "k49").mkdir()
    for split, each in (("train", 9), ("test", 5)):
        np.savez(folder / f"k49-{split}-imgs.npz", pixels(7 * each))
        np.savez(folder / f"k49-{split}-labels.npz", np.arange(7 * each) % 7)
    return folder


@pytest.mark.parametrize("std", [0, 0.1])
def test_base_and_novel_classes_have_colours_of_their_own(std):
    characters = np.repeat(list("abcdefg"), 300)
    colors = ColorsSection(std=std, base_classes=3, val_classes=2)
    arrays, candidate = colored_arrays(np.full((2100, 1, 1, 1), 255), characters, colors, 0)
    ink, splits = arrays["images"].reshape(7, 100, 3, 3) / 255, arrays["split"].reshape(7, 300)
    assert (splits == splits[:, :1]).all()
    assert sorted(splits[:, 0]) == ["test"] * 2 + ["train"] * 3 + ["val"] * 2
    assert (candidate.reshape(7, 100, 3) == np.arange(3)).all()
    assert ink.std(1).mean() == pytest.approx(std, abs=0.015)
    if not std:
        assert ink[splits[:, 0] == "train"].max() <= 0.502 >= 1 - ink[splits[:, 0] != "train"].min()
        assert len(np.unique(ink.reshape(-1, 3), axis=0)) == 21


@pytest.mark.parametrize("plan", ["DrawClass", "DrawTask"])
def test_a_kuzushiji_run_keeps_its_drawing_plan(plan, k49, tmp_path, monkeypatch):
    monkeypatch.setattr(figures.TSNE, "fit_transform", lambda _, points: points[:, :2])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    settings = {"data.path": k49, "colors.plan": plan, "colors.std": 0}
    config = load_recipe(
        "colored-kuzushiji", KUZUSHIJI | settings | {"colors.images_per_class": 12}
    )
    run = Run(tmp_path / "run")
    results = run_recipe(config, run.path)
    assert {"leadnet", "protonet", "gain"} <= results["metrics"].keys()
    assert run.picture_path.exists()
    assert evaluate_run(run.path, n_episodes=4, device="cpu") == run.evaluation()
    held = select_rows(run, k49)
    assert (len(held.dataset), len(held.rows)) == (7 * 12, 2 * 12)
    episodes = EpisodeSampler(held.dataset.labels, 2, 1, 1, rows=held.rows).episodes(0, 50)
    support, query = (
        held.inputs.source[rows].float().sum((-1, -2))
        for rows in (episodes.support, episodes.query)
    )
    same_colour = torch.cosine_similarity(support, query, -1) > 0.9999
    assert same_colour.all() == (plan == "DrawTask")


def test_kuzushiji_refuses_other_data(k49, tmp_path):
    for settings, message in (
        ({"data.path": toy.save_features(tmp_path / "features.npz")}, "takes images with one"),
        ({"data.path": k49, "colors.base_classes": 4}, "too few of the 7 classes"),
        ({"data.path": k49, "colors.plan": "DrawAll"}, "DrawClass"),
    ):
        refused("colored-kuzushiji", KUZUSHIJI | settings, message, tmp_path / "run")


@pytest.fixture
def omniglot(tmp_path):
    """Four alphabets of two characters; the first is for evaluation."""
    alphabet = np.repeat(list("abcd"), 2)
    np.savez(
        tmp_path / "omniglot.npz", x=pixels(8, 5), alphabet=alphabet, background=alphabet > "a"
    )
    return tmp_path / "omniglot.npz"


def test_omniglot_is_tested_on_the_official_runs_beside_it(omniglot, tmp_path, capsys):
    support, answers = pixels(2, 3), np.array([[1, 2, 0], [0, 2, 1]])
    query = support[np.arange(2)[:, None], answers]  # Copies, which any model recognises.
    np.savez(tmp_path / "omniglot_runs.npz", support_x=support, query_x=query, query_y=answers)
    run = Run(tmp_path / "run")
    results = run_recipe(load_recipe("omniglot", OMNIGLOT | {"data.path": omniglot}), run.path)
    assert results["metrics"]["runs_leadnet"] == results["metrics"]["runs_protonet"] == 100
    assert evaluate_run(run.path, n_episodes=4, device="cpu") == run.evaluation()
    print_results(results)
    assert "On the official runs" in capsys.readouterr().out


def test_omniglot_holds_out_whole_alphabets_in_either_layout(omniglot, tmp_path):
    for row, image in enumerate(pixels(8, 5).reshape(40, 8, 8)):
        part = "images_background" if row >= 10 else "images_evaluation"
        folder = tmp_path / "folders" / part / "abcd"[row // 10] / f"character{row // 5}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png")
    found = []
    for path in (omniglot, tmp_path / "folders"):
        experiment = omniglot_experiment(load_recipe("omniglot", OMNIGLOT | {"data.path": path}))
        found.append({name: experiment.store[rows] for name, rows in experiment.splits.items()})
    alphabets = torch.from_numpy(pixels(8, 5)).view(4, 10, 1, 8, 8)
    assert found[0]["test"].equal(alphabets[0])
    assert any(map(found[0]["val"].equal, alphabets[1:]))
    assert all(found[0][name].equal(found[1][name]) for name in ("train", "val", "test"))


def test_omniglot_refuses_other_data(omniglot, k49, tmp_path):
    np.savez(tmp_path / "plain.npz", x=pixels(8, 5))
    np.savez(tmp_path / "runs.npz", support_x=pixels(1, 2), query_x=pixels(1, 2), query_y=[[1, 2]])
    for settings, message in (
        ({"data.path": k49}, "no folder images_background"),
        ({"data.path": tmp_path / "plain.npz"}, "is not Omniglot"),
        ({"omniglot.val_alphabets": 3}, "leaves none of the 3"),
        ({"omniglot.runs": tmp_path / "none.npz"}, "does not exist"),
        ({"omniglot.runs": omniglot}, "has no support_x"),
        ({"omniglot.runs": tmp_path / "runs.npz"}, "each of 0..1 once"),
        ({"pretrain.batch_size": 3}, "a batch of 4"),
    ):
        refused(
            "omniglot", OMNIGLOT | {"data.path": omniglot} | settings, message, tmp_path / "run"
        )
