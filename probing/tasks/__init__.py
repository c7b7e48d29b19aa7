"""What a backbone is measured on: labelled images and pairs, drawn or the user's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.pairs import PairDataModule
from datamodules.readers.labelled import ImageFiles, read_labelled_images, read_labelled_pairs
from datamodules.synthetic.stimuli import Canvas, single_objects
from datamodules.utils.errors import require
from probing.measures.arrays import balanced_design
from probing.options import ProbeOptions
from probing.tasks.base import Task
from probing.tasks.captions import CaptionTask
from probing.tasks.ladder import LadderTask
from probing.tasks.objects import ObjectTask
from probing.tasks.pairs import PairTask
from probing.tasks.patches import PatchTask


@dataclass
class Tasks:
    singles: ObjectTask | None = None
    concepts: list[str] = field(default_factory=list)
    pairs: list[PairTask] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    further: list[Task] = field(default_factory=list)

    def __iter__(self) -> Iterator[Task]:
        yield from [self.singles] if self.singles else []
        yield from self.pairs
        yield from self.further


def choose_tasks(
    options: ProbeOptions,
    labels: Path | None = None,
    pairs: Path | None = None,
    images: Path | None = None,
    scenes: Path | None = None,
) -> Tasks:
    """The user's labels and pairs, if there are any, take the place of drawn objects and pairs."""
    require(not scenes or "patches" in options.tasks, "--scenes needs --tasks patches")
    for name, file, task in (("labels", labels, "objects"), ("pairs", pairs, "pairs")):
        require(not file or task in options.tasks, f"--{name} needs the task {task}")
    canvas = Canvas(options.image_size, options.colours, options.shapes, options.seed)
    tasks = (
        _own_tasks(options, labels, pairs, images)
        if labels or pairs
        else _drawn_tasks(canvas, options)
    )
    further: dict[str, Callable[[], Task]] = {
        "ladder": lambda: LadderTask(canvas, options),
        "patches": lambda: PatchTask(canvas, options, scenes),
        "captions": lambda: CaptionTask(canvas, options),
    }
    tasks.further = [make() for name, make in further.items() if name in options.tasks]
    return tasks


def _drawn_tasks(canvas: Canvas, options: ProbeOptions) -> Tasks:
    tasks = Tasks()
    if "objects" in options.tasks:
        concepts = [n.replace("color", "colour") for n in options.concepts or ["colour", "shape"]]
        images, labels = single_objects(canvas, concepts, options.single_images)
        tasks = Tasks(ObjectTask(images, balanced_design(labels, options.seed)), concepts)
    for count in options.objects if options.variants and "pairs" in options.tasks else []:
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
        paths, values, notes = read_labelled_images(
            labels, images or labels.parent, options.concepts
        )
        design = balanced_design(values, options.seed, source=labels)
        tasks = Tasks(
            ObjectTask(ImageFiles(paths, options.image_size), design), list(values), notes=notes
        )
    if pairs:
        paths, splits, notes = read_labelled_pairs(pairs, images or pairs.parent, options.seed)
        variants = {"yours": (splits["train"], splits["test"])}
        tasks.pairs.append(PairTask(ImageFiles(paths, options.image_size), None, variants))
        tasks.notes += notes
    return tasks
