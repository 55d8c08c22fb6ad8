"""Progress bars and log lines, on standard error."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Give a ``progress(description, completed, total)`` callback, and show the package's log.

    Each description has a bar with its time left, until it is complete. Under ``torchrun``
    only rank 0 shows anything.
    """
    console = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    tasks: dict[str, bars.TaskID] = {}

    def update(description: str, completed: int, total: int) -> None:
        if description not in tasks:
            tasks[description] = display.add_task(description, total=total, completed=completed)
        display.update(tasks[description], completed=completed, total=total)
        if completed >= total:
            display.remove_task(tasks.pop(description))

    logger, handler = logging.getLogger("leadnet_ext"), _ConsoleHandler(console)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with display:
            yield update
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
