"""What a backbone is measured on. Each task is one file, and one row of `options.FURTHER_TASKS`."""

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.pairs import PairDataModule
from datamodules.readers.labelled import ImageFiles, read_labelled_images, read_labelled_pairs
from datamodules.synthetic.stimuli import Canvas, single_objects
from datamodules.utils.errors import require
from probing.measures.arrays import balanced_design
from probing.options import FURTHER_TASKS, ProbeOptions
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


def choose_tasks(
    options: ProbeOptions,
    labels: Path | None = None,
    pairs: Path | None = None,
    images: Path | None = None,
    scenes: Path | None = None,
) -> Tasks:
    """The user's labels and pairs, if there are any, take the place of drawn objects and pairs."""
    classes = further_classes()
    take_scenes = [name for name, task in classes.items() if task.takes_scenes]
    require(
        not scenes or set(take_scenes) & set(options.tasks),
        f"--scenes needs --tasks {' or '.join(take_scenes)}",
    )
    require(not labels or "objects" in options.tasks, "--labels needs the task objects")
    require(not pairs or "pairs" in options.tasks, "--pairs needs the task pairs")
    canvas = Canvas(options.image_size, options.colours, options.shapes, options.seed)
    if labels or pairs:
        tasks = _own_tasks(options, labels, pairs, images)
    else:
        tasks = _drawn_tasks(canvas, options)
    for name, task in classes.items():
        if name in options.tasks:
            tasks.further.append(task(canvas, options, scenes))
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


def _own_tasks(
    options: ProbeOptions, labels: Path | None, pairs: Path | None, images: Path | None
) -> Tasks:
    """File names are below `images`, or else beside the file that lists them."""
    tasks = Tasks()
    if labels:
        folder = images or labels.parent
        paths, values, notes = read_labelled_images(labels, folder, options.concepts)
        design = balanced_design(values, options.seed, source=labels)
        tasks.singles = ObjectTask(ImageFiles(paths, options.image_size), design)
        tasks.concepts = list(values)
        tasks.notes += notes
    if pairs:
        paths, splits, notes = read_labelled_pairs(pairs, images or pairs.parent, options.seed)
        variants = {"yours": (splits["train"], splits["test"])}
        tasks.pairs.append(PairTask(ImageFiles(paths, options.image_size), None, variants))
        tasks.notes += notes
    return tasks
