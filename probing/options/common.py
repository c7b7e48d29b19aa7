"""The options that all probing tasks share, and the user's own files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from datamodules.vocabulary import COLOURS, SHAPES


def bounded(default: int, low: int, high: int) -> Any:
    """Returns a dataclass field for a whole number from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


def listing(*default: Any, within: tuple[int, int] | None = None) -> Any:
    """Returns a dataclass field for a list. Numbers in it must lie `within` these bounds."""
    return field(default_factory=lambda: list(default), metadata={"range": within})


class Files(NamedTuple):
    """The user's own stimuli."""

    labels: Path | None = None
    pairs: Path | None = None
    images: Path | None = None  # the folder of the images that the other files name
    scenes: Path | None = None
    items: Path | None = None


@dataclass
class CommonOptions:
    """What to measure, and on which stimuli.

    Args:
        tasks: The tasks to run, from objects, pairs, ladder, bits, patches, captions, properties,
            erasure, questions, interchange, foils and dots.
        layers: Layers or submodules to measure; null for all layers (of your own module: its direct
            children).
        readout: How a layer becomes one vector. auto takes set for slots, else [CLS], else the
            mean. In a ranking of unlike models, auto gives set to all.
        untrained: Also measure the same architecture with random weights.
        stimuli: What joins a colour to a shape in pairs, ladder and bits: filled, cored or
            tethered. null means filled, and for bits all three.
        image_size: Side of the images, in pixels.
        colours: Colours to draw, by name or as '#rrggbb'.
        shapes: Shapes to draw.
        seed: Seed of the stimuli, the splits and the probes.
        l2: Penalty of the linear probes.
        cache: Folder of cached features; auto is $MVBA_CACHE or ~/.cache/mvba; null for none.
        cache_key: A module of your own is cached only under this name; change it with your code.
        device: Where the backbone runs.
    """

    tasks: list[str] = listing("objects", "pairs")
    layers: list[str] | None = None
    readout: Literal["auto", "cls", "mean", "slots", "set"] = "auto"
    untrained: bool = False
    stimuli: list[str] | None = None
    image_size: int = bounded(112, 32, 1024)
    colours: list[str] = listing(*COLOURS)
    shapes: list[str] = listing(*SHAPES[:3])
    seed: int = bounded(0, 0, 2**32 - 1)
    l2: float = 0.01
    cache: str | None = "auto"
    cache_key: str | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
