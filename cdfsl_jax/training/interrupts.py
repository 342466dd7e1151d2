"""Ctrl-C and SIGTERM as requests to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from cdfsl_jax import hosts


class Interrupted(hosts.AgreedStop):
    """Training stopped on request, after saving."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped after saving a checkpoint. The same command resumes.")
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Collects the signals that arrive. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
