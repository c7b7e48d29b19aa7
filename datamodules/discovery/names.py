"""What the name of a folder or file says: its split, and what it holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import translate
from functools import lru_cache

from datamodules.sample import SPLIT_WORDS, Split

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpeg", "jpegimages", "rgb", "rgba", "photos"}
IMAGE_WORDS |= {"frames", "original", "input", "inputs"}
CLASS_WORDS = {"class", "classes", "semantic", "category"}
MASK_WORDS = {"mask", "masks", "seg", "segs", "segmentation", "segmentations", "flat", "gt"}
MASK_WORDS |= {"annotation", "annotations", "label", "labels", "instance", "instances", "truth"}
MASK_WORDS |= {
    "groundtruth",
    "segmentationobject",
    "panoptic",
    "semantic",
    "trimaps",
    "ann",
    "annot",
}
PASS_WORDS = {"albedo", "depth", "normal", "normals", "shadow", "flow", "coordinates"}
FILLER_WORDS = {"set", "data", "split", "ground", "object", "objects", "png", "aug", "forward"}
FILLER_WORDS |= {"backward", "id", "ids"}
ROLE_WORDS = IMAGE_WORDS | CLASS_WORDS | MASK_WORDS | PASS_WORDS | FILLER_WORDS


@lru_cache(maxsize=2**16)
def words(name: str) -> tuple[str, ...]:
    """Splits a name into words: 'JPEGImages_val2017' gives jpeg, images, val and 2017."""
    return tuple(map(str.lower, re.findall(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)))


def stem(name: str) -> str:
    """Returns the path less its extension."""
    return re.sub(r"\.[^./]*$", "", name)


def folder_of(name: str) -> str:
    """Returns the folder of a relative path, or "" if it has none."""
    return name.rpartition("/")[0]


def named_split(names: Iterable[str]) -> Split | None:
    """Returns the split that the first such name stands for: 'train', 'val2017',
    'instances_test'.
    """
    for name in names:
        letters = [word for word in words(name) if not word.isdecimal()]
        for word in letters[-1:] + letters[:1]:
            if word in SPLIT_WORDS:
                return SPLIT_WORDS[word]
    return None


@lru_cache(maxsize=2**16)
def is_plain(folder: str) -> bool:
    """Returns whether its name says no more than split and content,
    as 'train_images' or 'val2017'.
    """
    parts = words(folder)
    known = [word in ROLE_WORDS or word in SPLIT_WORDS for word in parts]
    return any(known) and all(k or word.isdecimal() for k, word in zip(known, parts, strict=True))


def splits_in(paths: Sequence[str]) -> list[Split | None]:
    """Returns each path's split, from the outermost folder or file name that names one.

    'test_tube' is a class, unless there is a 'train_tube' too; so is a file called 'train_01'.
    """

    def read(part: str) -> tuple[Split | None, tuple[str, ...]]:
        letters = [word for word in words(part) if not word.isdecimal()]
        named = [SPLIT_WORDS[word] for word in letters if word in SPLIT_WORDS]
        return named[0] if named else None, tuple(w for w in letters if w not in SPLIT_WORDS)

    def parts(path: str) -> list[str]:
        *folders, file = stem(path).split("/")
        return [*folders, re.sub(r"\d+", "0", file) + " file"]

    cut = list(map(parts, paths))
    meanings = {part: read(part) for part in set().union(*cut)}
    siblings: dict[object, set[Split | None]] = defaultdict(set)
    for split, rest in meanings.values():
        siblings[rest] |= {split} - {None}
    named = {
        part: split
        for part, (split, rest) in meanings.items()
        if split and (len(siblings[rest]) > 1 or is_plain(part))
    }
    return [next((named[part] for part in own if part in named), None) for own in cut]


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches the paths that one of these names: itself, a folder above it, or a glob."""
    forms = []
    for pattern in patterns:
        pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
        forms += [re.escape(pattern) + r"(/.*)?\Z", translate(pattern), translate(f"{pattern}/*")]
        forms += [".*"] * (pattern in ("", "."))
    return re.compile("|".join(f"(?:{form})" for form in forms) or "(?!)", re.IGNORECASE)


def brief(names: Iterable[str], most: int = 4) -> str:
    """Lists the first few names for a message, each once."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def places(names: Iterable[str]) -> str:
    """Lists a few of these files' folders, for a message."""
    return brief(f"{folder_of(name) or '.'}/" for name in names)
