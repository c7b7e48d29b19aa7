"""What a backbone is measured on. Each task is one file, and one row of `options.FURTHER_TASKS`."""

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field

from datamodules.pairs import PairDataModule
from datamodules.readers.labelled import ImageFiles, read_labelled_images, read_labelled_pairs
from datamodules.synthetic.stimuli import Canvas, single_objects
from datamodules.utils.errors import require
from probing.measures.arrays import Repeats, balanced_design
from probing.options import FURTHER_TASKS, Files, ProbeOptions
from probing.tasks.base import FurtherTask, Task
from probing.tasks.objects import ObjectTask
from probing.tasks.pairs import PairTask


@dataclass
class Tasks:
    singles: ObjectTask | None = None
    concepts: list[str] = field(default_factory=list)
    pairs: list[PairTask] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    further: list[FurtherTask] = field(default_factory=list)

    def __iter__(self) -> Iterator[Task]:
        if self.singles:
            yield self.singles
        yield from self.pairs
        yield from self.further

    @property
    def ask_questions(self) -> bool:
        return any(task.asks_questions for task in self)


def further_classes() -> dict[str, type[FurtherTask]]:
    return {name: pkgutil.resolve_name(path) for name, path in FURTHER_TASKS.items()}


def task_classes() -> list[type[Task]]:
    return [ObjectTask, PairTask, *further_classes().values()]


def choose_tasks(options: ProbeOptions, files: Files) -> Tasks:
    """The user's labels and pairs, if there are any, take the place of drawn objects and pairs."""
    classes = further_classes()
    takers = {
        "labels": ["objects"],
        "pairs": ["pairs"],
        "scenes": [name for name, task in classes.items() if task.takes_scenes],
        "items": [name for name, task in classes.items() if task.takes_items],
    }
    for option, names in takers.items():
        is_taken = set(names) & set(options.tasks)
        require(
            is_taken or not getattr(files, option), f"--{option} needs --tasks {' or '.join(names)}"
        )
    with_items = [name for name in takers["items"] if name in options.tasks]
    require(len(with_items) < 2, f"tasks: {' and '.join(with_items)} each need their own --items")
    require(files.items or not with_items, f"the task {''.join(with_items)} needs --items")
    require(files.labels or not options.groups, "--groups needs --labels")

    canvas = Canvas(options.image_size, options.colours, options.shapes, options.seed)
    is_own = files.labels or files.pairs
    tasks = _own_tasks(options, files) if is_own else _drawn_tasks(canvas, options)
    for name, task in classes.items():
        if name in options.tasks:
            tasks.further.append(task(canvas, options, files))
    return tasks


def _drawn_tasks(canvas: Canvas, options: ProbeOptions) -> Tasks:
    tasks = Tasks()
    if "objects" in options.tasks:
        concepts = options.concepts or ["colour", "shape"]
        tasks.concepts = [name.replace("color", "colour") for name in concepts]
        images, labels = single_objects(canvas, tasks.concepts, options.single_images)
        tasks.singles = ObjectTask(images, balanced_design(labels, options.seed))
    if "pairs" not in options.tasks or not options.variants:
        return tasks
    for count in options.objects:
        data = PairDataModule(
            objects=count,
            features=options.pair_features,
            bags=options.bags,
            layouts=options.layouts,
            split=options.split,
            room_for=max(options.objects),
            canvas=canvas,
        )
        variants = {v: (data.pairs(v, "train"), data.pairs(v, "test")) for v in options.variants}
        tasks.pairs.append(PairTask(data.images, count, variants))
    return tasks


def _own_tasks(options: ProbeOptions, files: Files) -> Tasks:
    """File names are below the folder of images, or else beside the file that lists them."""
    tasks = Tasks()
    images = files.images
    if files.labels:
        folder = images or files.labels.parent
        paths, labels = read_labelled_images(files.labels, folder, options.concepts, options.groups)
        repeats = Repeats(labels.stimuli, labels.spare)
        design = balanced_design(labels.concepts, options.seed, files.labels, repeats)
        tasks.singles = ObjectTask(ImageFiles(paths, options.image_size), design)
        tasks.concepts = list(labels.concepts)
        tasks.notes += labels.notes + design.notes()
    if pairs := files.pairs:
        paths, splits, notes = read_labelled_pairs(pairs, images or pairs.parent, options.seed)
        variants = {"yours": (splits["train"], splits["test"])}
        tasks.pairs.append(PairTask(ImageFiles(paths, options.image_size), None, variants))
        tasks.notes += notes
    return tasks
