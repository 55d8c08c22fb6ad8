"""The arguments by which `predict` and `embed` name their model."""

from pathlib import Path
from typing import Annotated

import typer

RunArgument = Annotated[
    Path | None, typer.Argument(help="A folder that `leadnet train` wrote, or its model file.")
]
BackboneOption = Annotated[
    str | None, typer.Option(help="A pretrained `timm:NAME`, in place of a run.")
]


def chosen_model(run: Path | None, backbone: str | None) -> Path | str:
    if run is not None and backbone is None:
        return run
    if run is not None or backbone is None:
        raise typer.BadParameter("give either a run or --backbone timm:NAME")
    if not backbone.startswith("timm:"):
        raise typer.BadParameter(f"--backbone must be timm:NAME, got {backbone!r}")
    return backbone
