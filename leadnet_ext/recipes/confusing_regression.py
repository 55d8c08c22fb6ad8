"""Section 5.1: recover three curves from points that do not say which curve they lie on."""

from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from leadnet_ext.data import Preprocessing
from leadnet_ext.models import MLP
from leadnet_ext.nn import MixedAverageHead
from leadnet_ext.nn.mixed_regression import UNKNOWN
from leadnet_ext.recipes.matching import best_matching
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
from leadnet_ext.training.seeding import derive_seed, seeded
from leadnet_ext.training.settings import Section

_CURVES, _REACH, _GRID = 3, 3.0, 601
_TITLES = {
    "leadnet": "LeadNet, ridge heads",
    "eq5": "LeadNet, Eq. 5 repaired",
    "printed": "LeadNet as printed",
    "minus": "LeadNet⁻",
}


class PointCounts(Section):
    points: int = Field(default=600, ge=_CURVES, le=20_000)
    seed_points: NonNegativeInt = 10
    """Inputs at which all three curves are given, and named."""
    noise: NonNegativeFloat = 0.0


class BatchSchedule(Schedule):
    steps: PositiveInt = 800
    batch_size: PositiveInt = 128
    """Of the support, and of the queries."""


class ConfusingRegressionConfig(BaseConfig):
    procedure: str = "confusing-regression"
    baselines: bool = True
    curves: PointCounts = PointCounts()
    model: ModelChoice = ModelChoice(backbone="bumps", n_attributes=_CURVES)
    train: BatchSchedule = BatchSchedule()


class Points(NamedTuple):
    x: Tensor  # [R, 1]
    y: Tensor  # [R]
    known: Tensor  # [R], the curve of a seed point and -1 for the rest


def true_curves(x: Tensor) -> Tensor:
    """`[R, 1]` -> `[R, 3]`."""
    first = -0.4 * x + 0.9 * (2 * x).sin()
    return torch.cat([first, -3 * (2 * x + 1.7).sin(), -0.1 * x + 0.9 * (2 * x + 2.5).sin()], -1)


def draw_points(counts: PointCounts, device: torch.device) -> Points:
    """`counts.points` points of unknown curves, then the seed points."""
    x = _REACH * (2 * torch.rand(counts.points + counts.seed_points, 1) - 1)
    x = torch.cat([x[: counts.points], x[counts.points :].repeat_interleave(_CURVES, 0)])
    named = torch.arange(_CURVES).repeat(counts.seed_points)
    curve = torch.cat([torch.randint(_CURVES, (counts.points,)), named])
    y = true_curves(x)[torch.arange(len(x)), curve] + counts.noise * torch.randn(len(x))
    known = torch.cat([torch.full((counts.points,), UNKNOWN), named])
    return Points(x.to(device), y.to(device), known.to(device))


class AverageModel(nn.Module):
    """The paper's φ under an Eq. 5 head, with the training points as its support."""

    def __init__(self, form: Any, points: Points, config: ConfusingRegressionConfig) -> None:
        super().__init__()
        self.backbone = MLP((1,), (32, 32, 32))
        self.head: MixedAverageHead = form(self.backbone.out_features, config.model.n_attributes)
        self.points, self.config = points, config

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(self.points.x), self.points.y, self.backbone(x))

    def loss(self, step: int) -> Tensor:
        """The seed points are among the queries of every step."""
        (x, y, known), train, count = self.points, self.config.train, self.config.curves.points
        support, query = torch.randperm(count)[: 2 * train.batch_size].chunk(2)
        query = torch.cat([query, torch.arange(count, len(x))])
        return self.head.loss(
            self.backbone(x[support]),
            y[support],
            self.backbone(x[query]),
            y[query],
            known=known[query],
            noise=0.1 ** (step / train.steps),
        )


def _score(model: Any, points: Points) -> float:
    """Minus the squared distance of held-out points from the nearest curve: it needs no labels."""
    return -float((model(points.x) - points.y.unsqueeze(-1)).square().amin(-1).mean())


def run_confusing_regression(
    config: ConfusingRegressionConfig,
    run: Run,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    if config.model.n_attributes < _CURVES:
        raise ValueError(f"model.n_attributes must be {_CURVES} or more, one for each curve")
    device = distributed.select_device(config.runtime.device)
    with seeded(derive_seed(config.seed, "points")):
        points = draw_points(config.curves, device)
        held_out = draw_points(PointCounts(seed_points=0, noise=config.curves.noise), device)
    scaling = Preprocessing("features", 1, mean=[0.0], std=[_REACH])
    forms = {"eq5": MixedAverageHead, "printed": MixedAverageHead.paper}
    forms |= {"minus": MixedAverageHead.minus}
    with seeded(derive_seed(config.seed, "weights")):
        spec, head = config.model.backbone_spec, config.model.head_config
        ridge = AttributeModel(scaling, spec, "mixed_ridge", head).to(device).eval()
        others = {n: AverageModel(f, points, config) for n, f in forms.items() if config.baselines}

    @torch.no_grad()
    def finish() -> dict[str, Any]:
        with seeded(derive_seed(config.seed, "restarts")):
            ridge.head.fit(ridge.encode(points.x), points.y, known=points.known, positions=points.x)
        ridge.save(run.model_path)
        saved = load_attribute_model(run.model_path, device)
        models: dict[str, Any] = {"leadnet": lambda x: saved.head(saved.encode(x)), **others}
        return run.finish({"metrics": _test(models, points, held_out, run)})

    with run.writing(config, overwrite=overwrite):
        for name, model in others.items():
            validate = partial(_score, model, held_out)
            objective = Objective(model, model.loss)
            train_stage(name, objective, config.train, validate, config, run, progress)
        return distributed.on_rank_zero(finish)


def _test(models: dict[str, Any], points: Points, held_out: Points, run: Run) -> dict[str, float]:
    """Each true curve against an attribute of its own, on a grid; and the paper's Figure 4."""
    from matplotlib.figure import Figure

    grid = torch.linspace(-_REACH, _REACH, _GRID).unsqueeze(-1)
    truth, metrics = true_curves(grid), {}
    figure = Figure(figsize=(3.1 * (len(models) + 1), 3.3), layout="constrained")
    first, *panels = figure.subplots(1, len(models) + 1, sharey=True)
    x, y, known = (part.cpu() for part in points)
    first.scatter(x, y, s=3, color="0.5")
    first.scatter(x[known >= 0], y[known >= 0], s=22, c=[f"C{c}" for c in known[known >= 0]])
    first.set_title("training points; seeds in colour")
    for axes, (name, model) in zip(panels, models.items(), strict=True):
        predicted = model(grid.to(points.x.device)).cpu()
        errors = (truth.unsqueeze(-1) - predicted.unsqueeze(-2)).square().mean(0)
        spaces = best_matching(-errors)
        matched = errors[range(_CURVES), spaces].tolist()
        prefix = f"{name}_".removeprefix("leadnet_")
        metrics[f"{prefix}worst_curve_mse"] = max(matched)
        metrics |= {f"{prefix}curve{index + 1}_mse": mse for index, mse in enumerate(matched)}
        metrics[f"{name}_val_mse"] = -_score(model, held_out)
        axes.plot(grid, truth, color="0.85", linewidth=4)
        axes.plot(grid, predicted[:, spaces])
        axes.set(title=_TITLES[name], xlabel=f"worst curve's MSE {max(matched):.2g}")
    save_figure(figure, run.curves_path)
    return metrics
