"""What a backbone is measured on. Each task is one file, and one row of `options.TASKS`."""

import pkgutil

from datamodules.utils.errors import require
from probing.options import TASKS, Files, ProbeOptions
from probing.tasks.base import Task


def task_classes() -> dict[str, type[Task]]:
    """Returns the class of each task, by its name."""
    return {name: pkgutil.resolve_name(path) for name, path in TASKS.items()}


def choose_tasks(options: ProbeOptions, files: Files) -> list[Task]:
    """Builds the tasks that were asked for. It refuses a file that none of them would read."""
    classes = task_classes()
    for option in ("labels", "pairs", "scenes", "items"):
        readers = [name for name, task in classes.items() if task.reads == option]
        require(
            set(readers) & set(options.tasks) or not getattr(files, option),
            f"--{option} needs --tasks {' or '.join(readers)}",
        )
    chosen = {name: task for name, task in classes.items() if name in options.tasks}
    with_items = [name for name, task in chosen.items() if task.reads == "items"]
    require(len(with_items) < 2, f"tasks: {' and '.join(with_items)} each need their own --items")
    require(files.items or not with_items, f"the task {''.join(with_items)} needs --items")
    require(files.labels or not options.groups, "--groups needs --labels")
    return [task(options, files) for task in chosen.values() if task.applies(options, files)]


def ask_questions(tasks: list[Task]) -> bool:
    """Says whether a vision-language model must be opened whole for these tasks."""
    return any(task.asks_questions for task in tasks)
