"""Which scenes are for training, validation and testing.

The data's own metadata comes first, then the user's options override it, and a split that is still
missing is held out by a hash.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from datamodules.discovery.groups import group_names
from datamodules.discovery.names import brief, matcher, splits_in
from datamodules.discovery.split_files import SceneIndex, find_listings, read_list
from datamodules.manifest import UNUSED, Record
from datamodules.readers.base import Reader
from datamodules.sample import SPLITS, Split
from datamodules.utils.errors import InputError, require
from datamodules.utils.random_streams import stable_hash

GroupNames = Callable[[list[int]], list[str]]
"""Takes some scenes, and names the group that each is held out with."""
Assignment = list[str]
"""The split of each scene. A scene of which nothing is said has '', and is for training."""

_HASH_RANGES: dict[Split, tuple[float, float]] = {"test": (0.0, 0.1), "val": (0.1, 0.125)}
_LIST_SUFFIXES = (".txt", ".lst", ".csv")


class Splitter:
    """Splits the records that `reader` listed. With `states_videos`, their videos are no guess."""

    def __init__(self, reader: Reader, records: list[Record], states_videos: bool) -> None:
        self.reader = reader
        self.source = reader.source
        self.records = records
        self.states_videos = states_videos
        self.names = list(map(reader.name_of, records))

    def split_up(self) -> list[Record]:
        """Returns all the records, each with a split or as unused."""
        by_data, listed_in = self.as_the_data_says()
        return self.held_out(self.with_options(by_data, listed_in), self.groups)

    def with_options(self, by_data: Assignment, listed_in: dict[Split, str]) -> Assignment:
        source = self.source
        by_options = self._as_the_options_say()
        assignment = self._overridden(by_data, by_options)
        if "val" in by_options and "test" not in (*assignment, *by_options):
            # The data's own validation split goes on serving as the test set.
            displaced = [i for i, split in enumerate(by_data) if split == "val"]
            if displaced and all(assignment[index] == UNUSED for index in displaced):
                assignment = self._overridden(assignment, {"test": set(displaced)})

        source.found.has_named_splits = any(assignment)
        unused = [self.names[index] for index, split in enumerate(assignment) if split == UNUSED]
        is_meant = bool(by_options) or not self.reader.names_tell
        source.leave_out(unused, "in no split", is_expected=is_meant)
        for split in SPLITS:
            own = (record for record, x in zip(self.records, assignment, strict=True) if x == split)
            places = listed_in.get(split) or brief(map(self.reader.place_of, own))
            source.guess(split, places or "all the rest")
        return assignment

    def as_the_data_says(self) -> tuple[Assignment, dict[Split, str]]:
        """Takes the format's own word, else its list files, else the names of folders and files.

        Also returns, for each split that is listed, where it is.
        """
        stated = [record.split for record in self.records]
        if all(stated) or not self.reader.names_tell:
            return stated, {}
        named = zip(stated, splits_in(self.names), strict=True)
        assignment = [by_format or by_name or "" for by_format, by_name in named]
        listings = find_listings(self.source)
        listed = {split: self._index.scenes_in(files) for split, files in listings.items()}
        places = {split: f"listed in {brief(x.file for x in listings[split])}" for split in listed}
        return self._overridden(assignment, listed), places

    def _as_the_options_say(self) -> dict[Split, set[int]]:
        """Returns the scenes that the options put in each split.

        A pattern yields to those of later splits, so that `train: *` means all the rest.
        """
        stated: dict[Split, set[int]] = {}
        for split in reversed(SPLITS):
            patterns = getattr(self.source.options, split)
            if patterns is None:
                continue
            scenes = set().union(*(self._scenes_named(split, pattern) for pattern in patterns))
            if not any(pattern.lower().endswith(_LIST_SUFFIXES) for pattern in patterns):
                scenes = scenes.difference(*stated.values())
            stated[split] = scenes
        return {split: stated[split] for split in SPLITS if split in stated}

    @cached_property
    def _index(self) -> SceneIndex:
        return SceneIndex(self.source, self.names)

    def _scenes_named(self, split: Split, given: str) -> set[int]:
        source = self.source
        pattern = source.relative(given)
        if pattern.lower().endswith(_LIST_SUFFIXES):
            scenes = self._index.scenes_in([read_list(source, pattern)])
            require(scenes, f"data.{split}: {given} lists no image")
            return scenes

        matches = matcher([pattern]).match
        origins = [self.reader.origin_of(x) or self.reader.name_of(x) for x in self.records]
        named = {x for x in set(origins) if matches(x) or x.endswith(f"/{pattern.strip('/')}")}
        scenes = {i for i, name in enumerate(self.names) if origins[i] in named or matches(name)}
        require(scenes, f"data.{split}: {given} matches no image below {source.root}")
        return scenes

    def _overridden(self, before: Assignment, named: dict[Split, set[int]]) -> Assignment:
        """Lays the named splits over the earlier ones.

        A split that is named holds just those scenes. What it held before is unused.
        """
        after = [UNUSED if (split or "train") in named else split for split in before]
        owners: dict[int, Split] = {}
        for split, scenes in named.items():
            for index in scenes:
                if owners.setdefault(index, split) != split:
                    name = self.names[index]
                    raise InputError(f"{name} is listed for {owners[index]} and for {split}")
                after[index] = split
        return after

    def groups(self, scenes: list[int]) -> list[str]:
        records = [self.records[index] for index in scenes]
        stated = list(filter(None, map(self.reader.group_of, records)))
        if stated and self.source.options.group_by != "folder":
            return stated
        return group_names(self.source, records, self.states_videos)

    def held_out(self, assignment: Assignment, groups: GroupNames) -> list[Record]:
        """Makes the missing splits from a hash of each group's name, so adding files moves none.

        Without a test split, a validation split serves as one, as the benchmarks use it.
        """
        source = self.source
        splits = [split or "train" for split in assignment]
        members = {split: [i for i, own in enumerate(splits) if own == split] for split in SPLITS}
        if members["val"] and not members["test"] and source.options.val is None:
            members |= {"test": members["val"], "val": []}
            place = source.found.guesses.get("val")
            source.guess("test", ", ".join(filter(None, ["its validation split", place])))

        pool = members["train"]
        missing = [split for split in _HASH_RANGES if not members[split]]
        group_of = dict(zip(pool, groups(pool), strict=True)) if missing and pool else {}
        hashes = {index: stable_hash("split", name) / 2**63 for index, name in group_of.items()}
        if source.options.protocol == "voc":  # no image of trainaug that lacks a mask is held out
            hashes |= {index: 1.0 for index in hashes if not self.records[index].masks}
        for split in missing:
            if len({hashes[index] for index in pool}) < 2:
                source.guess(split, "none")
                continue
            low, high = _HASH_RANGES[split]
            held_out = [index for index in pool if low <= hashes[index] < high]
            if len(held_out) in (0, len(pool)):  # with a handful; then the lowest group is taken
                lowest = min(hashes[index] for index in pool)
                held_out = [index for index in pool if hashes[index] == lowest]
            members[split] = held_out
            pool = sorted(set(pool) - set(held_out))
            source.guess(split, f"{high - low:.1%} held out by name")

        val = self._first_of_val(members["val"], group_of)
        beyond = sorted(set(members["val"]) - set(val))
        if source.options.protocol and "val" in missing:  # published runs train on all of them
            pool = sorted(pool + beyond)
        else:
            names = [self.names[index] for index in beyond]
            source.leave_out(names, "beyond data.val_scenes", is_expected=True)
        members |= {"train": pool, "val": val}
        split_of: dict[int, str] = {i: split for split in SPLITS for i in members[split]}
        records = list(self.records)
        for index, record in enumerate(records):
            if record.split != split_of.get(index, UNUSED):
                records[index] = record._replace(split=split_of.get(index, UNUSED))
        return records

    def _first_of_val(self, scenes: list[int], group_of: dict[int, str]) -> list[int]:
        """Keeps `data.val_scenes` of them, chosen by a hash. Of clips, it counts whole videos."""
        options = self.source.options

        def rank(index: int) -> int:
            name = group_of.get(index, self.names[index])
            if options.frames > 1:
                name = self.reader.group_of(self.records[index]) or self.records[index].video
            return stable_hash("val", name)

        ranked = sorted(scenes, key=rank)
        kept = options.val_scenes
        if options.frames > 1:
            kept = sum(list(Counter(map(rank, ranked)).values())[:kept])
        return sorted(ranked[:kept])
