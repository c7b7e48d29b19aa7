"""Reads every stored scene once, so that a bad file is named now and not hours into a run.

It stops at what looks wrong in files that can be read, unless the user has settled that.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from datamodules.discovery.names import brief, folder_of, words
from datamodules.leaks import LeakFinder, threads_for
from datamodules.readers.folder import CLASS_ADVICE
from datamodules.readers.images import NEARLY_BLACK
from datamodules.readers.masks import border, is_blurred
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.sample import Split

_MEASURED = 200  # scenes of each split
_FEW_TESTS = 50
# In COCO and DAVIS, 5% of the objects lie in separate pieces, and over 20% of COCO's classes.
_SCATTERED = 0.12


def survey(
    data: StoredData, leak_finder: LeakFinder, splits: Iterable[Split], is_whole: bool = True
) -> pd.DataFrame:
    """Adds to the data's warnings and doubts. Returns a row for each scene that was measured."""
    data.complete()
    jobs = []
    for split in splits:
        count = len(data.splits[split])
        measured = range(0, count, math.ceil(count / _MEASURED) or 1)
        jobs += [
            (split, index, index in measured) for index in (range(count) if is_whole else measured)
        ]

    def read(part: list[tuple[Split, int, bool]]) -> list[dict[str, Any]]:
        return [{"split": s, **_look(data.splits[s], i, flag, leak_finder)} for s, i, flag in part]

    pool = ThreadPoolExecutor(threads_for(data))
    try:
        parts = pool.map(read, (jobs[first : first + 64] for first in range(0, len(jobs), 64)))
        table = pd.DataFrame([row for part in parts for row in part])
    finally:
        pool.shutdown(cancel_futures=True)
    if table.empty:
        return table
    sample = table.dropna(subset="brightest")
    for kind, text in [*_on_size(data), *_on_resizing(sample)]:
        data.source.warn(kind, text)
    for option, text in [*_on_frames(table), *_on_images(sample), *_on_masks(sample)]:
        data.source.doubt(option, f"{data.options.origin}: {text}")
    return sample


def _look(
    scenes: StoredScenes, index: int, is_measured: bool, leak_finder: LeakFinder
) -> dict[str, Any]:
    item = scenes.item(index)
    scene = scenes.sized(item, index)
    leak_finder.notice(scenes.rows[index], item.image)
    row: dict[str, Any] = {"name": scenes.name(index), "frames": item.image.info.get("frames", 1)}
    if not is_measured:
        return row
    colours: list[Any] = item.image.getcolors(32) or []
    ground = np.ravel(max(colours)[1]) if colours else None
    row |= {"brightest": int(scene.image.max()), "is_flat": bool(colours)}
    row["is_dark_flat"] = ground is not None and not ground.any()
    if item.ids is None or scene.mask is None:
        return row
    edge = border(item.ids)
    record = scenes.data.records[scenes.rows[index]]
    knows_instances = scenes.data.reader_of(scenes.rows[index]).knows_instances(record)
    return row | {
        "objects_before": len(np.unique(item.ids[item.ids > 0])),
        "objects_after": len(np.unique(scene.mask[scene.mask > 0])),
        "on_border": np.unique(edge[edge > 0], return_counts=True)[1].max(initial=0) / len(edge),
        "scattered": 0 if knows_instances else _scattered_objects(scene.mask),
        "is_blurred": is_blurred(item.ids),
    }


def _scattered_objects(mask: NDArray[np.integer]) -> int:
    """Returns how many objects are in several large pieces,
    as all objects of one class would be.
    """
    count = 0
    for label in np.unique(mask[mask > 0]):
        pieces, _ = ndimage.label(mask == label, np.ones((3, 3)))
        areas = np.bincount(pieces.ravel())[1:]
        count += int((areas >= max(4, 0.2 * areas.sum())).sum() > 1)
    return count


Warnings = Iterator[tuple[str, str]]
"""Each has a kind and a text."""
Doubts = Iterator[tuple[str, str]]
"""Each has the option that settles it, and a text."""


def _on_size(data: StoredData) -> Warnings:
    tests = len(data.splits["test"])
    if 0 < tests < _FEW_TESTS:
        yield "few", f"the test split has only {tests} images, too few for its scores to mean much"


def _on_resizing(sample: pd.DataFrame) -> Warnings:
    if "objects_before" in sample:
        before = sample["objects_before"].sum()
        after = sample["objects_after"].sum()
        if after < 0.8 * before:
            yield "lost", f"resizing and cropping leave {after / before:.0%} of the objects"


def _on_frames(table: pd.DataFrame) -> Doubts:
    animated = table["name"][table["frames"] > 1]
    if len(animated):
        advice = "save each frame as a file, or name the files with data.images to take the first"
        yield "images", f"{brief(animated)} has several frames, and only one is read; {advice}"


def _on_images(sample: pd.DataFrame) -> Doubts:
    if (sample["brightest"] < NEARLY_BLACK).mean() > 0.9:
        text = f"the images are nearly black (at most {sample['brightest'].median():.0f} of 255)"
        advice = "if they are meant so, name them with data.images"
        yield "images", f"{text}, as masks or 12 bits in a 16-bit file would be; {advice}"
        return

    def kind_of(name: str) -> str:
        """Returns a key that is equal for files which share a folder and the
        words of their names.
        """
        letters = [word for word in words(name.rpartition("/")[2]) if not word.isdecimal()]
        return "/".join([folder_of(name), *letters])

    kinds = sample["name"].map(kind_of)
    for column in ("is_dark_flat", "is_flat"):
        shares = sample[column].astype(float).groupby(kinds).transform("mean")
        if (shares > 0.9).mean() >= 0.2 and (shares < 0.1).mean() >= 0.2:
            text = f"files such as {sample['name'][shares > 0.9].iloc[0]} look like masks"
            advice = "data.images and data.masks say which are which"
            yield "images", f"{text}, and are read as images; {advice}"


def _on_masks(sample: pd.DataFrame) -> Doubts:
    if "objects_before" not in sample:
        return
    sample = sample.dropna(subset="objects_before")
    if not sample["objects_before"].any():
        text = "the masks hold no objects at all"
        yield "background", f"{text}; say which values are none with data.background"
    if (sample["on_border"] > 0.3).mean() >= 0.8:
        text = "in most masks one object covers much of the border, as a floor or a wall would"
        yield (
            "background",
            f"{text}; list all values or layers that are no object in data.background",
        )

    are_blurred = sample["is_blurred"].astype(bool)
    scattered = sample["name"][sample["scattered"] > 0]
    is_often_scattered = sample["scattered"].sum() > _SCATTERED * sample["objects_after"].sum()
    if are_blurred.mean() > 0.25:
        text = f"masks such as that of {sample['name'][are_blurred].iloc[0]} look blurred"
        advice = "resize masks by nearest neighbour, or name them with data.masks if they are right"
        yield "masks", f"{text}, which makes objects of their edges; {advice}"
    elif len(scattered) > 2 and is_often_scattered:
        text = f"in masks such as that of {scattered.iloc[0]}, one value covers separate regions"
        yield "masks", f"{text}. If the values are classes, {CLASS_ADVICE}"
