"""The options of the task `pairs`."""

from dataclasses import dataclass
from typing import Literal

from probing.options.common import bounded, listing


@dataclass
class PairOptions:
    """The options of the task `pairs`.

    Args:
        variants: Pair variants; [] skips the pair probe.
        objects: Objects in a pair's images, 2 to 6; list several for AUC against their number.
        pair_features: What pairs bind: colour with shape, texture or both.
        bags: Bags of features for the pairs, and for the ladder, which takes at most 45.
        layouts: Layouts for each bag, of 8 images each.
        split: Test pairs on new images, or on combinations never seen in training.
        pair_rank: Size of the pair probe's projection.
        pair_steps: Training steps of the pair probe, and of the patch probe.
    """

    variants: list[str] = listing("original", "fixed", "swapped", "one_changed", "all_different")
    objects: list[int] = listing(2, within=(2, 6))
    pair_features: list[str] = listing("colour", "shape")
    bags: int = 84
    layouts: int = 8
    split: Literal["images", "combinations"] = "images"
    pair_rank: int = bounded(32, 1, 4096)
    pair_steps: int = bounded(400, 1, 10**5)
