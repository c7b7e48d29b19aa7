"""Which scenes are for training, validation and testing.

The data's own metadata comes first, then the user's options override it, and a split that is still
missing is held out by a hash.
"""

from collections import Counter
from typing import Literal

from datamodules.discovery.groups import group_names
from datamodules.discovery.names import brief, matcher, splits_in
from datamodules.discovery.split_files import SceneIndex, find_listings, read_list
from datamodules.readers.base import Reader
from datamodules.sample import SPLITS, Split
from datamodules.utils.draws import stable_hash
from datamodules.utils.errors import InputError, require

Members = dict[Split, list[int]]
Assignment = list[Split | Literal["unused"] | None]
"""The split of each scene. A scene of which nothing is said is for training."""

_HASH_RANGES: dict[Split, tuple[float, float]] = {"test": (0.0, 0.1), "val": (0.1, 0.125)}
_LIST_SUFFIXES = (".txt", ".lst", ".csv")


def split_up(reader: Reader) -> Members:
    source = reader.source
    by_data, listed_in = _as_the_data_says(reader)
    by_options = _as_the_options_say(reader)
    assignment = _overridden(by_data, by_options, reader)
    if source.has_newest_rules and "val" in by_options and "test" not in (*assignment, *by_options):
        # The data's own validation split goes on serving as the test set.
        displaced = [i for i, split in enumerate(by_data) if split == "val"]
        if displaced and all(assignment[index] == "unused" for index in displaced):
            assignment = _overridden(assignment, {"test": set(displaced)}, reader)

    source.found.has_named_splits = any(assignment)
    unused = [
        name for name, split in zip(reader.names, assignment, strict=True) if split == "unused"
    ]
    source.leave_out(unused, "in no split", is_expected=bool(by_options))
    members = {split: [i for i, own in enumerate(assignment) if own == split] for split in SPLITS}
    for split, scenes in members.items():
        places = brief(reader.place_of(index) for index in scenes)
        source.guess(split, listed_in.get(split) or places or "all the rest")
    members["train"] = [i for i, split in enumerate(assignment) if split in ("train", None)]
    return hold_out(reader, members, _groups(reader, members["train"]))


def _as_the_data_says(reader: Reader) -> tuple[Assignment, dict[Split, str]]:
    """Takes the format's own word, else its list files, else the names of its folders and files.

    Also returns, for each split that is listed, where it is.
    """
    stated: Assignment = list(reader.given_splits) or [None] * len(reader.names)
    if all(stated) or reader.groups:
        return stated, {}
    named = zip(stated, splits_in(reader.names), strict=True)
    assignment: Assignment = [by_format or by_name for by_format, by_name in named]
    listings = find_listings(reader.source)
    if not listings:
        return assignment, {}
    index = SceneIndex(reader.source, reader.names)
    listed = {split: index.scenes_in(files) for split, files in listings.items()}
    places = {split: f"listed in {brief(x.file for x in listings[split])}" for split in listings}
    return _overridden(assignment, listed, reader), places


def _as_the_options_say(reader: Reader) -> dict[Split, set[int]]:
    """A pattern yields to those of later splits, so that `train: *` means all the rest."""
    stated: dict[Split, set[int]] = {}
    for split in reversed(SPLITS):
        patterns = getattr(reader.source.options, split)
        if patterns is None:
            continue
        scenes = set().union(*(_scenes_named(reader, split, pattern) for pattern in patterns))
        if not any(pattern.lower().endswith(_LIST_SUFFIXES) for pattern in patterns):
            scenes = scenes.difference(*stated.values())
        stated[split] = scenes
    return {split: stated[split] for split in SPLITS if split in stated}


def _scenes_named(reader: Reader, split: Split, given: str) -> set[int]:
    source = reader.source
    pattern = source.relative(given)
    if pattern.lower().endswith(_LIST_SUFFIXES):
        scenes = SceneIndex(source, reader.names).scenes_in([read_list(source, pattern)])
        require(scenes, f"data.{split}: {given} lists no image")
        return scenes
    matches = matcher([pattern]).match
    origins = reader.origins or reader.names
    named = {x for x in set(origins) if matches(x) or x.endswith(f"/{pattern.strip('/')}")}
    scenes = {i for i, name in enumerate(reader.names) if origins[i] in named or matches(name)}
    require(scenes, f"data.{split}: {given} matches no image below {reader.root}")
    return scenes


def _overridden(before: Assignment, named: dict[Split, set[int]], reader: Reader) -> Assignment:
    """A split that is named holds just those scenes. What it held before is unused."""
    after: Assignment = ["unused" if (split or "train") in named else split for split in before]
    owners: dict[int, Split] = {}
    for split, scenes in named.items():
        for index in scenes:
            if owners.setdefault(index, split) != split:
                name = reader.names[index]
                raise InputError(f"{name} is listed for {owners[index]} and for {split}")
            after[index] = split
    return after


def _groups(reader: Reader, scenes: list[int]) -> dict[int, str]:
    if reader.groups and reader.source.options.group_by != "folder":
        return {index: reader.groups[index] for index in scenes}
    names = [reader.names[index] for index in scenes]
    videos = [reader.videos[index] for index in scenes] if reader.videos else []
    return dict(zip(scenes, group_names(reader.source, names, videos), strict=True))


def hold_out(reader: Reader, members: Members, groups: dict[int, str]) -> Members:
    """Makes the missing splits from a hash of each group's name, so that adding files moves none.

    Without a test split, a validation split serves as one, as the benchmarks use it.
    """
    source = reader.source
    if members["val"] and not members["test"] and source.options.val is None:
        members["test"] = members["val"]
        members["val"] = []
        place = source.found.guesses.get("val")
        source.guess("test", f"its validation split, {place}" if place else "its validation split")

    pool = members["train"]
    hashes = {index: stable_hash("split", groups[index]) / 2**63 for index in pool}
    for split, (low, high) in _HASH_RANGES.items():
        if members[split]:
            continue
        if len({hashes[index] for index in pool}) < 2:
            source.guess(split, "none")
            continue
        held_out = [index for index in pool if low <= hashes[index] < high]
        takes_all = len(held_out) == len(pool) and source.options.rules > 1
        if not held_out or takes_all:  # with a handful of images; then the lowest group is taken
            lowest = min(hashes[index] for index in pool)
            held_out = [index for index in pool if hashes[index] == lowest]
        members[split] = held_out
        pool = sorted(set(pool) - set(held_out))
        source.guess(split, f"{high - low:.1%} held out by name")

    def rank(index: int) -> int:
        if source.options.frames > 1:
            return stable_hash("val", reader.video_of(index))
        return stable_hash("val", groups.get(index, reader.names[index]))

    ranked = sorted(members["val"], key=rank)
    kept = source.options.val_scenes
    if source.options.frames > 1:  # then it counts whole videos
        kept = sum(list(Counter(map(rank, ranked)).values())[:kept])
    beyond = [reader.names[index] for index in ranked[kept:]]
    source.leave_out(beyond, "beyond data.val_scenes", is_expected=True)
    return members | {"train": pool, "val": sorted(ranked[:kept])}
