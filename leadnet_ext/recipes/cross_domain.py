"""The ``cross-domain`` procedure: the episodic one, then a test on another data set."""

from typing import Any

import torch

from leadnet_ext.training import Config, Progress, Run, evaluate_run
from leadnet_ext.training.config import DataSection
from leadnet_ext.training.experiment import Experiment
from leadnet_ext.training.run_data import decode, episode_sampler, open_section, resumed
from leadnet_ext.training.settings import Section


class TargetSection(Section):
    path: str | None = None
    label_columns: list[str] | None = None
    images: str | None = None


class CrossDomainConfig(Config):
    procedure: str = "cross-domain"
    target: TargetSection = TargetSection()


def run_cross_domain(
    config: CrossDomainConfig,
    run: Run,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The target has no part in training or selection, but is checked before either."""
    if config.target.path is None:
        raise ValueError("no data to test on: pass --set target.path=PATH")
    target = open_section(DataSection(**config.target.model_dump()))
    experiment = Experiment(config, beginning=resumed(run, overwrite), progress=progress)
    assert experiment.inputs.preprocessing is not None
    decode(target, experiment.inputs.preprocessing, progress)
    if target.splits and "test" not in target.splits:
        raise ValueError(f"{config.target.path} has splits, but no test split")
    episode, skip_small = experiment.config.episode, experiment.config.data.skip_small
    rows = target.splits.get("test", torch.arange(len(target)))
    episode_sampler(target, "target", rows, episode, skip_small=skip_small)

    def test_on_target(results: dict[str, Any]) -> dict[str, Any]:
        evaluation = evaluate_run(
            run.path,
            target,
            n_episodes=config.eval.episodes,
            skip_small=skip_small,
            device=config.runtime.device,
            progress=progress,
            **episode.model_dump(exclude={"view"}),
        )
        return evaluation.added_to(results, "target")

    return experiment.complete(run, overwrite, test_on_target)
