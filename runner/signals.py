"""Signals that ask a job to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from runner.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
NOTICE = b"Stopping at the next safe point. Press Ctrl-C again to exit at once.\n"


@contextmanager
def handling(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle the stop signals within the block. Python allows that only on the main thread."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, former in previous.items():
            signal.signal(number, former)


def interrupt(number: int, frame: Any) -> NoReturn:
    """The handler for when there is nothing to save."""
    raise Interrupted(number)


class StopRequest:
    """The handler that only takes note, so that work can stop where its state is whole."""

    announces = True  # A forked child leaves the notice to its parent.

    def __init__(self) -> None:
        self.number = 0
        self._pressed = False

    def __call__(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._pressed:
            os._exit(128 + number)
        self._pressed |= number == signal.SIGINT
        if number == signal.SIGINT and self.announces:
            # On a terminal it takes the place of the live bar, which is then drawn below it.
            start = b"\r\x1b[2K" if os.isatty(2) else b"\n"
            os.write(2, start + NOTICE)
        self.number = self.number or number
