import json
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock

from leadnet_ext.data import SmallClassesError
from leadnet_ext.training import Run, evaluate_run, load_model, select_rows
from python_tests.training import toy


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    toy.train(toy.save_features(folder / "data.npz"), folder / "run")
    return Run(folder / "run")


@pytest.fixture
def data(tmp_path):
    return toy.save_features(tmp_path / "data.npz")


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def test_a_run_holds_results_config_logs_and_a_model(finished):
    metrics = json.loads(finished.results_path.read_text())["metrics"]
    assert all(isinstance(value, float) for value in metrics.values())
    assert metrics["leadnet"] > 40 and metrics["leadnet/shape"] != metrics["leadnet/size"]
    assert metrics["gain"] == pytest.approx(metrics["leadnet"] - metrics["protonet"])
    assert metrics["leadnet_val"] == max(v for _, v in finished.curves()["leadnet/val/score"])
    assert finished.config().model.backbone == "none"
    assert list((finished.path / "tensorboard" / "protonet").glob("events.*"))
    trained = load_model(finished.path)
    assert trained.class_names == {"shape": list("012345"), "size": list("012345")}
    assert trained.preprocessing.input_shape == (16,) and not trained.model.training


def test_eval_repeats_the_test_and_takes_other_sizes(finished):
    assert evaluate_run(finished.path, n_episodes=40, device="cpu") == finished.evaluation()
    other = evaluate_run(finished.path, n_way=3, n_shot=12, n_episodes=5)
    assert (other.n_way, other.n_shot) == (3, 12) and other.protonet_trained
    with pytest.raises(ValueError, match="in the test rows, 7-way"):
        evaluate_run(finished.path, n_way=7)


def test_the_resolved_config_is_a_recipe_that_repeats_the_run(finished, tmp_path):
    assert toy.run_recipe(toy.load_recipe(finished.config_path), tmp_path) == finished.results()
    assert Run(tmp_path).config() == finished.config()


def test_other_data_is_tested_without_the_rows_that_the_run_has_seen(finished, tmp_path):
    x, labels = (
        torch.cat(parts) for parts in zip(toy.features(seed=1), toy.features(), strict=True)
    )
    np.savez(tmp_path / "more.npz", x=x.numpy(), y=labels[:, 0].numpy())
    expected = torch.cat([torch.arange(600), 600 + select_rows(finished).rows])
    assert torch.equal(select_rows(finished, tmp_path / "more.npz").rows, expected)
    assert len(select_rows(finished, tmp_path / "more.npz", split="all").rows) == 1200
    np.savez(tmp_path / "narrow.npz", x=x[:, :5].numpy(), y=labels[:, 0].numpy())
    with pytest.raises(ValueError, match="16 features"):
        evaluate_run(finished.path, tmp_path / "narrow.npz")


def test_eval_notices_that_the_runs_data_has_changed(data, tmp_path):
    toy.train(data, tmp_path / "run")
    toy.save_features(data, seed=5)
    with pytest.raises(ValueError, match="has changed since the run"):
        evaluate_run(tmp_path / "run")


def test_a_finished_run_is_replaced_only_if_asked_and_by_a_sound_recipe(finished, data, tmp_path):
    out = shutil.copytree(finished.path, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(FileExistsError, match="finished run"):
        toy.train(data, out)
    with pytest.raises(ValueError, match=r"model\.head_options.*contxt"):
        toy.train(data, out, {"model.head_options.contxt": "none"}, overwrite=True)
    assert contents(out) == before
    results = toy.train(data, out, {"train.protonet": False}, overwrite=True)
    assert not results["evaluation"]["protonet_trained"]
    assert (out / "notes.txt").read_text() == "mine"


def test_files_that_are_not_a_runs_are_never_replaced(data, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(FileExistsError, match="not a run"):
        toy.train(data, tmp_path, overwrite=True)


def test_two_processes_cannot_train_in_one_folder(data, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(BlockingIOError, match="another process"):
        toy.train(data, tmp_path)


def test_an_unfinished_run_refuses_another_recipe_or_other_data(finished, data, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(toy.Crash):
        toy.train(data, out, progress=toy.crash_at("LeadNet", 3))
    with pytest.raises(FileNotFoundError, match="not finished"):
        load_model(out)
    with pytest.raises(ValueError, match=r"train\.lr was 0.002 and is 0.1"):
        toy.train(data, out, {"train.lr": 0.1})
    with pytest.raises(ValueError, match="the data has changed"):
        toy.train(toy.save_features(tmp_path / "other.npz", seed=1), out)
    moved = data.rename(tmp_path / "moved.npz")
    assert toy.train(moved, out, {"runtime.checkpoint_seconds": 5}) == finished.results()
    assert evaluate_run(out, n_episodes=40, device="cpu") == finished.evaluation()


def test_every_stage_resumes_to_the_same_files(tmp_path):
    data = toy.save_class_folders(tmp_path / "data", dict.fromkeys("abcd", 12))
    settings = {
        "model.backbone_options.width": 4,
        "pretrain.steps": 6,
        "pretrain.validations": 1,
        "pretrain.batch_size": 7,
        "train.protonet": True,
        "train.steps": 6,
        "episode.n_shot": 1,
        "runtime.checkpoint_seconds": 0,
    }
    expected = toy.train(data, tmp_path / "unbroken", settings)
    for stage in ("Pre-training", "LeadNet", "ProtoNet"):
        with pytest.raises(toy.Crash):
            toy.train(data, tmp_path / "run", settings, progress=toy.crash_at(stage, 4))
    assert toy.train(data, tmp_path / "run", settings) == expected
    for name in ("model", "protonet", *(f"checkpoints/{s}" for s in ("pretrain", "leadnet"))):
        files = [tmp_path / run / f"{name}.safetensors" for run in ("run", "unbroken")]
        assert files[0].read_bytes() == files[1].read_bytes()


def test_a_frozen_backbone_stays_as_it_was(tmp_path):
    data = toy.save_class_folders(tmp_path / "data", dict.fromkeys("abc", 9))
    backbones = []
    for steps in (1, 8):
        settings = {"model.frozen": True, "train.steps": steps}
        assert toy.train(data, tmp_path / f"{steps}", settings)["metrics"]["leadnet"] > 90
        backbones.append(load_model(tmp_path / f"{steps}").model.backbone)
    toy.assert_same_weights(*backbones)


def test_the_authors_preset_gets_a_space_for_each_base_class(tmp_path):
    x, labels = toy.features(classes=20)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=labels[:, 0].numpy())
    toy.train(
        tmp_path / "data.npz",
        tmp_path / "run",
        {"model.preset": "authors", "train.omega": "class", "train.steps": 2},
    )
    held = select_rows(tmp_path / "run", split="train")
    classes = held.dataset.labels.codes[held.rows].unique()
    assert load_model(tmp_path / "run").model.head.n_attributes == len(classes) < 20


def test_a_class_far_smaller_than_the_rest_is_named_before_anything_is_written(tmp_path):
    data = toy.save_class_folders(tmp_path / "data", {"a": 24, "b": 24, "c": 24, "rare": 3})
    with pytest.raises(SmallClassesError, match="'rare'"):
        toy.train(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    results = toy.train(data, tmp_path / "run", {"data.skip_small": True, "train.steps": 1})
    assert results["evaluation"]["leadnet"]["attributes"]["label"]["classes"] == ["a", "b", "c"]
    assert "'rare'" in results["skipped"]["test"][0]
