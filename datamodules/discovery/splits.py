"""Which scenes are for training, validation and testing: as stated, as named, or held out."""

import posixpath
import re
from collections import Counter, defaultdict
from pathlib import Path

from datamodules.discovery import names as naming
from datamodules.discovery.names import brief, folder_of, matcher, stem
from datamodules.readers.base import Reader
from datamodules.sample import SPLITS, Split
from datamodules.utils.draws import stable_hash
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_text

Members = dict[Split, list[int]]
_LIST = re.compile(r"(?:(.*)/)?(train|val|valid|validation|test)(?:_?(?:list|files|ids))?\.txt")
_OTHER_LISTS = re.compile(r"(^|/)(labels|imagesets/(main|layout|action))/")
_HELD_OUT: dict[Split, tuple[float, float]] = {"test": (0.0, 0.1), "val": (0.1, 0.125)}


def split_up(layout: Reader) -> Members:
    source, count = layout.source, len(layout.names)
    given: list[str | None] = list(layout.given_splits) or [None] * count
    if not all(given) and not layout.lots:
        given = [a or b for a, b in zip(given, naming.splits_in(layout.names), strict=True)]
    origins = dict.fromkeys(SPLITS, "")
    if not layout.given_splits or not all(given):
        lists = _found_lists(layout)
        given = _overridden(
            given, {s: _listed(layout, files) for s, files in lists.items()}, layout
        )
        origins |= {split: f"listed in {brief(files)}" for split, files in lists.items()}
    stated = {s: _stated(layout, s) for s in SPLITS if getattr(source.options, s) is not None}
    for split in SPLITS[::-1]:  # so that `train: *` means all the rest
        later = [stated[other] for other in SPLITS[SPLITS.index(split) + 1 :] if other in stated]
        if split in stated and not any(
            p.lower().endswith(".txt") for p in getattr(source.options, split)
        ):
            stated[split] = stated[split].difference(*later)
    given = _overridden(given, stated, layout)
    members = {s: [at for at in range(count) if given[at] == s] for s in SPLITS}
    source.leave_out(
        (n for n, s in zip(layout.names, given, strict=True) if s == "none"), "in no split"
    )
    for split, own in members.items():
        places = (
            layout.origins[at] if layout.origins else f"{folder_of(layout.names[at]) or '.'}/"
            for at in own
        )
        source.guess(split, origins[split] or brief(places) or "all the rest")
    members["train"] = sorted(members["train"] + [at for at in range(count) if given[at] is None])
    return hold_out(layout, members, _lots(layout, members["train"]))


def hold_out(layout: Reader, members: Members, lots: dict[int, str]) -> Members:
    """Makes the missing splits from a hash of each lot, so that adding files moves no other.

    Without a test split, a validation split serves as one, as the benchmarks use it.
    """
    source, pool = layout.source, members["train"]
    if members["val"] and not members["test"] and source.options.val is None:
        members["test"], members["val"] = members["val"], []
        source.guess(
            "test", f"its validation split, {source.found.guesses.get('val', '')}".strip(", ")
        )
    drawn = {at: stable_hash("split", lots[at]) / 2**63 for at in pool}
    for split, (low, high) in _HELD_OUT.items():
        if members[split]:
            continue
        if len({drawn[at] for at in pool}) < 2:
            source.guess(split, "none")
            continue
        # A handful of images may draw no such lot; then the lowest one is taken.
        taken = [at for at in pool if low <= drawn[at] < high]
        lowest = min(drawn[at] for at in pool)
        is_usable = 0 < len(taken) < len(pool) or (taken and source.options.rules == 1)
        members[split] = taken if is_usable else [at for at in pool if drawn[at] == lowest]
        pool = sorted(set(pool) - set(members[split]))
        source.guess(split, f"{high - low:.1%} held out by name")
    by_lot = sorted(
        members["val"], key=lambda at: stable_hash("val", lots.get(at, layout.names[at]))
    )
    return members | {"train": pool, "val": sorted(by_lot[: source.options.val_scenes])}


def _overridden(
    given: list[str | None], named: dict[Split, set[int]], layout: Reader
) -> list[str | None]:
    """A split that is named holds just that. What it held before is in none."""
    found = ["none" if (split or "train") in named else split for split in given]
    owners: dict[int, Split] = {}
    for split, members in named.items():
        for at in members:
            if owners.setdefault(at, split) != split:
                raise InputError(f"{layout.names[at]} is listed for {owners[at]} and for {split}")
            found[at] = split
    return found


def _found_lists(layout: Reader) -> dict[Split, list[str]]:
    """train.txt and its like: VOC's for segmentation, or else the nearest to the top."""
    ranked = defaultdict(list)
    for name in layout.source.files:
        if (match := _LIST.fullmatch(name.lower())) and not _OTHER_LISTS.search(name.lower()):
            rank = -1 if (match[1] or "").endswith("segmentation") else name.count("/")
            ranked[rank].append((name, match[2]))
    found: dict[Split, list[str]] = {}
    for name, word in ranked[min(ranked)] if ranked and not layout.lots else []:
        if getattr(layout.source.options, split := naming.SPLIT_WORDS[word]) is None:
            found.setdefault(split, []).append(name)
    return found


def _listed(layout: Reader, files: list[str]) -> set[int]:
    """A line names an image by the end of its path, with or without extension, or a video."""
    if not files:
        return set()
    by_end, by_folder = defaultdict(list), defaultdict(list)
    for at, name in enumerate([*layout.names, *layout.source.found.left_out]):
        parts = stem(name).lower().split("/")
        for first in range(len(parts)):
            by_end["/".join(parts[first:])].append((at, name))
            by_folder["/".join(parts[first:-1])].append(at)
    found: set[int] = set()
    for file in files:
        path = layout.root / file
        for line in filter(None, map(str.strip, read_text(path, 2**27).splitlines())):
            entries = [line.strip('"'), re.split(r"[\s,;]+", line)[0]]  # a label may follow it
            entries = [
                posixpath.normpath(e.replace("\\", "/").lower()).lstrip("/") for e in entries
            ]
            entries = [form for entry in entries for form in (entry, stem(entry))]
            if videos := next(
                (by_folder[e] for e in entries if e in by_folder and e not in by_end), None
            ):
                found.update(videos)
            elif not line.startswith("#"):
                found.add(_named(entries, by_end, len(layout.names), file, f"{path}: names {line}"))
    return {at for at in found if at < len(layout.names)}


def _named(
    entries: list[str], by_end: dict[str, list[tuple[int, str]]], scenes: int, file: str, where: str
) -> int:
    options = next((by_end[entry] for entry in entries if entry in by_end), [])
    parts = entries[1].split("/")
    for first in range(1, len(parts)):  # from another machine: the rest must be a whole path
        end = "/".join(parts[first:])
        options = options or [
            (at, name)
            for at, name in by_end.get(end, [])
            if all(map(naming.is_plain, name.split("/")[: -end.count("/") - 1]))
        ]
    require(options, f"{where}, which is missing")
    options = [option for option in options if option[0] < scenes] or options[:1]
    if len(options) > 1:
        split, home = naming.named_split([Path(file).stem]), file.split("/")[0]
        for fits in (
            lambda name: name.lower() in entries or stem(name).lower() in entries,
            lambda name: name.split("/")[0] == home,
            lambda name: naming.named_split(name.split("/")[:-1]) == split,
        ):
            options = [(at, name) for at, name in options if fits(name)] or options
    require(len(options) == 1, f"{where}, which could be {' or '.join(n for _, n in options[:2])}")
    return options[0][0]


def _stated(layout: Reader, split: Split) -> set[int]:
    found: set[int] = set()
    for given in getattr(layout.source.options, split):
        pattern = layout.source.relative(given)
        if pattern.lower().endswith(".txt"):
            found |= (listed := _listed(layout, [pattern]))
            require(listed, f"data.{split}: {given} lists no image")
            continue
        fits, origins = matcher([pattern]).match, layout.origins or layout.names
        known = {o for o in set(origins) if fits(o) or o.endswith(f"/{pattern.strip('/')}")}
        own = {at for at, name in enumerate(layout.names) if origins[at] in known or fits(name)}
        require(own, f"data.{split}: {given} matches no image below {layout.root}")
        found |= own
    return found


def _lots(layout: Reader, pool: list[int]) -> dict[int, str]:
    """What is hashed: a video, or else the path less the folders that say nothing of the image,
    so that it is the same from whichever level the data is opened.
    """
    source, names = layout.source, [layout.names[at] for at in pool]
    if layout.lots and source.options.group_by != "folder":
        return {at: layout.lots[at] for at in pool}
    cut = [
        [*(f for f in n.split("/")[:-1] if not naming.is_plain(f)), n.rpartition("/")[2]]
        for n in names
    ]
    shared = len(posixpath.commonprefix([parts[:-1] for parts in cut] or [[]]))  # type: ignore[arg-type]
    paths, mode = ["/".join(parts[shared:]) for parts in cut], source.options.group_by
    if mode == "folder":
        paths = list(map(folder_of, paths))
        require(len(set(paths)) > 1, "data.group_by: all training images are in one folder")
    elif mode == "auto":
        videos = _videos(paths)
        if layout.videos:
            are_folders = all(layout.videos[at] == folder_of(layout.names[at]) for at in pool)
            videos = [
                folder_of(p) if are_folders else layout.videos[at]
                for at, p in zip(pool, paths, strict=True)
            ]
        if 1 < len(set(videos)) < len(paths):
            source.guess("group_by", f"{len(set(videos)):,} videos, each kept in one split")
            paths = videos
        else:
            source.guess("group_by", "image")
    return dict(zip(pool, paths, strict=True))


def _videos(paths: list[str]) -> list[str]:
    """Frames are called so, or have like numbers in many folders. Classes are not numbered."""
    called = [re.fullmatch(r"(.+?)[_/ -]*frame[_ -]?\d+\D*", path, re.IGNORECASE) for path in paths]
    if all(called):
        return [match[1] for match in called if match]
    files, folders = Counter(p.rpartition("/")[2] for p in paths), list(map(folder_of, paths))
    recur = sum(count for count in files.values() if count > 1) > len(paths) / 2
    is_padded = all(re.search(r"(?<!\d)\d{3,}", name) for name in files)
    is_numbered = all(re.search(r"\d|vid|seq|clip", folder.lower()) for folder in set(folders))
    return folders if recur and (is_padded or is_numbered) else paths
