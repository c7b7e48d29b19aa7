"""Tells a folder's images from its masks, and pairs them up, by their names."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

from datamodules.discovery import names as naming
from datamodules.discovery.names import brief, folder_of, is_plain, places, stem, words
from datamodules.readers.base import Source
from datamodules.utils.errors import InputError, require


class Pairing(NamedTuple):
    images: list[str]
    masks: dict[str, str]  # by image
    class_masks: dict[str, str]  # by image; the same as `masks` where there are no others


def _role(path: str) -> str:
    """image, mask or classes: by the file's name, or else by the nearest folder that tells."""
    *folders, file = (set(words(part)) for part in path.split("/"))
    for own in [file & naming.MASK_WORDS, *folders[::-1]]:
        if own & naming.MASK_WORDS:
            return "classes" if file.union(*folders) & naming.CLASS_WORDS else "mask"
        if own & naming.IMAGE_WORDS:
            break
    return "image"


def _roles(every: list[str], keys: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """A word such as 'mask' or 'normal' may also name a class of photographs. So it counts only
    where an image of that name exists, or where it is beyond doubt.
    """
    top = len(posixpath.commonprefix([f"/{folder_of(name)}/" for name in every]).rpartition("/")[0])
    paths = {name: stem(name)[top:] for name in every}  # a folder around them all tells nothing
    roles = {name: _role(path) for name, path in paths.items()}
    passes = {n for n in every if roles[n] == "image" and naming.PASS_WORDS & set(words(paths[n]))}
    plain = {keys[name] for name in every if roles[name] == "image" and name not in passes}
    roles |= {name: "pass" for name in passes if keys[name] in plain}
    plain |= {keys[name] for name in passes}
    paired = {folder_of(paths[n]) for n in every if roles[n] != "image" and keys[n] in plain}
    for name, path in paths.items():
        is_among_masks = folder_of(path) in paired and _role(f"{folder_of(path)}/") != "image"
        if not (keys[name] in plain or is_among_masks or _says_mask(path)):
            roles[name] = "image"
    is_one_folder = all("/" not in path for path in paths.values()) and "mask" not in roles.values()
    if is_one_folder and _says_mask(folder_of(every[0]).rpartition("/")[2] + "/"):
        return dict.fromkeys(every, "mask")
    return roles


def _key(name: str) -> tuple[str, ...]:
    """What an image's path and its mask's have in common."""
    *folders, file = stem(name).split("/")
    kept: list[str] = []
    for folder in folders:
        found = words(folder)
        has_role = (naming.MASK_WORDS | naming.IMAGE_WORDS | naming.PASS_WORDS) & set(found)
        kept += (
            [w for w in found if w in naming.SPLIT_WORDS or w.isdecimal()] if has_role else found
        )
    return *kept, "/", *(word for word in words(file) if word not in naming.ROLE_WORDS)


def _says_mask(path: str) -> bool:
    *folders, file = path.split("/")
    in_folder = any(is_plain(folder) and _role(f"{folder}/") != "image" for folder in folders)
    is_among_images = folders and naming.IMAGE_WORDS & set(words(folders[-1]))
    has_ending = words(file)[1:][-1:] in (("mask",), ("seg",), ("flat",))
    return in_folder or (has_ending and not is_among_images)


def pair_up(source: Source, is_partial: bool = False) -> Pairing:
    """With `is_partial`, images may lack masks, and are then left out."""
    every = source.images
    images, masks = source.chosen("images", every), source.chosen("masks", every)
    keys = {name: _key(name) for name in every}
    roles = _roles(every, keys)
    if masks is None:
        taken = set(images or ())
        masks = [n for n in every if roles[n] in ("mask", "classes") and n not in taken]
    taken = set(masks)
    images = [n for n in images or every if n not in taken and (images or roles[n] == "image")]
    require(images, f"data.root: {source.root} holds masks, such as {every[0]}, but no images")
    by_class = [name for name in masks if roles[name] == "classes"]
    by_object = [name for name in masks if roles[name] != "classes"] or by_class
    paired = _match(source, images, by_object, keys, is_partial) if masks else {}
    images = [name for name in images if name in paired or not masks]
    class_of = {keys[name]: name for name in by_class}
    classes = {name: class_of[keys[name]] for name in images if keys[name] in class_of}
    classes = paired if by_object is by_class else classes
    used = {*images, *paired.values(), *classes.values()}
    unused = [name for name in every if name not in used]
    source.leave_out((n for n in unused if roles[n] == "pass"), "a render pass, such as depth")
    source.leave_out(unused, "not among the images or masks")
    source.guess("images", places(images))
    beside = [n for n in paired.values() if folder_of(n) == folder_of(images[0])]
    source.guess(
        "masks", f"files such as {beside[0]}" if beside else places(paired.values()) or "none"
    )
    return Pairing(images, paired, classes)


def _match(
    source: Source,
    images: list[str],
    masks: list[str],
    keys: dict[str, tuple[str, ...]],
    is_partial: bool,
) -> dict[str, str]:
    if source.options.images is not None or source.options.masks is not None:
        keys = keys | _keys_by_end(images, masks, keys)
    by_key: dict[object, list[str]] = defaultdict(list)
    owners: dict[object, list[str]] = defaultdict(list)
    for group, names in ((by_key, masks), (owners, images)):
        for name in names:
            group[keys[name]].append(name)
    for key, found in by_key.items():
        if key not in owners and source.options.images is None:
            raise InputError(
                f"{source.root / found[0]}: this mask has no image; data.images and data.masks "
                "say which are which"
            )
        for kind, alike in (("masks", found), ("images", owners.get(key, []))):
            if len(alike) > 1 and key in owners:
                raise InputError(
                    f"{source.root / alike[0]} and {alike[1]}: two {kind} where one is due; choose "
                    f"with data.{kind}"
                )
    bare = [name for name in images if keys[name] not in by_key]
    splits = dict(zip(images, naming.splits_in(images), strict=True)) if bare else {}
    unmasked = {splits[n] for n in bare} - {splits[n] for n in splits if keys[n] in by_key} - {None}
    for name in bare:
        if not (is_partial or splits[name] in unmasked):
            raise InputError(f"{source.root / name}: has no mask, though other images do")
    require(len(bare) < len(images), f"data.masks: none is named like an image, as {masks[0]}")
    if unmasked:
        source.warn(
            "bare", f"the {brief(map(str, unmasked))} images have no masks, and are left out"
        )
    source.leave_out(bare, "it has no mask")
    return {name: by_key[keys[name]][0] for name in images if keys[name] in by_key}


def _keys_by_end(
    images: list[str], masks: list[str], keys: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """For folders and endings that the user named: a word that only images have, or only masks,
    is what tells them apart, and no part of a key.
    """
    shared = set.intersection(*({w for n in side for w in keys[n]} for side in (images, masks)))
    own = {word for name in images + masks for word in words(stem(name).rpartition("/")[2])}
    marks = set().union(
        *(set.intersection(*(set(keys[n]) for n in side)) for side in (images, masks))
    )
    return {
        name: tuple(w for w in keys[name] if w in shared or (w not in marks and w in own))
        for name in images + masks
    }
