"""The settings of a probing run. Free of torch, so that they are checked at once."""

from dataclasses import dataclass, field
from typing import Literal

from datamodules.utils.errors import require
from datamodules.vocabulary import COLOURS, SHAPES

TASKS = ("objects", "pairs", "ladder", "patches", "captions")


@dataclass
class ProbeOptions:
    """What to measure, and on which stimuli.

    Args:
        tasks: Some of objects, pairs, ladder, patches and captions.
        layers: Layers to measure; null for all (of your own module: its direct children).
        readout: A layer's vector; auto takes [CLS] or slots where they exist, else the mean.
        untrained: Also measure the same architecture with random weights.
        concepts: Two or more of colour, shape, size, position, texture, or of your label columns;
            null for colour and shape, or all your columns.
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
        cache: Folder of cached features; auto is $MVBA_CACHE or ~/.cache/mvba; null for none.
        device: Where the backbone runs.
    """

    layers: list[str] | None = None
    readout: Literal["auto", "cls", "mean", "slots"] = "auto"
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

    def __post_init__(self) -> None:
        limits = {"single_images": (1, 10**6), "seed": (0, 2**32 - 1), "surrogates": (0, 1000)}
        limits |= {"pair_rank": (1, 4096), "pair_steps": (1, 10**5), "image_size": (32, 1024)}
        limits |= {"patch_images": (10, 10**6), "caption_trials": (4, 10**4)}
        for name, (low, high) in limits.items():
            require(low <= getattr(self, name) <= high, f"{name} must be from {low} to {high:,}")
        require(0 < self.l2 < float("inf"), "l2 must be above 0")
        require(self.objects and self.layers != [], "objects and layers cannot be empty")
        for name in ("layers", "concepts", "variants", "objects", "tasks", "caption_objects"):
            values = getattr(self, name) or []
            require(isinstance(values, list | tuple), f"{name} must be a list")
            require(len(set(values)) == len(values), f"{name}: list each one once")
        require(self.tasks and {*self.tasks} <= {*TASKS}, f"tasks: name some of {', '.join(TASKS)}")
        counts = self.caption_objects
        require(counts and {*counts} <= {*range(1, 10)}, "caption_objects must be from 1 to 9")
        require(self.concepts is None or len(self.concepts) > 1, "concepts: name two or more")
