"""Reads every stored scene once, so that a bad file is named now and not hours into a run.

It also warns of what looks wrong in files that can be read.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from datamodules.discovery.groups import original_of
from datamodules.discovery.names import brief, folder_of, words
from datamodules.readers.images import NEARLY_BLACK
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
        measured = range(0, count, math.ceil(count / _MEASURED) or 1)
        jobs += [
            (split, index, index in measured) for index in (range(count) if is_whole else measured)
        ]

    def read(part: list[tuple[Split, int, bool]]) -> list[dict[str, Any]]:
        return [{"split": s, **_look(data.splits[s], index, flag)} for s, index, flag in part]

    pool = ThreadPoolExecutor(min(8, usable_cores()))
    try:
        parts = pool.map(read, (jobs[first : first + 64] for first in range(0, len(jobs), 64)))
        table = pd.DataFrame([row for part in parts for row in part])
    finally:
        pool.shutdown(cancel_futures=True)
    if table.empty:
        return table
    sample = table.dropna(subset="brightest")
    warnings = [*_on_splits(data, table), *_on_images(sample), *_on_masks(sample)]
    warnings += _on_frames(table)
    if not data.reader.knows_instances:
        warnings += _on_classes(sample)
    for kind, text in warnings:
        data.reader.source.warn(kind, text)
    return sample


def _look(scenes: StoredScenes, index: int, is_measured: bool) -> dict[str, Any]:
    item = scenes.item(index)
    scene = scenes.sized(item, index)
    row: dict[str, Any] = {"name": scenes.name(index), "frames": item.image.info.get("frames", 1)}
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
        "is_in_pieces": _has_scattered_object(scene.mask),
        "blur": max(_blur(item.ids), _blur(item.ids.T)),
    }


def _has_scattered_object(mask: NDArray[np.integer]) -> bool:
    """Whether some object is in several large pieces, as the objects of one class would be."""
    for label in np.unique(mask[mask > 0]):
        pieces, _ = ndimage.label(mask == label, np.ones((3, 3)))
        areas = np.bincount(pieces.ravel())[1:]
        if (areas >= max(4, 0.2 * areas.sum())).sum() > 1:
            return True
    return False


def _blur(ids: NDArray[np.integer]) -> float:
    """The share of the steps along rows that lead at once to a third value."""
    a = ids[:, :-2]
    b = ids[:, 1:-1]
    c = ids[:, 2:]
    steps = (a != b) & (a >= 0) & (b >= 0)
    return float((steps & (b != c) & (a != c) & (c >= 0)).sum() / max(20, steps.sum()))


Warnings = Iterator[tuple[str, str]]
"""Each has a kind and a text."""


def _on_splits(data: StoredData, table: pd.DataFrame) -> Warnings:
    tests = len(data.splits["test"])
    if 0 < tests < _FEW_TESTS:
        yield "few", f"the test split has only {tests} images, too few for its scores to mean much"

    copies = table[table.groupby("digest")["split"].transform("nunique") > 1]
    if len(copies):
        same_image = copies[copies["digest"] == copies["digest"].iloc[0]]
        a, b, *_ = same_image.drop_duplicates("split").itertuples()
        example = f"{a.name} ({a.split}) and {b.name} ({b.split})"
        count = copies["digest"].nunique()
        yield "copies", f"{count:,} images are in two splits, such as {example}"

    reader = data.reader
    splits_by_source = defaultdict(set)
    for split, scenes in data.splits.items():
        for index in (index for owner, index in scenes.members if owner is reader):
            name = reader.names[index].rpartition("/")[2]
            if reader.videos:
                splits_by_source[reader.videos[index]].add(split)
            elif ".rf." in name:  # Roboflow's copies keep the name of their source
                splits_by_source[original_of(name)].add(split)
    if divided := [source for source, splits in splits_by_source.items() if len(splits) > 1]:
        yield "videos", f"frames or copies of {brief(divided)} are in two splits"


def _on_frames(table: pd.DataFrame) -> Warnings:
    animated = table["name"][table["frames"] > 1]
    if len(animated):
        yield "frames", f"only the first of several frames is read from {brief(animated)}"


def _on_images(sample: pd.DataFrame) -> Warnings:
    if (sample["brightest"] < NEARLY_BLACK).mean() > 0.9:
        text = f"the images are nearly black (at most {sample['brightest'].median():.0f} of 255)"
        yield "dark", f"{text}; are they masks, or saved with too small a range?"
        return

    def kind_of(name: str) -> str:
        """Files of one kind share a folder and the words of their names."""
        letters = [word for word in words(name.rpartition("/")[2]) if not word.isdecimal()]
        return "/".join([folder_of(name), *letters])

    kinds = sample["name"].map(kind_of)
    for column in ("is_dark_flat", "is_flat"):
        shares = sample[column].astype(float).groupby(kinds).transform("mean")
        if (shares > 0.9).mean() >= 0.2 and (shares < 0.1).mean() >= 0.2:
            text = f"files such as {sample['name'][shares > 0.9].iloc[0]} look like masks"
            advice = "data.images and data.masks say which are which"
            yield "masks", f"{text}, and are read as images; {advice}"


def _on_masks(sample: pd.DataFrame) -> Warnings:
    if "objects_before" not in sample:
        return
    sample = sample.dropna(subset="objects_before")
    before = sample["objects_before"].sum()
    after = sample["objects_after"].sum()
    if not before:
        yield "empty", "the masks hold no objects at all; see data.background and data.ignore"
    elif after < 0.8 * before:
        yield "lost", f"resizing and cropping leave {after / before:.0%} of the objects"
    if (sample["on_border"] > 0.3).mean() >= 0.8:
        text = "in most masks one object covers much of the border"
        advice = "if it is the background, or a floor or wall, add its value or layer"
        yield "ground", f"{text}; {advice} to data.background"
    is_blurred = sample["blur"] > 0.2
    if is_blurred.mean() > 0.25:
        text = f"masks such as that of {sample['name'][is_blurred].iloc[0]} look blurred"
        advice = "resize masks by nearest neighbour, and save them as PNG"
        yield "blur", f"{text}, which makes objects of their edges; {advice}"


def _on_classes(sample: pd.DataFrame) -> Warnings:
    if "is_in_pieces" not in sample:
        return
    sample = sample.dropna(subset="is_in_pieces")
    scattered = sample["name"][sample["is_in_pieces"].astype(bool)]
    if len(scattered) > 0.2 * len(sample):
        text = f"in masks such as that of {scattered.iloc[0]}, one value covers separate regions"
        yield "classes", f"{text}; if the values are classes, each class counts as one object"
