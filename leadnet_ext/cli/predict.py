"""``leadnet predict``."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from leadnet_ext.cli.display import progress
from leadnet_ext.cli.model_choice import BackboneOption, RunArgument, chosen_model


def predict(
    support: Annotated[Path, typer.Option(help="A folder of examples for each class.")],
    query: Annotated[Path, typer.Option(help="An image, a folder of them, or a CSV or npz file.")],
    run: RunArgument = None,
    backbone: BackboneOption = None,
    label_column: Annotated[
        str | None, typer.Option(help="The label column, where the support is a CSV or npz file.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Label images from a few examples of each class, as CSV on standard output."""
    model = chosen_model(run, backbone)
    from leadnet_ext import inference

    with progress() as update:
        predictions = inference.predict(
            model, support, query, label_column=label_column, device=device, progress=update
        )
    if isinstance(sys.stdout, io.TextIOWrapper):  # in any locale, and for any file name
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    predictions.write_csv(sys.stdout)
