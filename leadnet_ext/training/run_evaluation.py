"""Evaluate a run folder's models, on its own data or on other data."""

from pathlib import Path
from typing import Any

from leadnet_ext.data import Dataset, EpisodeSampler
from leadnet_ext.training.config import Config, EpisodeSection
from leadnet_ext.training.defaults import fit_episode
from leadnet_ext.training.evaluation import evaluate
from leadnet_ext.training.inputs import Inputs, device_of
from leadnet_ext.training.loop import Progress
from leadnet_ext.training.model_file import TrainedModel, load_model
from leadnet_ext.training.run import Run
from leadnet_ext.training.run_data import episode_sampler, select_rows
from leadnet_ext.training.scores import Evaluation


def evaluate_saved(
    run: Run,
    trained: TrainedModel,
    inputs: Inputs,
    sampler: EpisodeSampler,
    n_episodes: int,
    progress: Progress | None,
) -> Evaluation:
    """``trained`` beside the run's ProtoNet, if it trained one."""
    model, protonet = trained.model, None
    if run.protonet_path.exists():
        protonet = load_model(run.protonet_path, device_of(model)).model
        if getattr(model.backbone, "frozen", False):
            protonet.backbone = model.backbone
    return evaluate(
        model, inputs, sampler, n_episodes, protonet=protonet, view=trained.view, progress=progress
    )


def evaluate_run(
    path: str | Path,
    data: str | Path | Dataset | None = None,
    *,
    split: str = "test",
    n_way: int | None = None,
    n_shot: int | None = None,
    n_query: int | None = None,
    n_episodes: int = 10_000,
    seed: int = 0,
    skip_small: bool = False,
    device: str = "auto",
    progress: Progress | None = None,
    **layout: Any,
) -> Evaluation:
    """Score a run on seeded episodes of the rows that ``select_rows`` gives.

    Sizes default to the run's, and shrink where the classes are too small for those. With no
    arguments but ``n_episodes``, this repeats the run's own test.
    """
    run = Run(path)
    trained = load_model(run.path, device)
    config: Config = run.config()
    held = select_rows(run, data, split=split, trained=trained, progress=progress, **layout)
    given = {"n_way": n_way, "n_shot": n_shot, "n_query": n_query}
    given = {key: value for key, value in given.items() if value is not None}
    sizes: EpisodeSection = config.episode
    if given or data is not None:
        sizes = Config.from_tables({"episode": sizes.model_dump() | given}).episode
        sizes = fit_episode(sizes, given, held.dataset.labels, [held.rows])
    several = len(held.dataset.labels.columns) > 1
    skip_small = skip_small or (config.data.skip_small if data is None else several)
    sampler = episode_sampler(
        held.dataset, split, held.rows, sizes, seed=seed, skip_small=skip_small
    )
    return evaluate_saved(run, trained, held.inputs, sampler, n_episodes, progress)
