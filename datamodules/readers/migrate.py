"""The ways of reading data that are kept only for the runs of an older release."""

from typing import Any

from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.coco import Coco
from datamodules.readers.dataset import OwnDataset
from datamodules.readers.outlines import Outline, lay_out


class CocoInOrder(Coco):
    """COCO as mvba 0.1 read it: where outlines overlap, the later annotation lies on top.

    The manifest of such a run names this layout. No folder is ever recognised as it.
    """

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return False

    def mask_of(self, record: Record, size: tuple[int, int]) -> tuple[Any, dict[int, Outline]]:
        return lay_out(self.entry_of(record).content, size, self.source.options, by_size=False)


class DatasetWithOneSeed(OwnDataset):
    """A user's Dataset as mvba 0.4 read it, with the same random numbers in every split."""

    def _seed_of(self, split: str) -> tuple[object, ...]:
        return super()._seed_of("train")
