"""The table of procedures. An experiment with steps or metrics of its own adds a row."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadnet_ext.recipes.colored_digits import ColoredDigitsConfig, run_colored_digits
from leadnet_ext.recipes.colored_kuzushiji import ColoredKuzushijiConfig, run_colored_kuzushiji
from leadnet_ext.recipes.confusing_regression import (
    ConfusingRegressionConfig,
    run_confusing_regression,
)
from leadnet_ext.recipes.cross_domain import CrossDomainConfig, run_cross_domain
from leadnet_ext.recipes.demo import run_demo
from leadnet_ext.recipes.fewshot_regression import FewShotRegressionConfig, run_fewshot_regression
from leadnet_ext.recipes.omniglot import OmniglotConfig, run_omniglot
from leadnet_ext.training import BaseConfig, Config, Progress, Run, distributed
from leadnet_ext.training.experiment import train_episodic


@dataclass(frozen=True)
class Procedure:
    config: type[BaseConfig]
    """The keys that its recipes may set."""
    run: Callable[..., dict[str, Any]]
    """``run(config, run, *, overwrite, progress)``: checks its input, trains inside
    ``run.writing(config)``, and returns ``run.finish({"metrics": ...})``."""


PROCEDURES = {
    "episodic": Procedure(Config, train_episodic),
    "demo": Procedure(Config, run_demo),
    "cross-domain": Procedure(CrossDomainConfig, run_cross_domain),
    "colored-digits": Procedure(ColoredDigitsConfig, run_colored_digits),
    "colored-kuzushiji": Procedure(ColoredKuzushijiConfig, run_colored_kuzushiji),
    "omniglot": Procedure(OmniglotConfig, run_omniglot),
    "confusing-regression": Procedure(ConfusingRegressionConfig, run_confusing_regression),
    "fewshot-regression": Procedure(FewShotRegressionConfig, run_fewshot_regression),
}


def run_recipe(
    config: BaseConfig,
    out: str | Path,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Carry out a recipe in the folder ``out``, or resume it there; return its ``results.json``."""
    run = Run(out)
    with distributed.process_group(distributed.select_device(config.runtime.device)):
        distributed.on_rank_zero(lambda: run.check_writable(overwrite))
        return PROCEDURES[config.procedure].run(config, run, overwrite=overwrite, progress=progress)
