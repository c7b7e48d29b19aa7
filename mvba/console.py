"""Messages for the person at the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta


def say(message: str) -> None:
    print(message, flush=True)


def note(message: str) -> None:
    say(f"note: {message}")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def progress(shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `report(task, done, total, note="")`, which draws a bar with the time left.

    Where the output is a log file rich shows nothing until the end, so there it gets a line every
    20 seconds.
    """
    from rich.progress import Progress  # slow to import

    bar, said = Progress(transient=True, redirect_stderr=False), time.monotonic()
    row, current, drawn = bar.add_task(""), ("", 0), said

    def report(task: str, done: int, total: int, note: str = "") -> None:
        nonlocal said, drawn, current
        if (task, total) == current and done < total and time.monotonic() - drawn < 0.1:
            return
        drawn = time.monotonic()
        if (task, total) != current:
            current = task, total
            bar.reset(row, total=total, completed=done)
        text = f"{task} {done:,}/{total:,}{note}"
        bar.update(row, completed=done, description=text.replace("[", r"\["))
        if shown and not bar.live.is_started and time.monotonic() - said > 20:
            said, left = time.monotonic(), bar.tasks[0].time_remaining
            say(text + ("" if left is None else f"  {timedelta(seconds=left)} left"))

    with bar if shown and bar.console.is_terminal else nullcontext():
        yield report
