"""The paper's image recipes, run through on a few tiny images."""

import numpy as np
import pytest
from PIL import Image

from leadnet_ext.cli.tables import print_results
from leadnet_ext.recipes import load_recipe, run_recipe
from leadnet_ext.training import Run, evaluate_run, load_model
from python_tests.training import toy

TINY = {
    "input.size": 16,
    "episode.n_way": 2,
    "episode.n_query": 1,
    "pretrain.steps": 1,
    "pretrain.batch_size": 4,
    "train.steps": 1,
    "eval.episodes": 4,
    "eval.val_episodes": 2,
    "runtime.device": "cpu",
    "runtime.precision": "float32",
}
NARROW = {"model.backbone": "conv4", "model.backbone_options.width": 4}


def classes(folder, seed):
    """Three base classes, two for validation and two for the test."""
    arrays, random = {}, np.random.default_rng(seed)
    for split, labels in (("train", [0, 1, 2]), ("val", [3, 4]), ("test", [5, 6])):
        arrays[f"{split}_y"] = np.repeat(labels, 3)
        arrays[f"{split}_x"] = random.integers(256, size=(3 * len(labels), 16, 16, 3), dtype="u1")
    np.savez(folder / f"{seed}.npz", **arrays)
    return folder / f"{seed}.npz"


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        pytest.param("miniimagenet", {"train.protonet": False}, marks=pytest.mark.slow),
        ("miniimagenet-conv4", NARROW | {"train.n_query": 1}),
        ("tieredimagenet", NARROW | {"model.head_options.context": "none"}),
        ("cub", NARROW | {"model.head_options.balance": 0, "episode.n_shot": 2}),
        ("cub", NARROW | {"model.head_options.omega_on": "context"}),
    ],
)
def test_each_base_class_is_an_attribute(recipe, settings, tmp_path):
    config = load_recipe(recipe, TINY | settings | {"data.path": classes(tmp_path, 0)})
    run = Run(tmp_path / "run")
    run_recipe(config, run.path)
    head = load_model(run.path).model.head
    assert (head.n_attributes, head.options.maps) == (3, "diagonal")
    assert head.config | config.model.head_options == head.config
    assert {"pretrain/train/loss", "leadnet/train/loss"} <= run.curves().keys()


def test_the_target_is_checked_first_and_tested_last(tmp_path, capsys):
    settings, out = TINY | NARROW | {"data.path": classes(tmp_path, 0)}, tmp_path / "run"
    features = toy.save_features(tmp_path / "features.npz")
    for bad, message in (({}, r"target\.path"), ({"target.path": features}, "takes images")):
        with pytest.raises(ValueError, match=message):
            run_recipe(load_recipe("mini-to-cub", settings | bad), out)
        assert not out.exists()
    target = classes(tmp_path, 1)
    results = run_recipe(load_recipe("mini-to-cub", settings | {"target.path": target}), out)
    again = evaluate_run(out, target, n_episodes=4, device="cpu")
    assert again == type(again).model_validate(results["target_evaluation"])
    assert results["metrics"]["target_leadnet"] == again.leadnet.accuracy.mean
    print_results(results)
    assert "On the target" in capsys.readouterr().out


def test_zappos_labels_tasks_by_its_six_columns(tmp_path):
    columns, random = load_recipe("zappos").data.label_columns, np.random.default_rng(0)
    images, rows = tmp_path / "data" / "ut-zap50k-images" / "Shoes", [["CID", "Gender", *columns]]
    images.mkdir(parents=True)
    for index in range(40):
        pixels = random.integers(256, size=(16, 16, 3), dtype="u1")
        Image.fromarray(pixels).save(images / f"{index}.1.jpg")
        rows.append([f"{index}-1", *[("plain", "fancy")[index % 2]] * 7])
    (tmp_path / "data" / "meta-data.csv").write_text("\n".join(map(",".join, rows)))
    settings = TINY | NARROW | {"data.path": tmp_path / "data", "eval.episodes": 60}
    results = run_recipe(load_recipe("zappos", settings), tmp_path / "run")
    assert results["evaluation"]["leadnet"]["attributes"].keys() == set(columns)


def test_a_file_extends_a_built_in_recipe(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("extends = 'cub'\n[train]\nsteps = 7")
    assert load_recipe(path) == load_recipe("cub", {"train.steps": 7})
    path.write_text("extends = 'mine'")
    with pytest.raises(ValueError, match="extends must be one of"):
        load_recipe(path)


@pytest.mark.slow
def test_table_9_runs_with_resnet10(tmp_path):
    paths = {"data.path": classes(tmp_path, 0), "target.path": classes(tmp_path, 1)}
    settings = TINY | paths | {"model.backbone": "resnet10", "train.protonet": False}
    assert (
        "target_leadnet"
        in run_recipe(load_recipe("mini-to-cub", settings), tmp_path / "run")["metrics"]
    )
