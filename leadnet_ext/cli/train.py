"""``leadnet train``."""

import errno
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from leadnet_ext.cli.allocator import keep_freed_memory
from leadnet_ext.cli.display import progress
from leadnet_ext.cli.prompts import SkipSmall, offering_to_skip
from leadnet_ext.cli.tables import print_results


def train(
    recipe: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")] = "default",
    *,
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    data: Annotated[Path | None, typer.Option(help="A folder, CSV or npz file.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the weights and training episodes.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a key, as in train.steps=500."),
    ] = None,
    skip_small: SkipSmall = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that is in the folder.")
    ] = False,
) -> None:
    """Train on your data, select on validation, and test. Repeat the command to resume it."""
    from leadnet_ext.recipes import load_recipe, run_recipe
    from leadnet_ext.recipes.loading import parse_assignments

    keep_freed_memory()
    options = {"data.path": data, "seed": seed}
    overrides = parse_assignments(assignments or [])
    overrides |= {key: value for key, value in options.items() if value is not None}

    def attempt(skip: bool) -> dict[str, Any]:
        config = load_recipe(recipe, overrides | ({"data.skip_small": True} if skip else {}))
        with progress() as update:
            return run_recipe(config, out, overwrite=overwrite, progress=update)

    resume = f"Repeat the command{' without --overwrite' * overwrite} to resume."
    try:
        results = offering_to_skip(attempt, skip_small)
    except KeyboardInterrupt:
        print(f"Interrupted. {resume}", file=sys.stderr)
        raise typer.Exit(130) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.add_note(f"The last checkpoint is intact. Make room. {resume}")
        raise
    if os.environ.get("RANK", "0") == "0":
        print_results(results)
        print(f"\nSaved in {out}")
