"""Tells a folder's images from its masks, and pairs them up, by their names."""

import itertools
import posixpath
import re
from collections import defaultdict
from typing import Literal, NamedTuple

from datamodules.discovery import names as naming
from datamodules.discovery.names import brief, folder_of, is_plain, places, stem, words
from datamodules.discovery.source import Source
from datamodules.sample import SPLIT_WORDS
from datamodules.utils.errors import InputError, require

Role = Literal["image", "mask", "classes", "pass"]  # a pass is a render pass, such as depth
Keys = dict[str, tuple[str, ...]]
"""For each file, the words that an image's path and its mask's have in common."""


_MASK_ENDING = re.compile(rf"[_ .-]({'|'.join(sorted(naming.MASK_WORDS))})$", re.IGNORECASE)


class Pairing(NamedTuple):
    """Holds a folder's images, and the mask files that belong to each."""

    images: list[str]
    masks: dict[str, str]  # by image; an image that is only trained on may have none
    class_masks: dict[str, str]  # by image; the same as `masks` where there are no others


def pair_up(source: Source, is_partial: bool = False) -> Pairing:
    """Pairs each image with its masks.

    With `is_partial`, any image may lack a mask, and is then left out.
    """
    files = source.images
    image_folders = _folders_beside_their_masks(files)
    keys = {name: _key(_as_if_beside_image(name, image_folders)) for name in files}
    roles = _roles(source, keys)
    roles.update((name, "mask") for name in files if folder_of(name) in image_folders)
    images, masks = _images_and_masks(source, roles)
    by_class = [name for name in masks if roles[name] == "classes"]
    by_object = [name for name in masks if roles[name] != "classes"] or by_class

    paired = {}
    if masks:
        paired = _match(source, images, by_object, keys)
        images = without_unmasked(source, images, set(paired), is_partial)
    class_mask_of = {keys[name]: name for name in by_class}
    class_masks = {
        name: class_mask_of[keys[name]] for name in images if keys[name] in class_mask_of
    }
    if by_object is by_class:
        class_masks = paired

    used = {*images, *paired.values(), *class_masks.values()}
    unused = [name for name in files if name not in used]
    passes = [name for name in unused if roles[name] == "pass"]
    source.leave_out(passes, "a render pass, such as depth", is_expected=True)
    is_chosen = source.options.images is not None or source.options.masks is not None
    source.leave_out(unused, "not among the images or masks", is_expected=is_chosen)
    source.guess("images", places(images))
    beside = [name for name in paired.values() if folder_of(name) == folder_of(images[0])]
    mask_places = f"files such as {beside[0]}" if beside else places(paired.values())
    source.guess("masks", mask_places or "none")
    return Pairing(images, paired, class_masks)


def _folders_beside_their_masks(files: list[str]) -> dict[str, str]:
    """Maps each folder such as bear_mask/ that lies beside a bear/ to that other folder."""
    folders = set(map(folder_of, files))
    stripped = {folder: _MASK_ENDING.sub("", folder) for folder in folders}
    return {x: other for x, other in stripped.items() if other not in (x, "") and other in folders}


def _as_if_beside_image(name: str, image_folders: dict[str, str]) -> str:
    folder = folder_of(name)
    return image_folders[folder] + name.removeprefix(folder) if folder in image_folders else name


def without_unmasked(
    source: Source, images: list[str], masked: set[str], is_partial: bool = False
) -> list[str]:
    """Returns the images to keep, when not all of them may have masks.

    A whole training split may lack masks, and is trained on. Another whole split that lacks them is
    left out. Videos may have masks on some frames alone. Otherwise an image without a mask is
    refused, unless the layout `is_partial`.
    """
    unmasked = [name for name in images if name not in masked]
    if not unmasked:
        return images
    split_of = dict(zip(images, naming.splits_in(images), strict=True))
    bare_splits = {split_of[name] for name in unmasked} - {split_of[name] for name in masked}
    bare_splits.discard(None)
    kept = set(masked)
    if "train" in bare_splits:
        kept |= {name for name in unmasked if split_of[name] == "train"}

    annotated = [name for name in images if split_of[name] not in bare_splits]
    lacking = [name for name in annotated if name not in masked]
    if lacking and not is_partial:
        require(
            _are_some_frames(annotated, masked),
            f"{source.root / lacking[0]}: has no mask, though other images do",
        )
        kept |= set(lacking)
        text = f"{len(lacking):,} of {len(annotated):,} frames have no mask"
        source.warn("some frames", f"{text}, and count in no score of masks")
    if dropped := [name for name in unmasked if name not in kept]:
        splits = brief(str(split_of[name]) for name in dropped if split_of[name] in bare_splits)
        source.leave_out(dropped, f"the {splits} images have no masks" if splits else "no mask")
    return [name for name in images if name in kept]


def _are_some_frames(images: list[str], masked: set[str]) -> bool:
    """Returns whether these are videos with masks every few frames,
    and not a set that lost some.
    """
    by_folder = defaultdict(list)
    for name in images:
        by_folder[folder_of(name)].append(name)

    for folder, frames in by_folder.items():
        places = [place for place, name in enumerate(frames) if name in masked]
        steps = {later - earlier for earlier, later in itertools.pairwise(places)}
        is_regular = len(places) > 2 and len(steps) == 1 and steps != {1}
        has_own_name = bool(folder) and not is_plain(folder.rpartition("/")[2])
        are_numbered = all(re.search(r"\d", name.rpartition("/")[2]) for name in frames)
        if not (places and are_numbered and (is_regular or has_own_name)):
            return False
    return len(masked) <= 2 / 3 * len(images)


def _images_and_masks(source: Source, roles: dict[str, Role]) -> tuple[list[str], list[str]]:
    """Sorts the files into images and masks.

    The options come first, and the names decide the rest.
    """
    files = source.images
    images = source.chosen("images", files)
    masks = source.chosen("masks", files)
    if masks is None:
        named_images = set(images or ())
        masks = [n for n in files if roles[n] in ("mask", "classes") and n not in named_images]
    if not images:
        images = [name for name in files if roles[name] == "image"]
    taken = set(masks)
    images = [name for name in images if name not in taken]
    require(images, f"data.root: {source.root} holds masks, such as {files[0]}, but no images")
    return images, masks


def role_by_name(path: str) -> Role:
    """Returns whether a file is an image or a mask, by the words of its path.

    The file's own name comes first, and then the nearest folder whose name has such a word.
    """
    *folders, file = (set(words(part)) for part in path.split("/"))
    for part in [file & naming.MASK_WORDS, *reversed(folders)]:
        if part & naming.MASK_WORDS:
            return "classes" if file.union(*folders) & naming.CLASS_WORDS else "mask"
        if part & naming.IMAGE_WORDS:
            break
    return "image"


def _roles(source: Source, keys: Keys) -> dict[str, Role]:
    """Says of each file whether it is an image or a mask.

    A word such as 'mask' or 'normal' may also name a class of photographs.

    So it counts only where an image of that name exists, or where it is beyond doubt.
    """
    files = source.images
    # A folder around them all tells nothing.
    shared = posixpath.commonprefix([f"/{folder_of(name)}/" for name in files]).rpartition("/")[0]
    if shared == "/":
        shared = ""
    paths = {name: stem(name)[len(shared) :] for name in files}
    roles = {name: role_by_name(path) for name, path in paths.items()}

    images = {name for name in files if roles[name] == "image"}
    passes = {name for name in images if naming.PASS_WORDS & set(words(paths[name]))}
    image_keys = {keys[name] for name in images - passes}
    for name in passes:
        if keys[name] in image_keys:
            roles[name] = "pass"
    image_keys |= {keys[name] for name in passes}

    paired = [name for name in files if roles[name] != "image" and keys[name] in image_keys]
    paired_folders = {folder_of(paths[name]) for name in paired}
    for name, path in paths.items():
        folder = folder_of(path)
        is_among_masks = folder in paired_folders and role_by_name(f"{folder}/") != "image"
        if not (keys[name] in image_keys or is_among_masks or _is_surely_mask(path)):
            roles[name] = "image"

    is_one_folder = all("/" not in path for path in paths.values())
    folder_name = folder_of(files[0]).rpartition("/")[2]
    if is_one_folder and "mask" not in roles.values() and _is_surely_mask(f"{folder_name}/"):
        return dict.fromkeys(files, "mask")
    return roles


def _key(name: str) -> tuple[str, ...]:
    *folders, file = stem(name).split("/")
    key: list[str] = []
    for folder in map(words, folders):
        if (naming.MASK_WORDS | naming.IMAGE_WORDS | naming.PASS_WORDS) & set(folder):
            key += [word for word in folder if word in SPLIT_WORDS or word.isdecimal()]
        else:
            key += folder
    return *key, "/", *(word for word in words(file) if word not in naming.ROLE_WORDS)


def _is_surely_mask(path: str) -> bool:
    *folders, file = path.split("/")
    if any(is_plain(folder) and role_by_name(f"{folder}/") != "image" for folder in folders):
        return True
    is_among_images = folders and naming.IMAGE_WORDS & set(words(folders[-1]))
    has_ending = len(words(file)) > 1 and words(file)[-1] in ("mask", "seg", "flat")
    return has_ending and not is_among_images


def _match(source: Source, images: list[str], masks: list[str], keys: Keys) -> dict[str, str]:
    if source.options.images is not None or source.options.masks is not None:
        keys = keys | _keys_without_markers(images, masks, keys)
    images_by_key = defaultdict(list)
    masks_by_key = defaultdict(list)
    for name in images:
        images_by_key[keys[name]].append(name)
    for name in masks:
        masks_by_key[keys[name]].append(name)

    for key, same_masks in masks_by_key.items():
        if key not in images_by_key:
            require(
                source.options.images is not None,
                f"{source.root / same_masks[0]}: this mask has no image; data.images and "
                "data.masks say which are which",
            )
            continue
        for kind, alike in (("masks", same_masks), ("images", images_by_key[key])):
            if len(alike) > 1:
                raise InputError(
                    f"{source.root / alike[0]} and {alike[1]}: two {kind} where one is expected; "
                    f"choose with data.{kind}"
                )
    paired = {name: masks_by_key[keys[name]][0] for name in images if keys[name] in masks_by_key}
    require(paired, f"data.masks: none is named like an image, as {masks[0]}")
    return paired


def _keys_without_markers(images: list[str], masks: list[str], keys: Keys) -> Keys:
    """Makes keys for folders and endings that the user named.

    A word that only the images have, or only the masks, tells them apart, and is no part of a key.
    """
    image_words = [set(keys[name]) for name in images]
    mask_words = [set(keys[name]) for name in masks]
    on_both_sides = set.union(*image_words) & set.union(*mask_words)
    markers = set.intersection(*image_words) | set.intersection(*mask_words)
    in_file_names = {word for name in images + masks for word in words(stem(name).split("/")[-1])}
    kept = on_both_sides | (in_file_names - markers)
    return {name: tuple(word for word in keys[name] if word in kept) for name in images + masks}
