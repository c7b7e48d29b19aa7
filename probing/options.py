"""The settings of a probing run. Free of torch, so that they are checked at once."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from datamodules.utils.errors import require
from datamodules.vocabulary import COLOURS, SHAPES

FURTHER_TASKS = {
    "ladder": "probing.tasks.ladder:LadderTask",
    "patches": "probing.tasks.patches:PatchTask",
    "captions": "probing.tasks.captions:CaptionTask",
    "properties": "probing.tasks.properties:PropertyTask",
    "erasure": "probing.tasks.erasure:ErasureTask",
    "questions": "probing.tasks.questions:QuestionTask",
    "interchange": "probing.tasks.interchange:InterchangeTask",
    "foils": "probing.tasks.foils:FoilTask",
    "dots": "probing.tasks.dots:DotTask",
}
TASKS = ("objects", "pairs", *FURTHER_TASKS)
_RANGES = {
    "single_images": (1, 10**6),
    "seed": (0, 2**32 - 1),
    "surrogates": (0, 1000),
    "pair_rank": (1, 4096),
    "pair_steps": (1, 10**5),
    "image_size": (32, 1024),
    "patch_images": (10, 10**6),
    "caption_trials": (4, 10**4),
    "property_scenes": (20, 10**6),
    "property_steps": (1, 10**6),
    "erasure_scenes": (4, 10**5),
    "question_trials": (2, 10**4),
    "interchange_trials": (2, 10**4),
    "foil_items": (2, 10**6),
}


class Files(NamedTuple):
    """The user's own stimuli."""

    labels: Path | None = None
    pairs: Path | None = None
    images: Path | None = None  # the folder of the images that the other files name
    scenes: Path | None = None
    items: Path | None = None


@dataclass
class ProbeOptions:
    """What to measure, and on which stimuli.

    Args:
        tasks: Some of objects, pairs, ladder, patches, captions, properties, erasure, questions,
            interchange, foils and dots.
        layers: Layers to measure; null for all (of your own module: its direct children).
        readout: A layer's vector; auto takes set for slots, else [CLS], else the mean.
        untrained: Also measure the same architecture with random weights.
        concepts: Two or more of colour, shape, size, position, texture, or of your label columns;
            null for colour and shape, or all your columns.
        groups: The column of your labels that names each row's stimulus. Its repeats count as one.
        single_images: One-object images in all; at least 12 of each combination are drawn.
        variants: Pair variants; [] skips the pair probe.
        objects: Objects in a pair's images, 2 to 6; list several for AUC against their number.
        pair_features: What pairs bind: colour with shape, texture or both.
        bags: Bags of features for the pairs.
        layouts: Layouts for each bag, of 8 images each.
        split: Test pairs on new images, or on combinations never seen in training.
        image_size: Side of the images, in pixels.
        colours: Colours to draw, by name or as '#rrggbb'.
        shapes: Shapes to draw.
        seed: Seed of the stimuli, the splits and the probes.
        l2: Penalty of the linear probes.
        surrogates: Additive surrogates for the null band; 0 for none.
        mlp: Also measure ΔAcc with MLP probes.
        pair_rank: Size of the pair probe's projection.
        pair_steps: Training steps of the pair probe.
        patch_images: Most scenes to train the patch probe on; half as many test it.
        caption_objects: Objects in the captions' images, 1 to 9.
        caption_trials: Trials, of three images each, for each number of objects.
        property_scenes: Scenes to train the property heads on; a fifth as many test them.
        property_steps: Least training steps of a property head; it gets at least ten epochs.
        erasure_scenes: Test scenes for each layer and each set of removed directions.
        question_objects: Objects in the questions' images, 1 to 9.
        question_trials: Images for each number of objects; each is asked four questions.
        interchange_trials: Scenes that get the activations of two others.
        foil_items: Most items of each part of the foils, chosen at random.
        cache: Folder of cached features; auto is $MVBA_CACHE or ~/.cache/mvba; null for none.
        cache_key: A module of your own is cached only under this name; change it with your code.
        device: Where the backbone runs.
    """

    layers: list[str] | None = None
    readout: Literal["auto", "cls", "mean", "slots", "set"] = "auto"
    untrained: bool = False
    concepts: list[str] | None = None
    single_images: int = 1728
    variants: list[str] = field(
        default_factory=lambda: ["original", "fixed", "swapped", "one_changed", "all_different"]
    )
    objects: list[int] = field(default_factory=lambda: [2])
    pair_features: list[str] = field(default_factory=lambda: ["colour", "shape"])
    bags: int = 84
    layouts: int = 8
    split: Literal["images", "combinations"] = "images"
    image_size: int = 112
    colours: list[str] = field(default_factory=lambda: list(COLOURS))
    shapes: list[str] = field(default_factory=lambda: list(SHAPES[:3]))
    seed: int = 0
    l2: float = 0.01
    surrogates: int = 5
    mlp: bool = True
    pair_rank: int = 32
    pair_steps: int = 400
    cache: str | None = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    tasks: list[str] = field(default_factory=lambda: list(TASKS[:2]))
    patch_images: int = 500
    caption_objects: list[int] = field(default_factory=lambda: [1, 2, 4, 8])
    caption_trials: int = 32
    property_scenes: int = 10000
    erasure_scenes: int = 160
    question_objects: list[int] = field(default_factory=lambda: [2, 4, 6, 8])
    question_trials: int = 16
    interchange_trials: int = 32
    cache_key: str | None = None
    groups: str | None = None
    foil_items: int = 100_000
    property_steps: int = 500

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(ProbeOptions).items():
            _require_type(name, getattr(self, name), hint)
        for name, (low, high) in _RANGES.items():
            require(low <= getattr(self, name) <= high, f"{name} must be from {low} to {high:,}")
        require(0 < self.l2 < float("inf"), "l2 must be above 0")
        require(self.objects and self.layers != [], "objects and layers cannot be empty")
        require(self.tasks and {*self.tasks} <= {*TASKS}, f"tasks: name some of {', '.join(TASKS)}")
        require(self.concepts is None or len(self.concepts) > 1, "concepts: name two or more")
        counts = ("caption_objects", "question_objects")
        for name in counts:
            values = getattr(self, name)
            require(values and {*values} <= {*range(1, 10)}, f"{name} must be from 1 to 9")
        for name in ("layers", "concepts", "variants", "objects", "tasks", *counts):
            values = getattr(self, name) or []
            require(len(set(values)) == len(values), f"{name}: list each one once")


def options_and_files(settings: dict[str, Any]) -> tuple[ProbeOptions, Files]:
    """Takes the keyword arguments of `probe`."""
    paths = {name: settings[name] for name in Files._fields if settings.get(name) is not None}
    others = {name: value for name, value in settings.items() if name not in Files._fields}
    unknown = others.keys() - {option.name for option in fields(ProbeOptions)}
    require(not unknown, f"unknown option {', '.join(sorted(unknown))}")
    files = Files(**{name: Path(path).expanduser() for name, path in paths.items()})
    return ProbeOptions(**others), files


def _require_type(name: str, value: Any, hint: Any) -> None:
    """The command line converts its values, but a call from Python may give anything."""
    if hint is int:
        require(isinstance(value, Integral), f"{name}: {value!r} is not a whole number")
    elif hint is float:
        require(isinstance(value, Real), f"{name}: {value!r} is not a number")
    elif hint is bool:
        require(value in (True, False), f"{name}: {value!r} is not true or false")
    elif get_origin(hint) is Literal:
        choices = get_args(hint)
        require(value in choices, f"{name}: {value!r} is not one of {', '.join(choices)}")
    elif hint in (list[int], list[str]) or (hint == list[str] | None and value is not None):
        require(isinstance(value, list | tuple), f"{name} must be a list")
        for item in value if hint == list[int] else ():
            _require_type(name, item, int)
