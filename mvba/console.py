"""Messages for the person at the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta


def say(message: str) -> None:
    """Prints a message."""
    print(message, flush=True)


def note(message: str) -> None:
    """Prints something that the user should know, and need not act on."""
    say(f"note: {message}")


def warn(message: str) -> None:
    """Prints a warning to the standard error."""
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def progress(shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `report(task, done, total, note="")`, which draws a bar with the time left.

    Where the output is a log file rich shows nothing until the end, so there it gets a line every
    20 seconds.
    """
    from rich.progress import Progress  # slow to import

    bar = Progress(transient=True, redirect_stderr=False)
    row = bar.add_task("")
    current_task = ("", 0)
    last_drawn = last_printed = time.monotonic()

    def report(task: str, done: int, total: int, note: str = "") -> None:
        nonlocal current_task, last_drawn, last_printed
        now = time.monotonic()
        if (task, total) != current_task:
            current_task = task, total
            bar.reset(row, total=total, completed=done)
        elif done < total and now - last_drawn < 0.1:
            return
        last_drawn = now
        text = f"{task} {done:,}/{total:,}{note}"
        bar.update(row, completed=done, description=text.replace("[", r"\["))
        if shown and not bar.live.is_started and now - last_printed > 20:
            last_printed = now
            seconds_left = bar.tasks[0].time_remaining
            if seconds_left is not None:
                text += f"  {timedelta(seconds=seconds_left)} left"
            say(text)

    with bar if shown and bar.console.is_terminal else nullcontext():
        yield report
