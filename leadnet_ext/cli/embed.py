"""``leadnet embed``."""

from pathlib import Path
from typing import Annotated

import typer

from leadnet_ext.cli.display import progress
from leadnet_ext.cli.model_choice import BackboneOption, RunArgument, chosen_model


def embed(
    run: RunArgument = None,
    backbone: BackboneOption = None,
    data: Annotated[
        Path | None, typer.Option(help="Any data set, or unlabelled images. Default: the run's.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The npz file to write.")] = Path("embeddings.npz"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Save each row's features, and its place in each attribute space."""
    model = chosen_model(run, backbone)
    from leadnet_ext.inference import embeddings

    embeddings.check_target(out, overwrite)
    with progress() as update:
        found = embeddings.embed(model, data, device=device, progress=update)
        found.save(out, overwrite=overwrite)
    print(f"Wrote {len(found.features):,} rows to {out}")
