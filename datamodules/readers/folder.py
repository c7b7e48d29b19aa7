"""A folder of images, with or without a mask file for each."""

import re
from collections import defaultdict
from pathlib import Path

from datamodules.readers.images import read_image, read_mask
from datamodules.readers.stored import Item, named_split
from datamodules.sample import Split
from datamodules.support.errors import InputError, require
from datamodules.support.files import read_text

_MASK_FOLDERS = {
    *("mask", "masks", "annotations", "labels", "instances"),
    *("segmentation", "segmentations", "segmentationobject"),
}
_IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages", "rgb"}
_MASK_SUFFIX = re.compile(r"[_.-](flat|mask|seg)$")
_IMAGE_SUFFIX = re.compile(r"[_.-](image|img|rgb)$")
_RENDER_PASS = re.compile(r"_(albedo|depth|normal|shadow)(_\d+)?$")  # CLEVRTex ships these too


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _is_mask(name: str) -> bool:
    *folders, stem = _stem(name).split("/")
    return bool(_MASK_FOLDERS.intersection(folders) or _MASK_SUFFIX.search(stem))


def _key(name: str) -> str:
    """What an image's path and its mask's have in common."""
    *folders, stem = _stem(name).split("/")
    kept = [part for part in folders if part not in _MASK_FOLDERS | _IMAGE_FOLDERS]
    return "/".join([*kept, _IMAGE_SUFFIX.sub("", _MASK_SUFFIX.sub("", stem))])


class Folder:
    def __init__(self, root: Path, images: list[str], files: list[str]) -> None:
        self.root = root
        # VOC's class masks merge objects of a kind; its instance masks are the ones to score.
        images = [name for name in images if "segmentationclass" not in name.lower()]
        masks = [name for name in images if _is_mask(name)]
        self.names = [name for name in images if not _is_mask(name)]
        require(self.names, f"data.root: {root} holds masks, such as {images[0]}, but no images")
        self._masks = self._pair(masks) if masks else {}
        self.description = "images with mask files" if masks else "images without masks"
        listed = self._listed_splits(files)
        self.given_splits = [
            listed.get(_stem(name).rpartition("/")[2]) or _folder_split(name) for name in self.names
        ]

    def _pair(self, masks: list[str]) -> dict[str, str]:
        by_key = defaultdict(list)
        for mask in masks:
            by_key[_key(mask)].append(mask)
        if any("segmentationobject" in mask.lower() for mask in masks):
            # VOC has masks for a part of its images only.
            self.names = [name for name in self.names if _key(name) in by_key]
        if any(_stem(mask).endswith("_flat") for mask in masks):
            self.names = [name for name in self.names if not _RENDER_PASS.search(_stem(name))]
        keys = set(map(_key, self.names))
        for key, found in by_key.items():
            if key not in keys:
                raise InputError(f"{self.root / found[0]}: this mask has no image")
            if len(found) > 1:
                raise InputError(f"{self.root / found[0]} and {found[1]}: two masks for one image")
        for name in self.names:
            if _key(name) not in by_key:
                raise InputError(f"{self.root / name}: has no mask, though other images do")
        return {name: by_key[_key(name)][0] for name in self.names}

    def _listed_splits(self, files: list[str]) -> dict[str, Split]:
        """Stems from train.txt, val.txt and test.txt, at the top or where VOC keeps them."""
        listed = {}
        stems = {_stem(name).rpartition("/")[2] for name in self.names}
        for name in files:
            match = re.fullmatch(r"(.*imagesets/segmentation/)?(train|val|test)\.txt", name.lower())
            if not match or not (split := named_split([match[2]])):
                continue
            for line in filter(
                None, map(str.strip, read_text(self.root / name, 2**27).split("\n"))
            ):
                entry = line.replace("\\", "/").rpartition("/")[2].lower()
                stem = entry if entry in stems else _stem(entry)
                require(stem in stems, f"{self.root / name}: names {line}, which is missing")
                listed[stem] = split
        return listed

    def signature(self, index: int) -> object:
        return (self.root / self.names[index]).stat().st_size

    def read(self, index: int) -> Item:
        name = self.names[index]
        image = read_image(self.root / name)
        if not self._masks:
            return Item(image)
        path = self.root / self._masks[name]
        ids = read_mask(path)
        require(
            ids.shape == (image.height, image.width),
            f"{path}: the mask is {ids.shape[1]} x {ids.shape[0]}, but {name} is "
            f"{image.width} x {image.height}",
        )
        return Item(image, ids)


def _folder_split(name: str) -> Split | None:
    """From folders such as 'train' or 'val2017', but not a class called 'test_tube'."""
    return named_split(
        part for part in name.split("/")[:-1] if re.fullmatch(r"[A-Za-z]+[\d_-]*", part)
    )
