"""The paper's experiments, cut short: they converge, resume, and save models that load."""

from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from leadnet_ext.nn import MixedOptions
from leadnet_ext.recipes import colored_digits, load_recipe, run_recipe
from leadnet_ext.recipes.confusing_regression import true_curves
from leadnet_ext.recipes.fewshot_regression import draw_curves
from leadnet_ext.training import (
    Run,
    evaluate_run,
    figures,
    load_attribute_model,
    load_model,
    storage,
)
from python_tests.training.toy import Crash, crash_at

STORED = Path(__file__).with_name("ridge_model_v1.safetensors")
FEW_TASKS = {"eval.tasks": 200, "eval.val_tasks": 50}
SHORT = {"train.steps": 4, "train.validations": 1, "runtime.checkpoint_seconds": 0}


def run(recipe, out, settings, **options):
    config = load_recipe(recipe, {"runtime.device": "cpu", **settings})
    return run_recipe(config, out, **options)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path, data = tmp_path_factory.mktemp("digits") / "digits.npz", load_digits()
    np.savez(path, x=(data.images * 15).astype(np.uint8), y=data.target)
    return {"data.path": path, "runtime.precision": "float32"}


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(figures, "attribute_spaces", lambda *_: Figure())
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def test_colored_digits_finds_both_attributes(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(colored_digits, "_PICTURED", 40)
    results = run("colored-digits", tmp_path, digits | {"train.steps": 120, "baselines": False})
    assert sorted(results["labels_of_spaces"]) == [list("0123456789"), list(colored_digits.INKS)]
    assert results["metrics"]["color"] > 99 and results["metrics"]["digit"] > 85
    assert (tmp_path / "attribute_spaces.png").stat().st_size > 10_000

    model, red = load_attribute_model(tmp_path), torch.zeros(3, 8, 8)
    red[0] = torch.from_numpy(load_digits().images[0] * 15)
    predicted = model.head.predict(model.encode(red[None]))[0]
    assert {model.label_names[label] for label in predicted} == {"red", "0"}
    with pytest.raises(ValueError, match=r"must end in sizes \[3, 8, 8\]"):
        model.encode(torch.zeros(1, 3, 9, 9))


def test_a_recipe_that_does_not_name_parsimony_has_none(digits):
    config = load_recipe("colored-digits", digits)
    older = config.model_copy(update={"model": colored_digits.MixedModelChoice()})
    heads = (colored_digits.ColoredDigits(recipe, None).model.head for recipe in (config, older))
    assert [head.config["parsimony"] for head in heads] == [MixedOptions.parsimony, 0]


def test_confusing_regression_needs_no_seed_points(tmp_path):
    settings = {"curves.seed_points": 0, "curves.points": 300, "baselines": False}
    assert run("confusing-regression", tmp_path, settings)["metrics"]["worst_curve_mse"] < 1e-3
    model, x = load_attribute_model(tmp_path), torch.tensor([[-1.0], [2.0]])
    predicted = model.head(model.encode(x)).sort().values
    torch.testing.assert_close(predicted, true_curves(x).sort().values, atol=0.02, rtol=0)
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_fewshot_regression_beats_the_paper(tmp_path):
    settings = FEW_TASKS | {"train.steps": 250, "train.lr": 1e-2, "baselines": False}
    metrics = run("fewshot-regression", tmp_path, settings)["metrics"]
    assert metrics["mse_5shot"] < 0.776 and metrics["mse_10shot"] < 0.121
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_the_families_are_the_papers():
    torch.manual_seed(0)
    family, x, y = draw_curves(2000, 12)
    fitted = torch.linalg.lstsq(torch.linalg.vander(x.double(), N=4), y.double()[..., None])
    largest = [fitted.solution[family == f, :, 0].abs().amax(0) for f in (1, 2, 3)]
    wanted = torch.tensor([[3, 3, 0, 0], [3, 2, 0.2, 0], [3, 2, 0.2, 0.1]]).double()
    torch.testing.assert_close(torch.stack(largest), wanted, rtol=0.03, atol=1e-3)
    assert -5 <= y[family == 0].min() < -4 and 10 < y[family == 0].max() <= 5 + 2 * torch.pi


@pytest.mark.parametrize(
    ("recipe", "stage", "settings", "baseline"),
    [
        ("colored-digits", "baseline", {"model.preset": "paper"}, "baseline_digit"),
        ("fewshot-regression", "eq5", FEW_TASKS, "protonet_mse_5shot"),
        (
            "confusing-regression",
            "printed",
            {"curves.points": 60, "model.head_options.restarts": 2},
            "minus_worst_curve_mse",
        ),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_and_is_not_overwritten(
    recipe, stage, settings, baseline, digits, tmp_path, no_pictures
):
    settings = SHORT | settings | (digits if recipe == "colored-digits" else {})
    whole, out = run(recipe, tmp_path / "whole", settings), tmp_path / "broken"
    assert baseline in whole["metrics"]
    with pytest.raises(Crash):
        run(recipe, out, settings, progress=crash_at(stage, 3))
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        run(recipe, out, settings | {"seed": 1})
    assert run(recipe, out, settings) == whole
    with pytest.raises(FileExistsError, match="finished run"):
        run(recipe, out, settings)
    with pytest.raises(ValueError, match=r"model\.head_options"):
        run(recipe, out, settings | {"model.head_options.depth": 1}, overwrite=True)
    load_attribute_model(out)
    with pytest.raises(ValueError, match="tests no episodes"):
        Run(out).evaluation()
    for episodic_only in (evaluate_run, load_model):
        with pytest.raises(ValueError, match="mixed-attribute or regression"):
            episodic_only(out)


def test_a_model_of_version_1_opens_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    model, x = load_attribute_model(STORED), torch.tensor([[0.0], [1.0], [2.0]])
    rows = model.encode(x)
    assert model.head(rows[:2], x[:2, 0], rows[2:]).item() == pytest.approx(0.5898, abs=1e-4)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        model.save(tmp_path / "newer.safetensors")
    with pytest.raises(ValueError, match="upgrade"):
        load_attribute_model(tmp_path / "newer.safetensors")
