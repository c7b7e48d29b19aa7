"""SIGTERM, SIGUSR1 and Ctrl-C."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Stopped(BaseException):
    """A signal ended the work. Not an Exception, so that no library swallows it."""

    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice}".strip())
        self.number = number


def stop_now(number: int) -> None:
    raise Stopped(number)


def on_stop(action: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: action(received))


@contextmanager
def handling_stops(action: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    on_stop(action)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
