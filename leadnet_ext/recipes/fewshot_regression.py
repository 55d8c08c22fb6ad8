"""Section 7.1: fit a curve of one of four families from 5 or 10 of its points."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from leadnet_ext.data import Preprocessing
from leadnet_ext.recipes.stages import ModelChoice, Objective, save_figure, train_stage
from leadnet_ext.training import (
    AttributeModel,
    BaseConfig,
    Progress,
    Run,
    Schedule,
    distributed,
    load_attribute_model,
)
from leadnet_ext.training.inputs import device_of
from leadnet_ext.training.seeding import derive_seed, seeded
from leadnet_ext.training.settings import Section

FAMILIES = ("sinusoid", "linear", "quadratic", "cubic")
_REACH, _TEST_QUERIES = 5.0, 100
_FLOOR = 0.1  # Keeps a batch that happens to be easy from ruling the gradient.
# The largest coefficient of 1, x, x² and x³ in each family.
_BOUNDS = ((0, 0, 0, 0), (3, 3, 0, 0), (3, 2, 0.2, 0), (3, 2, 0.2, 0.1))
_TITLES = {
    "leadnet": "LeadNet, ridge heads",
    "one_ridge": "one ridge head",
    "eq5": "LeadNet, Eq. 5",
    "protonet": "ProtoNet, Eq. 5",
}


class TaskSchedule(Schedule):
    steps: PositiveInt = 2000
    tasks_per_step: PositiveInt = 32
    n_query: PositiveInt = 20


class TaskCounts(Section):
    tasks: int = Field(default=4000, ge=2)
    val_tasks: PositiveInt = 2000


class FewShotRegressionConfig(BaseConfig):
    procedure: str = "fewshot-regression"
    shots: list[PositiveInt] = Field(default=[5, 10], min_length=1)
    baselines: bool = True
    model: ModelChoice = ModelChoice()
    train: TaskSchedule = TaskSchedule()
    eval: TaskCounts = TaskCounts()


class Curves(NamedTuple):
    family: Tensor  # [B]
    x: Tensor  # [B, points]
    y: Tensor


def draw_curves(count: int, points: int) -> Curves:
    """Random points of random curves, from torch's generator."""
    family = torch.randint(len(FAMILIES), (count,))
    x = _REACH * (2 * torch.rand(count, points) - 1)
    coefficients = torch.tensor(_BOUNDS)[family] * (2 * torch.rand(count, 4) - 1)
    polynomial = (torch.linalg.vander(x, N=4) * coefficients.unsqueeze(1)).sum(-1)
    amplitude, rate, offset = torch.rand(3, count, 1)
    wave = (0.1 + 4.9 * amplitude) * ((0.8 + 0.4 * rate) * x).sin() + 2 * math.pi * offset
    return Curves(family, x, wave.where(family.unsqueeze(1) == 0, polynomial))


def _held_out(split: str, count: int, n_shot: int) -> Curves:
    """The same for every seed, so that runs can be compared."""
    with seeded(derive_seed(0, split, n_shot)):
        return draw_curves(count, n_shot + _TEST_QUERIES)


def _predict(model: AttributeModel, curves: Curves, n_shot: int) -> Tensor:
    """Each curve's other points from its first `n_shot`, on the model's device."""
    device = device_of(model)
    rows = model.encode(curves.x.unsqueeze(-1).to(device))
    return model.head(rows[:, :n_shot], curves.y[:, :n_shot].to(device), rows[:, n_shot:])


def _errors(model: AttributeModel, curves: Curves, n_shot: int) -> Tensor:
    predicted = _predict(model, curves, n_shot)
    return (predicted - curves.y[:, n_shot:].to(predicted.device)).square().mean(-1)


def _loss(model: AttributeModel, config: FewShotRegressionConfig, step: int) -> Tensor:
    """Errors differ a hundredfold between shots, so each shot adds the log of its own."""
    train = config.train
    count = math.ceil(train.tasks_per_step / distributed.world_size())
    errors = [_errors(model, draw_curves(count, k + train.n_query), k) for k in config.shots]
    return torch.stack([(error.mean() + _FLOOR).log() for error in errors]).mean()


def _score(model: AttributeModel, tasks: dict[int, Curves]) -> float:
    """Minus the geometric mean of the shots' errors."""
    errors = torch.stack([_errors(model, curves, k).mean() for k, curves in tasks.items()])
    return -float(errors.log().mean().exp())


def _build(config: FewShotRegressionConfig) -> dict[str, AttributeModel]:
    ridge, count = config.model.head_config, config.model.n_attributes
    heads = {"leadnet": ("ridge", ridge)}
    if config.baselines:
        heads["one_ridge"] = "ridge", ridge | {"n_attributes": 1}
        heads["eq5"] = "average", {"n_attributes": count}
        heads["protonet"] = "average", {"n_attributes": 1}
    scaling, models = Preprocessing("features", 1, mean=[0.0], std=[2.0]), {}
    for name, head in heads.items():
        with seeded(derive_seed(config.seed, "weights")):
            models[name] = AttributeModel(scaling, config.model.backbone_spec, *head)
    return models


def run_fewshot_regression(
    config: FewShotRegressionConfig,
    run: Run,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    models, metrics = _build(config), {}
    validation = {k: _held_out("val", config.eval.val_tasks, k) for k in config.shots}
    with run.writing(config, overwrite=overwrite):
        for name, model in models.items():
            objective = Objective(model, partial(_loss, model, config))
            validate = partial(_score, model, validation)
            score = train_stage(name, objective, config.train, validate, config, run, progress)
            metrics[f"{name}_val_mse"] = -score
        return distributed.on_rank_zero(lambda: run.finish(_test(config, run, models, metrics)))


@torch.no_grad()
def _test(
    config: FewShotRegressionConfig,
    run: Run,
    models: dict[str, AttributeModel],
    validation: dict[str, float],
) -> dict[str, Any]:
    models["leadnet"].save(run.model_path)
    models = models | {"leadnet": load_attribute_model(run.model_path, config.runtime.device)}
    metrics = {}
    for name, model in models.items():
        for n_shot in config.shots:
            errors = _errors(model, _held_out("test", config.eval.tasks, n_shot), n_shot)
            key = f"{name}_mse_{n_shot}shot".removeprefix("leadnet_")
            metrics[key] = float(errors.mean())
            metrics[f"{key}_ci95"] = float(1.96 * errors.std() / len(errors) ** 0.5)
    _draw(models, min(config.shots), run)
    return {"metrics": metrics | validation}


def _draw(models: dict[str, AttributeModel], n_shot: int, run: Run) -> None:
    """The paper's Figure 9, on the first curve drawn of each family."""
    from matplotlib.figure import Figure

    curves = _held_out("figure", 64, n_shot)
    first = [int((curves.family == family).int().argmax()) for family in range(len(FAMILIES))]
    curves = Curves(*(part[first] for part in curves))
    figure = Figure(figsize=(12, 2.1 * len(models) + 0.6), layout="constrained")
    grid = figure.subplots(len(models), len(FAMILIES), squeeze=False, sharex=True, sharey="col")
    for row, (name, model) in zip(grid, models.items(), strict=True):
        predicted = _predict(model, curves, n_shot).cpu()
        for axes, x, y, guess in zip(row, curves.x, curves.y, predicted, strict=True):
            across, order = x[n_shot:].sort()
            axes.plot(across, y[n_shot:][order], color="0.75", linewidth=4, label="true")
            axes.plot(across, guess[order], color="tab:blue", label="predicted")
            axes.plot(x[:n_shot], y[:n_shot], "o", color="tab:red", label="support")
        row[0].set_ylabel(_TITLES[name])
    for axes, family in zip(grid[0], FAMILIES, strict=True):
        axes.set_title(family)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(figure, run.curves_path)
