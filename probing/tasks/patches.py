"""Patches: do two tokens belong to one object?"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from datamodules.options import DataOptions
from datamodules.sample import SceneSet
from datamodules.scenes import SceneDataModule
from datamodules.synthetic.close_ups import CloseUps
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream
from probing.features.tokens import TokenChunks
from probing.measures.patch_pairs import (
    SCORES,
    patch_scores,
    squared_distances,
)
from probing.measures.patch_probe import (
    PatchScenes,
    fit_probes,
    object_maps,
    score_places,
    score_probes,
)
from probing.measures.units import best_on_validation, interval_columns, mean_with_interval
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, models
from probing.plotting.panels import literal, panels
from probing.plotting.words import COSINE, against, layer_to_quote, spaced, tested_models, where
from probing.result import Result, Row, Units
from probing.tasks.base import Logged, Picture, Progress, Subject, Task

_EXAMPLE_GRID = 16


class PatchTask(Task):
    """A fifth of the training images choose the layer. Scores are means over test images."""

    table = "patches"
    title = "Patches: do two belong to one object?"
    caption = (
        "The AUC within each test image: among all pairs of patches, among those equally far "
        "apart, among those of one class, and among those that are both. Higher is better. Only "
        "the last shows binding, where it lies above what place or colour alone gives."
    )
    score = ("binding_auc", "binding_auc_low", "binding_auc_high")
    score_name = "AUC"
    needs_untrained = True
    reads = "scenes"

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        root = files.scenes
        count = options.patch_images
        train: SceneSet = CloseUps(self.canvas, "train", count)
        test: SceneSet = CloseUps(self.canvas, "test", count // 2)
        if root:
            data = SceneDataModule(
                DataOptions(root=str(root), image_size=self.canvas.side, fit="crop")
            )
            data.leave_out_leaks()
            train = data.scenes("train")
            test = data.scenes("test")
            require(len(train) > 4 and len(test), f"--scenes: {data.describe()} are too few")
            require(test[0].mask is not None, f"--scenes: {root} has no masks")
            data.inspect(is_whole=False)
        rng = RandomStream("patches", options.seed)
        training = rng.shuffled(range(len(train)))[:count]
        testing = rng.shuffled(range(len(test)))[: count // 2]
        held_out = len(training) // 5
        self.train = PatchScenes(train, training[held_out:])
        self.val = PatchScenes(train, training[:held_out])
        self.test = PatchScenes(test, testing)
        self._baselines_by_grid: dict[int, dict[str, NDArray[np.floating]]] = {}
        self._grids: set[int] = set()  # of the layers that were chosen
        masks = (np.asarray(test[index].mask) for index in testing)
        require(
            any(len(np.unique(mask[mask > 0])) > 1 for mask in masks),
            f"--scenes: no test scene of {root} has two objects, so no two patches lie on "
            "different objects",
        )

    @cached_property
    def example(self) -> tuple[int, tuple[float, float]]:
        """A test image with a few objects, and the middle of its largest, in shares of a side."""
        scenes = self.test.labelled(_EXAMPLE_GRID)
        index = next((n for n, x in enumerate(scenes) if 2 <= len(set(x.objects)) <= 5), 0)
        patches = scenes[index]
        if not len(patches.cells):
            return index, (0.5, 0.5)
        in_largest = patches.objects == np.bincount(patches.objects).argmax()
        distances = squared_distances(patches)[in_largest][:, in_largest]
        row, column = divmod(patches.cells[in_largest][distances.sum(1).argmin()], _EXAMPLE_GRID)
        return index, ((row + 0.5) / _EXAMPLE_GRID, (column + 0.5) / _EXAMPLE_GRID)

    @torch.inference_mode(False)
    def measure(self, subject: Subject) -> list[Row]:
        name = subject.backbone.name
        options = subject.options
        with tempfile.TemporaryDirectory() as folder:

            def tokens_of(scenes: PatchScenes) -> TokenChunks:
                cache = subject.cache or Path(folder)
                progress = subject.counter(len(scenes))
                return TokenChunks(subject.backbone, scenes, options.layers, cache, progress)

            train, val, test = map(tokens_of, (self.train, self.val, self.test))
            progress = subject.counter(options.pair_steps, "patch probes")
            probes = fit_probes(self.train, train, options.pair_steps, options.seed, progress)
            on_val = score_probes(self.val, val, probes)
            on_test = score_probes(self.test, test, probes)
            of_places = score_places(self.test, test, probes)
            maps = object_maps(test, probes, *self.example)
        require(
            any(np.isfinite(scores[:, 0]).any() for scores in on_test.values()),
            f"patches: on the grid of {name}, no test scene has patches inside two objects; use a "
            "larger image_size",
        )

        matched = SCORES.index("matched_auc")
        rows: list[Row] = []
        for kind, label in (("probe", name), ("cosine", name + COSINE)):
            layer_rows = []
            for number, layer in enumerate(probes, 1):
                row = _row(label, layer, on_test[kind, layer], math.isqrt(train.shapes[layer][0]))
                row |= {"depth": number / len(probes), "task": "patches"}
                rivals = of_places[kind, layer], self._baseline_scores(row["grid"])["pixels"]
                row |= _against(on_test[kind, layer], rivals)
                row["units"] = Units(
                    on_val[kind, layer][:, matched], on_test[kind, layer][:, matched]
                )
                if kind == "probe":
                    row["map"] = maps[layer]
                layer_rows.append(row)
            best = best_on_validation(layer_rows)
            rows += [row | {"chosen": row is best} for row in layer_rows]
            if kind == "probe":
                self._grids.add(best["grid"])
        return rows

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        """Returns the baselines' rows, on the grid of each model's chosen layer."""
        return [row for grid in sorted(self._grids) for row in self._baselines_at(grid)]

    def _baselines_at(self, grid: int) -> Iterator[Row]:
        for name, values in self._baseline_scores(grid).items():
            row = _row(name, f"{grid} x {grid}", values, grid)
            yield row | {"depth": 1.0, "chosen": True, "unbound": math.nan, "p": math.nan}

    def _baseline_scores(self, grid: int) -> dict[str, NDArray[np.floating]]:
        if grid in self._baselines_by_grid:
            return self._baselines_by_grid[grid]
        scores = defaultdict(list)
        for index, patches in enumerate(self.test.labelled(grid)):
            image = torch.from_numpy(self.test[index]).permute(2, 0, 1).double()
            colours = F.adaptive_avg_pool2d(image, grid).flatten(1).T[patches.cells]
            colour_gaps = torch.cdist(colours, colours).numpy().round(2)
            scores["distance"].append(patch_scores(-squared_distances(patches), patches))
            scores["pixels"].append(patch_scores(-colour_gaps, patches))
        self._baselines_by_grid[grid] = {name: np.array(own) for name, own in scores.items()}
        return self._baselines_by_grid[grid]

    def pictures(self, result: Result) -> list[Picture]:
        """Draws where each layer of each model puts the rest of the marked patch's object."""
        index, (y, x) = self.example
        pictures = []
        for name in dict.fromkeys(name for name, _ in result.maps):
            shown: dict[str, NDArray[Any]] = {"image": self.test[index]}
            shown |= {layer: v for (own, layer), v in result.maps.items() if own == name}
            figure, axes = panels(len(shown), columns=7, size=(1.5, 1.7))
            for axis, (title, values) in zip(axes, shown.items(), strict=True):
                style = {"vmin": 0, "vmax": 1, "cmap": "magma", "interpolation": "none"}
                axis.imshow(values, extent=(0, 1, 1, 0), **style)
                axis.plot(x, y, "+", color="cyan")
                axis.set_title(literal(title), size=9)
                axis.set_axis_off()
            heading = f"{name}: where is the rest of the marked patch's object?"
            pictures.append(Picture(heading, figure))
        return pictures

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        titles = "patches: AUC", "at equal distance", "within one class", "both: binding"
        return [
            by_depth(table, column, title, (f"{column}_low", f"{column}_high"))
            for column, title in zip(SCORES, titles, strict=True)
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        task = "two objects of one kind apart in its patches"
        for name, rows in tested_models(table):
            best = layer_to_quote(rows)
            score = (
                f"AUC {best['binding_auc']:.2f} at {spaced(best['layer'])}, "
                f"{against(best, table, 'binding_auc')}"
            )
            if np.isnan(best["binding_auc"]):
                score = "no test scene has two such objects on its grid"
            if best["binds"]:
                yield f"{name} tells {task} {where(rows['layer'], rows['binds'])} ({score})."
            else:
                yield f"{name} is not shown to tell {task} ({score})."

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            best = rows[rows["chosen"]].iloc[0]
            if np.isnan(best["auc"]):
                yield f"{name}: at {best['layer']}, no test scene has patches inside two objects."
                continue
            text = f"{name}: two patches of {best['layer']} are told to share an object with AUC "
            text += (
                f"{best['auc']:.2f}{baselines_text(table[table['grid'] == best['grid']], 'auc')}"
            )
            if not np.isnan(best["matched_auc"]):
                text += f", and {best['matched_auc']:.2f} at equal distance"
            yield f"{text}."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        # A layer's first row is the probe's, and a further one is its cosine's.
        for row in table.drop_duplicates(["backbone", "layer"]).itertuples():
            for name in SCORES:
                yield row.backbone, f"{row.layer}/patch_{name}", getattr(row, name)


def _row(name: str, layer: str, scores: NDArray[np.floating], side: int) -> Row:
    row: Row = {"backbone": name, "layer": layer}
    for key, values in zip(SCORES, scores.T, strict=True):
        row |= interval_columns(values, key, f"{key}_low", f"{key}_high")
    counts = (~np.isnan(scores)).sum(0).tolist()
    return row | {
        "images": counts[0],
        "same_class_images": counts[2],
        "binding_images": counts[3],
        "grid": side,
    }


def _against(scores: NDArray[np.floating], rivals: Sequence[NDArray[np.floating]]) -> Row:
    """Tests the score against every rival, among patches of one class that
    are equally far apart.
    """
    column = SCORES.index("binding_auc")
    own = scores[:, column]
    theirs = [np.where(np.isnan(own), np.nan, 0.5), *(rival[:, column] for rival in rivals)]
    unbound = max(mean_with_interval(values)[0] for values in theirs)
    return {"unbound": unbound, **above(*(own - values for values in theirs))}
