"""Properties: does one slot hold an object's colour, shape, size and place?"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from datamodules.options import DataOptions
from datamodules.sample import SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.backbones.hooked import SLOTS, Hooked
from probing.features.objects import SlotScenes, read_slots
from probing.measures.behaviour import standardised
from probing.measures.properties import Objects, Property, Score, matched, property_scores
from probing.measures.verdicts import NEEDS_NO_BINDING, above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, bars, models
from probing.plotting.words import listed, tested_models
from probing.result import Row, Units
from probing.tasks.base import Logged, Subject, Task, quiet

HEADS = ("linear", "mlp")
_MOST_COLOURS = 32  # beyond this, a colour is three numbers and not a class
_WITH_MASKS = "_with_masks"


class FixedGrid(nn.Module):
    """A rival that knows no objects: its slots are fixed squares, which hold their mean colours."""

    def __init__(self, across: int) -> None:
        super().__init__()
        self.across = across

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the slots and their masks."""
        bands = torch.arange(images.shape[2]) * self.across // images.shape[2]
        masks = F.one_hot(self.across * bands[:, None] + bands).movedim(2, 0).float()
        sums = images.flatten(2) @ masks.flatten(1).T
        slots = (sums / masks.sum((1, 2))).mT
        return {"slots": slots, "masks": masks.expand(len(images), -1, -1, -1)}


class PropertyTask(Task):
    """Trains a head to read each object's properties from its slot."""

    table = "properties"
    title = "Properties: what does a slot hold of its object?"
    caption = (
        "Accuracy for a class, and R² for numbers, of a head that all slots share. Higher is "
        "better, and a slot that binds has its bar above the dash, which is the score of another "
        "object's slot, of a constant guess or of a fixed grid of mean colours, whichever is best. "
        "Matching by loss flatters them all. A row that ends in "
        "_with_masks also gives the head the centre and the size of each slot's mask, so it says "
        "nothing of binding."
    )
    score = ("score", "ci_low", "ci_high")
    score_name = "accuracy or R²"
    conditions = ("property",)
    reads = "scenes"

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        self.root = files.scenes

    def check(self, backbone: Backbone) -> None:
        side = backbone.scene_size or self.canvas.side
        backbone.slots_and_masks(torch.zeros(2, 3, side, side))

    def measure(self, subject: Subject) -> list[Row]:
        """Returns one model's rows.

        A model of ours gets scenes of the size that it was trained at.
        """
        count = self.options.property_scenes
        side = subject.backbone.scene_size or self.canvas.side
        if self.root:
            options = DataOptions(root=str(self.root), image_size=side)
        else:
            options = DataOptions(
                image_size=side,
                colours=list(self.canvas.colours),
                shapes=list(self.canvas.shapes),
                seed=self.canvas.seed,
                train_scenes=count,
                val_scenes=count // 10,
                test_scenes=count // 5,
            )
        data = SceneDataModule(options)
        data.inspect(is_whole=False)
        data.leave_out_leaks()
        sizes = {"train": count, "val": count // 10, "test": count // 5}
        return property_rows(subject, data, sizes)

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        def draw(title: str, rows: pd.DataFrame, axis: Any) -> None:
            rival = rows.filter(["unbound", "grid"]).max(axis=1)
            rival = rival.where(rows["p"].notna()).clip(lower=-0.09)
            bars(axis, rows.assign(rival=rival), "property", "score", "rival", dash_label="")
            axis.set(title=title, ylim=(-0.1, 1.02))

        return [
            partial(draw, f"properties: {head}, by {matching}", rows)
            for (head, matching), rows in table.groupby(["head", "matching"], sort=False)
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in tested_models(table[(table["head"] == "linear") & table["p"].notna()]):
            rows = rows[rows["matching"] == rows["matching"].iloc[0]]
            held = rows[rows["binds"]]
            lacking = rows.loc[~rows["binds"], "property"]
            shown = (held if len(held) else rows).iloc[0]
            score = (
                f"{shown['metric']} {shown['score']:z.2f} for {shown['property']}, against "
                f"{shown['unbound']:z.2f} without binding and {shown['grid']:z.2f} for a fixed grid"
            )
            slot = f"A slot of {name}"
            if held.empty:
                yield f"{slot} is not shown to hold its own object's properties ({score})."
                continue
            limit = f" That is not shown for its {listed(lacking)}." if len(lacking) else ""
            yield f"{slot} holds its own object's {listed(held['property'])} ({score}).{limit}"

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table[table["head"] == "linear"]):
            matching = rows["matching"].iloc[0]
            scores = ", ".join(
                f"{row.property} with {row.metric} {row.score:z.2f} (constant {row.constant:z.2f})"
                for row in rows[rows["matching"] == matching].itertuples()
            )
            yield f"{name}: matched by {matching}, a linear head reads {scores}."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/{row.property}_{row.head}_{row.matching}", row.score


def property_rows(
    subject: Subject, data: SceneDataModule, sizes: Mapping[str, int], is_brief: bool = False
) -> list[Row]:
    """Trains the property heads, and returns their rows.

    `sizes` has the most scenes of each split. A brief run has the first head and matching.
    """
    name = subject.backbone.name
    scenes = _read(subject, data, sizes)
    properties, targets = _encoded(scenes)
    matchings = _matchings(scenes, targets)
    if "mask" not in matchings:
        subject.notes.append(f"{name} gives no masks for its slots, so they are matched by loss.")
    if not is_brief:
        across = max(3, math.ceil(math.sqrt(scenes["test"].slots.shape[1])))
        grid = Subject(Hooked("a fixed grid", FixedGrid(across), [SLOTS]), subject.options, quiet)
        of_grid = _matchings(_read(grid, data, sizes), targets)

    def scores_of(splits: Mapping[str, Objects], head: str) -> dict[str, Score]:
        options = subject.options
        return property_scores(splits, properties, head, options.seed, options.property_steps)

    plan = [(matching, head) for matching in matchings for head in HEADS][: 1 if is_brief else None]
    constants = {x: scores_of(_without_slots(matchings[x]), "linear") for x in dict(plan)}
    rows = []
    for done, (matching, head) in enumerate(plan, 1):
        scores = scores_of(matchings[matching], head)
        grid_scores = {} if is_brief else scores_of(of_grid[matching], head)
        if matching == "mask" and not is_brief:
            helped = scores_of(_with_geometry(matchings[matching], scenes), head)
            scores |= {key + _WITH_MASKS: helped[key] for key in ("size", "place") if key in helped}
        for key, score in scores.items():
            constant = constants[matching][key.removesuffix(_WITH_MASKS)]
            row: Row = {"backbone": name, "property": key, "head": head, "matching": matching}
            row |= {"score": score.value, "constant": constant.value}
            row |= {"ci_low": score.low, "ci_high": score.high, "layer": scenes["test"].layer}
            if key in grid_scores:
                row |= _against_rivals(score, constant, grid_scores[key])
            else:
                row |= NEEDS_NO_BINDING
            row["metric"] = "R²" if score.by_image is None else "accuracy"
            if done == 1 and score.by_image is not None:
                row["task"] = f"properties, {key}, by {matching}"
                row["units"] = Units(score.by_image[:0], score.by_image)
            rows.append(row)
        subject.progress(f"{name}: property heads", done, len(plan))
    return rows


def _matchings(
    scenes: Mapping[str, SlotScenes], targets: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, dict[str, Objects]]:
    """Returns each split's objects, matched by `mask` if there are masks, and by `loss`."""
    by_loss = {}
    for split, slots in _standardised({x: own.slots for x, own in scenes.items()}).items():
        counts = torch.tensor(list(map(len, scenes[split].objects)))
        by_loss[split] = Objects(slots, targets[split], None, counts)
    if scenes["train"].overlaps is None:
        return {"loss": by_loss}
    return {"mask": _matched_by_mask(by_loss, scenes), "loss": by_loss}


def _against_rivals(score: Score, constant: Score, grid: Score) -> Row:
    """Tests a slot against another object's slot, a constant guess and the fixed grid.

    `unbound` is the better of the first two, which have this model's features. The grid has others.
    """
    theirs = score.rival_merits, constant.merits, grid.merits
    row = {"unbound": max(score.unbound, constant.value), "grid": grid.value}
    return row | above(*(np.subtract(score.merits, merits) for merits in theirs))


def _read(
    subject: Subject, data: SceneDataModule, sizes: Mapping[str, int]
) -> dict[str, SlotScenes]:
    store = subject.store("slots and masks of one pass", data.options.image_size)
    scenes: dict[str, SlotScenes] = {}
    for split in SPLITS:
        own = data.scenes(split)
        require(
            len(own) > 1 and own[0].mask is not None,
            f"properties: the {split} split needs 2 or more scenes with masks ({data.describe()})",
        )
        count = min(sizes[split], len(own))
        progress = subject.counter(count, f"slots of the {split} scenes")
        scenes[split] = read_slots(subject.backbone, own, count, store, progress)
        require(any(scenes[split].objects), f"properties: the {split} scenes have no objects")
    return scenes


def _encoded(
    scenes: Mapping[str, SlotScenes],
) -> tuple[dict[str, Property], dict[str, dict[str, Tensor]]]:
    """Returns the properties that all objects have and that vary, and each split's targets."""
    objects = {split: [x for scene in own.objects for x in scene] for split, own in scenes.items()}
    table = pd.DataFrame([x for own in objects.values() for x in own]).dropna(axis=1)
    training = len(objects["train"])
    properties = {}
    targets: dict[str, dict[str, Tensor]] = {split: {} for split in scenes}
    for name, column in table.items():
        codes, classes = pd.factorize(column)
        if len(classes) < 2:
            continue
        is_few_colours = name == "colour" and len(classes) <= _MOST_COLOURS
        if isinstance(classes[0], str) or is_few_colours:
            values = torch.from_numpy(codes)
            properties[name] = Property(len(classes), is_category=True)
        else:
            numbers = torch.from_numpy(np.array(column.tolist(), np.float32)).view(len(column), -1)
            values = standardised(numbers, torch.arange(training))
            properties[name] = Property(values.shape[1], is_category=False)
        parts = values.split([len(own) for own in objects.values()])
        for (split, own), part in zip(scenes.items(), parts, strict=True):
            by_scene = part.split(list(map(len, own.objects)))
            targets[split][name] = pad_sequence(list(by_scene), batch_first=True)
    require(properties, "properties: the objects of these scenes do not differ in anything")
    return properties, targets


def _standardised(slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Standardises by the training slots, which come first."""
    joined = torch.cat(list(slots.values()))
    training_rows = torch.arange(slots["train"].shape[:2].numel())
    values = standardised(joined.flatten(0, 1), training_rows).view_as(joined)
    return dict(zip(slots, values.split([len(own) for own in slots.values()]), strict=True))


def _matched_by_mask(
    splits: Mapping[str, Objects], scenes: Mapping[str, SlotScenes]
) -> dict[str, Objects]:
    result = {}
    for split, objects in splits.items():
        overlaps = pad_sequence(scenes[split].overlaps or [], batch_first=True)
        result[split] = objects._replace(slot_of=matched(-overlaps, objects.counts))
    return result


def _with_geometry(
    splits: Mapping[str, Objects], scenes: Mapping[str, SlotScenes]
) -> dict[str, Objects]:
    geometry = _standardised(
        {x: own.geometry for x, own in scenes.items() if own.geometry is not None}
    )
    return {
        split: objects._replace(slots=torch.cat([objects.slots, geometry[split]], 2))
        for split, objects in splits.items()
    }


def _without_slots(splits: Mapping[str, Objects]) -> dict[str, Objects]:
    """Inputs from which a head can learn only constants.

    Matched by loss, each slot has a constant of its own, for the matching to choose among. Matched
    by mask they share one, since a slot's number might tell something of its object.
    """
    result = {}
    for split, objects in splits.items():
        images, slots = objects.slots.shape[:2]
        numbers = torch.eye(slots) if objects.slot_of is None else torch.zeros(slots, 1)
        result[split] = objects._replace(slots=numbers.expand(images, -1, -1))
    return result
