"""Binding pairs: two images that hold the same features, bound alike or not.

All five variants pair up one pool of images, so each image is embedded once. For every bag and
layout the pool has 8: two bindings x two placements x two copies, each with fresh areas.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.batches import as_floats
from datamodules.sample import Pairs
from datamodules.synthetic.bags import Bag, BagMaker, Looks
from datamodules.synthetic.joins import joined_as
from datamodules.synthetic.stimuli import Canvas
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream

VARIANTS = ("original", "fixed", "swapped", "one_changed", "all_different")
CONTROLS = ("fixed", "one_changed", "all_different")  # a bag of features can solve these
_PAIRS_PER_IMAGE = {"train": 8, "test": 2}  # of each label


class PairDataModule(LightningDataModule):
    """Loaders yield (a, b, same) for one variant: float images B x 3 x H x W, and 0 or 1.

    Args:
        variant: What the loaders yield; `pairs` gives any variant as rows of `images`.
        objects: Objects in an image, 2 to 6.
        features: colour with shape, texture or both.
        bags: Bags of features, if that many exist.
        layouts: Layouts for each bag.
        split: `images` tests on new layouts; `combinations` on objects never seen in training.
        room_for: Make objects small enough for this many, so that counts can be compared.
        canvas: The images' size, colours, shapes and seed.
        batch_size: Pairs in a batch.
        stimuli: What joins a colour to a shape: `filled`, `cored`, or `tethered` for two objects.
    """

    def __init__(
        self,
        variant: str = "original",
        *,
        objects: int = 2,
        features: Sequence[str] = ("colour", "shape"),
        bags: int = 84,
        layouts: int = 8,
        split: str = "images",
        room_for: int = 2,
        canvas: Canvas | None = None,
        batch_size: int = 64,
        stimuli: str = "filled",
    ) -> None:
        super().__init__()
        require(split in ("images", "combinations"), "split must be images or combinations")
        require(3 <= bags <= 1000, "bags must be from 3 to 1000")
        require(4 <= layouts <= 1000, "layouts must be from 4 to 1000")
        require(bags * layouts <= 25_000, "bags x layouts is over the limit of 25,000")
        require(room_for <= 6, "objects must be from 2 to 6")
        self.variant = variant
        self.batch_size = batch_size
        self.canvas = canvas or Canvas()
        self._maker = maker = BagMaker(self.canvas, objects, features)
        self._join = joined_as(stimuli, self.canvas, max(objects, room_for))
        self.images = self._join.images()
        if split == "images":
            held = max(2, 3 * layouts // 8)
            self._bags = dict.fromkeys(("train", "test"), maker.draw(bags))
            counts = {"train": layouts - held, "test": held}
        else:
            self._bags = {
                "train": maker.draw(bags - bags // 3, lambda b: not any(map(maker.has_unseen, b))),
                "test": maker.draw(bags // 3, lambda b: all(map(maker.has_unseen, b))),
            }
            counts = {"train": layouts, "test": layouts}
        # For each split and bag, the first image of each layout.
        self._firsts = {
            name: [
                [
                    self._add_layout(
                        RandomStream("layout", self.canvas.seed, name, index, layout), bag
                    )
                    for layout in range(count)
                ]
                for index, bag in enumerate(self._bags[name])
            ]
            for name, count in counts.items()
        }

    def _add_layout(self, rng: RandomStream, bag: Bag) -> int:
        """Adds eight images, at first + 4 binding + 2 placement + copy, and returns `first`."""
        layout = self._join.layout(rng, self._maker.objects)
        first = len(self.images)
        for looks in bag:
            for spots in (layout, [layout[1], layout[0], *layout[2:]]):
                for _copy in range(2):
                    self.images.objects.append(self._join.placed(rng, looks, spots))
        return first

    def pairs(self, variant: str, split: str) -> Pairs:
        """Pairs each image of the `train` or `test` split with as many same
        as different partners.
        """
        require(variant in VARIANTS, f"variants: {variant!r} is not one of {', '.join(VARIANTS)}")
        rng = RandomStream("pairs", self.canvas.seed, variant, split)
        rows = []
        bags = self._bags[split]
        by_bag = self._firsts[split]
        for number, firsts in enumerate(by_bag):
            for binding in (0, 1):
                rivals = self._rivals(variant, bags, number, binding)
                for first in firsts if rivals else []:
                    elsewhere = [other for other in firsts if other != first]
                    for turn in range(4 * _PAIRS_PER_IMAGE[split]):
                        a = first + 4 * binding + turn % 4
                        if variant in ("fixed", "swapped"):
                            moved = variant == "swapped" and turn // 4 % 2
                            same = a ^ (2 + rng.integer(0, 1) if moved else 1)
                            other = first + 4 * (1 - binding) + (a & 2 ^ 2 * (turn // 4 % 2))
                            other += rng.integer(0, 1)
                        else:
                            same = rng.choice(elsewhere) + 4 * binding + rng.integer(0, 3)
                            bag, way = rng.choice(rivals)
                            other = rng.choice(elsewhere if bag == number else by_bag[bag])
                            other += 4 * way + rng.integer(0, 3)
                        rows += [(a, same, 1, number), (a, other, 0, number)]
        require(rows, f"variants: these colours and shapes give no {variant} pairs to {split} on")
        return Pairs(*np.array(rows).T)

    def _rivals(
        self, variant: str, bags: list[Bag], number: int, binding: int
    ) -> list[tuple[int, int]]:
        """Returns the (bag, binding)s that count as different from this one."""
        rules: dict[str, Callable[[Looks, Looks], bool]] = {
            "one_changed": self._maker.one_changed,
            "all_different": self._maker.all_different,
        }
        if variant not in rules:
            return [(number, 1 - binding)]
        own = bags[number][binding]
        rule = rules[variant]
        return [
            (index, way) for index, bag in enumerate(bags) for way in (0, 1) if rule(own, bag[way])
        ]

    def train_dataloader(self) -> DataLoader[int]:
        return self._loader("train")

    def test_dataloader(self) -> DataLoader[int]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[int]:
        return self._loader("test")

    def _draw(self, pairs: Pairs, rows: list[int]) -> tuple[Tensor, ...]:
        a, b = (np.stack([self.images[i] for i in side[rows]]) for side in (pairs.a, pairs.b))
        return *(as_floats(torch.from_numpy(x)) for x in (a, b)), torch.from_numpy(pairs.same[rows])

    def _loader(self, split: str) -> DataLoader[int]:
        pairs = self.pairs(self.variant, split)
        return DataLoader(
            range(len(pairs.a)),  # type: ignore[arg-type]
            batch_size=self.batch_size,
            shuffle=split == "train",
            collate_fn=partial(self._draw, pairs),
            generator=torch.Generator().manual_seed(self.canvas.seed),
        )
