"""``leadnet report``."""

from pathlib import Path
from typing import Annotated

import typer

from leadnet_ext.cli.display import progress


def report(
    run: Annotated[Path, typer.Argument(help="A folder that `leadnet train` wrote.")],
    out: Annotated[Path | None, typer.Option(help="Default: RUN/report.html.")] = None,
    data: Annotated[Path | None, typer.Option(help="Draw the t-SNE from this data.")] = None,
    max_spaces: Annotated[int, typer.Option(min=1, help="Show the most chosen spaces.")] = 16,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Write one HTML page: curves, attribute spaces, which task chose which, and confusions."""
    from leadnet_ext.inference import write_report

    with progress() as update:
        path = write_report(
            run, out, data=data, max_spaces=max_spaces, device=device, progress=update
        )
    print(f"Wrote {path}")
