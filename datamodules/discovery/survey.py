"""Reads every scene once: a bad file is named now and not hours into a run, and so is what looks
wrong in files that can be read.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.discovery.names import brief, folder_of, words
from datamodules.readers.masks import border
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.sample import Split
from datamodules.utils.cores import usable_cores

_MEASURED = 200  # scenes of each split
_FEW_TESTS = 50


def survey(data: StoredData, splits: Iterable[Split], is_whole: bool = True) -> pd.DataFrame:
    """Adds to the data's warnings. Returns a row for each scene that was measured."""
    jobs = []
    for split in splits:
        count = len(data.splits[split])
        measured = range(0, count, -(-count // _MEASURED) or 1)
        jobs += [(split, at, at in measured) for at in (range(count) if is_whole else measured)]

    def read(part: list[tuple[Split, int, bool]]) -> list[dict[str, Any]]:
        return [{"split": s, **_look(data.splits[s], at, flag)} for s, at, flag in part]

    pool = ThreadPoolExecutor(min(8, usable_cores()))
    try:
        parts = pool.map(read, (jobs[first : first + 64] for first in range(0, len(jobs), 64)))
        table = pd.DataFrame([row for part in parts for row in part])
    finally:
        pool.shutdown(cancel_futures=True)
    if table.empty:
        return table
    sample = table.dropna(subset="brightest")
    for kind, text in (*_on_splits(data, table), *_on_images(sample), *_on_masks(sample)):
        data.layout.source.warn(kind, text)
    return sample


def _look(scenes: StoredScenes, index: int, is_measured: bool) -> dict[str, Any]:
    scene = scenes.sized(item := scenes.item(index), index)
    row: dict[str, Any] = {"name": scenes.name(index)}
    row["digest"] = hashlib.sha256(scene.image.tobytes()).digest()
    if not is_measured:
        return row
    colours: list[Any] = item.image.getcolors(32) or []
    ground = np.ravel(max(colours)[1]) if colours else None
    row |= {"brightest": int(scene.image.max()), "is_flat": bool(colours)}
    row["is_dark_flat"] = ground is not None and not ground.any()
    if item.ids is None or scene.mask is None:
        return row
    edge = border(item.ids)
    return row | {
        "objects_before": len(np.unique(item.ids[item.ids > 0])),
        "objects_after": len(np.unique(scene.mask[scene.mask > 0])),
        "on_border": np.unique(edge[edge > 0], return_counts=True)[1].max(initial=0) / len(edge),
        "blur": max(_blur(item.ids), _blur(item.ids.T)),
    }


def _blur(ids: NDArray[np.integer]) -> float:
    """The share of the steps along rows that lead at once to a third value."""
    a, b, c = ids[:, :-2], ids[:, 1:-1], ids[:, 2:]
    steps = (a != b) & (a >= 0) & (b >= 0)
    return float((steps & (b != c) & (a != c) & (c >= 0)).sum() / max(20, steps.sum()))


def _on_splits(data: StoredData, table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    if 0 < (tests := len(data.splits["test"])) < _FEW_TESTS:
        yield "few", f"the test split has only {tests} images, too few for its scores to mean much"
    copies = table[table.groupby("digest")["split"].transform("nunique") > 1]
    if len(copies):
        a, b, *_ = (
            copies[copies["digest"] == copies["digest"].iloc[0]]
            .drop_duplicates("split")
            .itertuples()
        )
        yield (
            "copies",
            (
                f"{copies['digest'].nunique():,} images are in two splits, such as "
                f"{a.name} ({a.split}) and {b.name} ({b.split})"
            ),
        )
    if videos := data.layout.videos:
        homes = defaultdict(set)
        for split, scenes in data.splits.items():
            for at in (at for layout, at in scenes.members if layout is data.layout):
                homes[videos[at]].add(split)
        if cut := [video for video, own in homes.items() if len(own) > 1]:
            yield "videos", f"frames of {brief(cut)} are in two splits"


def _on_images(sample: pd.DataFrame) -> Iterator[tuple[str, str]]:
    if (sample["brightest"] < 32).mean() > 0.9:
        yield (
            "dark",
            (
                f"the images are nearly black (at most {sample['brightest'].median():.0f} of "
                "255); are they masks, or saved with too small a range?"
            ),
        )
        return
    # Files of one kind share a folder, or the words of their names.
    kinds = [
        (folder_of(name), *(w for w in words(name.rpartition("/")[2]) if not w.isdecimal()))
        for name in sample["name"]
    ]
    for column in ("is_dark_flat", "is_flat"):
        shares = (
            sample[column]
            .astype(float)
            .groupby(pd.factorize(pd.Series(kinds))[0])
            .transform("mean")
        )
        if (shares > 0.9).mean() >= 0.2 and (shares < 0.1).mean() >= 0.2:
            yield (
                "masks",
                (
                    f"files such as {sample['name'][shares > 0.9].iloc[0]} look like masks, and "
                    "are read as images; data.images and data.masks say which are which"
                ),
            )


def _on_masks(sample: pd.DataFrame) -> Iterator[tuple[str, str]]:
    if "objects_before" not in sample:
        return
    sample = sample.dropna(subset="objects_before")
    before, after = sample["objects_before"].sum(), sample["objects_after"].sum()
    if not before:
        yield "empty", "the masks hold no objects at all; see data.background and data.ignore"
    elif after < 0.8 * before:
        yield "lost", f"resizing and cropping leave {after / before:.0%} of the objects"
    if (sample["on_border"] > 0.3).mean() >= 0.8:
        yield (
            "ground",
            (
                "in most masks one object covers much of the border; if it is the background, or a "
                "floor or wall, add its value or layer to data.background"
            ),
        )
    if (blurred := sample["blur"] > 0.2).mean() > 0.25:
        yield (
            "blur",
            (
                f"masks such as that of {sample['name'][blurred].iloc[0]} look blurred, which "
                "makes objects of their edges; resize masks by nearest neighbour, and save them "
                "as PNG"
            ),
        )
