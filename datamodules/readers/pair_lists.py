"""Lists such as train.txt, in which each line names a picture and then its mask, as CamVid's do."""

from datamodules.discovery.files import is_image, natural_key
from datamodules.discovery.finder import Finder
from datamodules.discovery.names import places
from datamodules.discovery.pairing import role_by_name
from datamodules.discovery.source import Source
from datamodules.discovery.split_files import list_lines, split_of_list
from datamodules.manifest import Record
from datamodules.readers.folder import Folder
from datamodules.utils.errors import require


def _pairs_by_list(source: Source) -> dict[str, list[list[str]]]:
    lists = [name for name in source.files if name.lower().endswith((".txt", ".lst"))]
    pairs_by_list = {}
    for name in filter(split_of_list, lists):
        rows = [line.replace(",", " ").split() for line in list_lines(source.root / name)]
        if rows and all(len(row) == 2 and all(map(is_image, row)) for row in rows):
            pairs_by_list[name] = rows
    return pairs_by_list


class PairLists(Folder):
    """Reads lists in which each line names an image and its mask."""

    description = "lists of images and their masks"
    takes = "background ignore masks_on"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Masks that are known by their names are read as a folder, whose splits the lists give."""
        if source.options.images is not None or source.options.masks is not None:
            return False
        masks = [pairs[0][1] for pairs in _pairs_by_list(source).values()]
        return any(role_by_name(mask) == "image" for mask in masks)

    def records(self) -> list[Record]:
        source = self.source
        finder = Finder(source.images, self.root)
        records: dict[str, Record] = {}
        for listing, pairs in _pairs_by_list(source).items():
            split = split_of_list(listing)
            images, masks = (
                finder.find_all(names, listing, split) for names in zip(*pairs, strict=True)
            )
            for image, mask in zip(images, masks, strict=True):
                require(image not in records, f"{self.root / listing}: {image} is listed twice")
                records[image] = Record(image, (mask,), split or "", layout="folder")
            source.use_as_metadata([listing], "it lists a split, with its masks")

        require(records, f"data.layout: no list below {self.root} names images and their masks")
        source.guess("images", places(records))
        source.guess("masks", places(record.mask for record in records.values()))
        return [records[name] for name in sorted(records, key=natural_key)]
