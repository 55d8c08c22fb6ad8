"""``leadnet demo``."""

from pathlib import Path
from typing import Annotated

import typer

from leadnet_ext.cli.allocator import keep_freed_memory
from leadnet_ext.cli.display import progress
from leadnet_ext.cli.tables import print_results


def demo(
    out: Annotated[Path, typer.Option(help="An earlier demo there is replaced.")] = Path(
        "runs/demo"
    ),
    seed: Annotated[int, typer.Option(help="Of the weights and training episodes.")] = 0,
) -> None:
    """Train LeadNet and ProtoNet on coloured handwritten digits, with no download."""
    from leadnet_ext.recipes import load_recipe, run_recipe
    from leadnet_ext.training import Run

    keep_freed_memory()
    run = Run(out)
    if run.record_path.exists() and run.record()["procedure"] != "demo":
        raise FileExistsError(f"{out} holds a run that is not a demo: choose another folder")
    config = load_recipe("demo", {"seed": seed})
    print(
        "Each task labels the same images by digit or by colour, and does not say which.",
        flush=True,
    )
    with progress() as update:
        results = run_recipe(config, out, overwrite=True, progress=update)
    print_results(results)
    fused, plain = (results["metrics"][name] for name in ("head_ms", "head_pytorch_ms"))
    print(
        f"\nThe head's forward and backward pass: {fused:.2f} ms with the fused ops, "
        f"{plain:.2f} ms in plain PyTorch ({plain / fused:.1f}×)\n"
        f"Attribute spaces: {run.picture_path}\nResults: {run.results_path}"
    )
