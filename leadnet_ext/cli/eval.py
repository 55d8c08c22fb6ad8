"""``leadnet eval``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from leadnet_ext.cli.display import progress
from leadnet_ext.cli.prompts import SkipSmall, offering_to_skip
from leadnet_ext.cli.tables import print_classes, print_evaluation

_CLASSES_SHOWN = 20


def eval(
    run: Annotated[Path, typer.Argument(help="A folder that `leadnet train` wrote.")],
    data: Annotated[Path | None, typer.Option(help="Other data than the run's.")] = None,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    way: Annotated[int | None, typer.Option(min=2, help="Classes in an episode.")] = None,
    shot: Annotated[int | None, typer.Option(min=1, help="Support rows per class.")] = None,
    query: Annotated[int | None, typer.Option(min=1, help="Queries per class.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="How many episodes.")] = 10_000,
    seed: Annotated[int, typer.Option(help="Of the episodes.")] = 0,
    label_column: Annotated[
        list[str] | None, typer.Option(help="Use this label column; may be repeated.")
    ] = None,
    path_column: Annotated[str | None, typer.Option(help="A CSV's column of files.")] = None,
    images: Annotated[Path | None, typer.Option(help="The folder of a CSV's files.")] = None,
    skip_small: SkipSmall = False,
    all_classes: Annotated[bool, typer.Option("--all-classes", help="List every class.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all results as JSON.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Test a run beside ProtoNet, at any way and shot, on its own data or on other data."""
    from leadnet_ext.training import Evaluation, evaluate_run
    from leadnet_ext.training.storage import to_json

    layout = {"label_columns": label_column, "path_column": path_column, "images": images}
    options: dict[str, Any] = {key: value for key, value in layout.items() if value}
    options |= {"split": split, "n_way": way, "n_shot": shot, "n_query": query}
    options |= {"n_episodes": episodes, "seed": seed, "device": device}

    def attempt(skip: bool) -> Evaluation:
        with progress() as update:
            return evaluate_run(run, data, skip_small=skip, progress=update, **options)

    evaluation = offering_to_skip(attempt, skip_small)
    if as_json:
        print(to_json(evaluation.results()))
        return
    print_classes(evaluation, None if all_classes else _CLASSES_SHOWN)
    print_evaluation(evaluation)
