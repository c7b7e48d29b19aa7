"""Messages for the person at the terminal."""

import sys
import time


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Counter:
    """Reports long work: a line every 20 seconds, and one at the end of what took a while."""

    def __init__(self) -> None:
        self._task, self._started = "", 0.0
        self._seen = self._said = time.monotonic()

    def __call__(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task:
            self._task, self._started = task, self._seen
        self._seen, spent = now, now - self._started
        if now - self._said > 20 or (done == total and spent > 5):
            self._said = now
            say(f"{task} {done:,}/{total:,}  {duration(spent / done * (total - done))} left")
