"""The one question that commands ask."""

import os
import sys
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

T = TypeVar("T")

SkipSmall = Annotated[
    bool, typer.Option("--skip-small", help="Leave out classes too small for an episode.")
]


def offering_to_skip(attempt: Callable[[bool], T], skip_small: bool) -> T:
    """Call ``attempt(skip_small)``. If classes are too small, ask, or name the option."""
    from leadnet_ext.data import SmallClassesError

    try:
        return attempt(skip_small)
    except SmallClassesError as error:
        if "RANK" in os.environ or not (sys.stdin.isatty() and sys.stderr.isatty()):
            error.add_note("To go on without them, add --skip-small.")
            raise
        print(error, file=sys.stderr)
    typer.confirm("Go on without them?", abort=True, err=True)
    return attempt(True)
