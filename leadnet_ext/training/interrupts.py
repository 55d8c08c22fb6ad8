"""Hold Ctrl-C and SIGTERM back until the weights are in a state that can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Give an event that the first signal sets. A second signal interrupts at once."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    # Python delivers signals to the main thread only; a program's own handlers stay in place.
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    main = threading.current_thread() is threading.main_thread()
    taken = [n for n, default in defaults.items() if main and signal.getsignal(n) == default]
    for number in taken:
        signal.signal(number, handle)
    try:
        yield requested
    finally:
        for number in taken:
            signal.signal(number, defaults[number])  # type: ignore[arg-type]
