"""The ways in which a run ends early: SIGTERM, SIGUSR1, Ctrl-C, and a loss that is not finite."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from datamodules.utils.errors import InputError

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Stopped(BaseException):
    """A signal ended the work. Not an Exception, so that no library swallows it."""

    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice}".strip())
        self.number = number


class Diverged(InputError):
    """A loss or a weight is not finite."""

    exit_status = 3


def stop_now(number: int) -> None:
    """Raises `Stopped` for this signal, without saving."""
    raise Stopped(number)


def _signals() -> list[int]:
    """Returns the signals to handle.

    Only the main thread can handle any. `wandb.agent` calls a function from another.
    """
    return STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []


def on_stop(action: Callable[[int], None]) -> None:
    """Calls `action` with the signal's number whenever the process is told to stop."""
    for number in _signals():
        signal.signal(number, lambda received, _frame: action(received))


@contextmanager
def handling_stops(action: Callable[[int], None]) -> Iterator[None]:
    """Applies `on_stop` within a block, and then restores the earlier handlers."""
    before = {number: signal.getsignal(number) for number in _signals()}
    on_stop(action)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
