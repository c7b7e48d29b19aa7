"""Two dots: does a model group a photograph's patches as people do? After Adeli and others (2023).

People said whether two dots lie on one object. A model's answer is how alike its tokens are under
the dots, or how likely it is that one slot holds both.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.readers.labelled import ImageFiles
from datamodules.readers.published_tests import read_dots
from datamodules.utils.errors import InputError, require
from probing.backbones import Backbone
from probing.backbones.submodules import nameable
from probing.features.cache import Features
from probing.features.embedding import require_finite
from probing.features.grids import grid_layers, is_grid
from probing.measures.behaviour import auc, auc_pseudo_values
from probing.measures.units import best_on_validation, percentile_interval
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth
from probing.plotting.words import against, layer_to_quote, spaced, tested_models, where
from probing.result import Row, Units
from probing.tasks.base import Logged, Progress, Subject, Task

Likeness = NDArray[np.floating]
"""For each trial. It is higher where the two dots are more likely to lie on one object."""
Score = Callable[[NDArray[np.integer]], float]
"""Takes the numbers of some trials."""
MASKS = "masks"
_SMALLEST_SIDE = 224  # below it, the two dots of a trial often share a patch
_COLOUR_GRID = 16
_RESAMPLES = 400
_HALVINGS = 20


class DotTask(Task):
    """A third of the images choose the layer by which a model is ranked."""

    table = "dots"
    title = "Two dots: does the model group patches as people do?"
    caption = (
        "Left: how well the likeness under two dots tells whether they lie on one object. Right: "
        "its rank correlation with how fast people answer. Higher is better in both. A model that "
        "groups lies above the distance between the dots and their colours (pixels). The line for "
        "people is the agreement between two halves of them."
    )
    score = ("auc", "auc_low", "auc_high")
    score_name = "AUC"
    reads = "items"

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        assert files.items is not None
        self.trials = read_dots(files.items, files.images)
        self.images = ImageFiles(self.trials.images, max(self.canvas.side, _SMALLEST_SIDE))
        numbers = range(len(self.images))
        self.trials_of = [np.flatnonzero(self.trials.image_of == image) for image in numbers]

    def measure(self, subject: Subject) -> list[Row]:
        backbone = subject.backbone
        store = subject.store("dots", self.images.image_size)
        report = subject.counter(len(self.images))
        by_layer: dict[str, Likeness] = defaultdict(lambda: np.zeros(len(self.trials.times)))
        for image, trials in enumerate(self.trials_of):
            pixels = torch.from_numpy(self.images[image])[None]
            dots = torch.from_numpy(self.trials.dots[trials])
            key = torch.cat([pixels.flatten(), dots.flatten().view(torch.uint8)])
            likenesses = store(key, partial(_likenesses, backbone, pixels, dots))
            require_finite(likenesses, backbone.name)
            layers = grid_layers(self.table, backbone, likenesses, self.options.layers)
            for layer in layers:
                by_layer[layer][trials] = likenesses[layer].numpy().round(6)
            report(image + 1)

        rows = []
        for number, layer in enumerate(layers, 1):
            row = self._row(backbone.name, layer, by_layer[layer])
            row |= self._against_rivals(by_layer[layer])
            rows.append(row | {"depth": number / len(layers), "task": "dots, AUC"})
        best = best_on_validation(rows)
        return [row | {"chosen": row is best} for row in rows]

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        rows = [self._row(name, name, likeness) for name, likeness in self._rivals.items()]
        if self.trials.times_by_person.shape[1] > 1:
            rows.append(self._people())
        return [row | {"depth": 1.0, "chosen": True, "p": math.nan} for row in rows]

    def further_scores(self, rows: list[Row]) -> list[Row]:
        ranking = []
        for name in dict.fromkeys(row["backbone"] for row in rows):
            own = [row | {"units": row["rt_units"]} for row in rows if row["backbone"] == name]
            best = best_on_validation(own)
            about = {"task": "dots, reaction times", "backbone": name, "layer": best["layer"]}
            ranking.append(about | best["rt_on_test"])
        return ranking

    @cached_property
    def _rivals(self) -> dict[str, Likeness]:
        """What place alone, and colour alone, say of each trial."""
        colours = np.zeros(len(self.trials.times))
        for image, trials in enumerate(self.trials_of):
            pixels = as_floats(torch.from_numpy(self.images[image])[None])
            cells = F.adaptive_avg_pool2d(pixels, _COLOUR_GRID)[0]
            first, second = _under(cells, torch.from_numpy(self.trials.dots[trials]))
            colours[trials] = -(first - second).norm(dim=1).numpy().round(6)
        return {"distance": -self.trials.distances, "pixels": colours}

    def _against_rivals(self, likeness: Likeness) -> Row:
        """Tests the AUC against that of each rival, and against 0.5, with images as the units."""
        rivals = [*self._rivals.values(), np.zeros(len(likeness))]
        every = np.arange(len(self.images))
        own = self._auc_by_image(likeness, every)
        return {
            "unbound": max(self._auc(rival, np.arange(len(rival))) for rival in rivals),
            **above(*(own - self._auc_by_image(rival, every) for rival in rivals)),
        }

    def _row(self, name: str, layer: str, likeness: Likeness) -> Row:
        row: Row = {"backbone": name, "layer": layer}
        row |= {"trials": len(likeness), "missing": self.trials.missing}
        every = np.arange(len(self.images))
        correlation = partial(_correlation, -likeness, self.trials.times)
        row |= self._with_interval(
            partial(self._auc, likeness), every, "auc", "auc_low", "auc_high"
        )
        row |= self._with_interval(correlation, every, "rt_correlation", "rt_low", "rt_high")

        validation = every[::3]
        test = np.setdiff1d(every, validation)
        on_validation = np.array([correlation(self._trials_in(validation))])
        return row | {
            "units": Units(*(self._auc_by_image(likeness, x) for x in (validation, test))),
            "rt_units": Units(on_validation, on_validation[:0]),
            "rt_on_test": self._with_interval(correlation, test, "score", "ci_low", "ci_high"),
        }

    def _people(self) -> Row:
        """Returns how well the mean time of half of the people predicts that of the other half."""
        times = pd.DataFrame(self.trials.times_by_person)
        rng = np.random.RandomState(self.options.seed)
        halves = []
        for _ in range(_HALVINGS):
            columns = np.array_split(rng.permutation(times.shape[1]), 2)
            halves.append([times[own].mean(axis=1).to_numpy() for own in columns])

        def agreement(trials: NDArray[np.integer]) -> float:
            return float(np.mean([_correlation(a, b, trials) for a, b in halves]))

        row = {"backbone": "people", "layer": "people"}
        every = np.arange(len(self.images))
        counts = {"trials": len(times), "missing": self.trials.missing}
        return (
            row
            | counts
            | self._with_interval(agreement, every, "rt_correlation", "rt_low", "rt_high")
        )

    def _trials_in(self, images: NDArray[np.integer]) -> NDArray[np.integer]:
        return np.concatenate([np.zeros(0, int), *(self.trials_of[image] for image in images)])

    def _with_interval(self, score: Score, images: NDArray[np.integer], *names: str) -> Row:
        """Returns a score with its interval.

        The trials of an image are not independent, so the interval resamples images.
        """

        def of_images(chosen: NDArray[np.integer]) -> float:
            return score(self._trials_in(images[chosen]))

        value = score(self._trials_in(images))
        ends = math.nan, math.nan
        if not math.isnan(value):
            ends = percentile_interval(of_images, len(images), _RESAMPLES, self.options.seed)
        return dict(zip(names, (value, *ends), strict=True))

    def _auc(self, likeness: Likeness, trials: NDArray[np.integer]) -> float:
        levels = np.unique(likeness[trials], return_inverse=True)[1]
        return auc(levels, self.trials.is_same[trials].astype(int), np.ones(len(trials)))

    def _auc_by_image(
        self, likeness: Likeness, images: NDArray[np.integer]
    ) -> NDArray[np.floating]:
        """Returns the AUC within each image, if most images have trials of both kinds.

        Otherwise trials are compared across images, and each image gets its part in that AUC.
        """
        is_same = self.trials.is_same
        has_both_kinds = [len(set(is_same[trials])) == 2 for trials in self.trials_of]
        if np.mean(has_both_kinds) > 0.5:
            return np.array([self._auc(likeness, self.trials_of[image]) for image in images])
        trials = self._trials_in(images)
        return auc_pseudo_values(likeness[trials], is_same[trials], self.trials.image_of[trials])

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return [
            by_depth(table, "auc", "dots: one object or two, AUC", ("auc_low", "auc_high")),
            by_depth(
                table, "rt_correlation", "correlation with people's times", ("rt_low", "rt_high")
            ),
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        task = "whether two dots on a photograph lie on one object"
        for name, rows in tested_models(table):
            best = layer_to_quote(rows)
            score = (
                f"AUC {best['auc']:.2f} at {spaced(best['layer'])}, {against(best, table, 'auc')}"
            )
            if best["binds"]:
                yield f"{name} tells {task} {where(rows['layer'], rows['binds'])} ({score})."
            else:
                rivals = "their colours or distance"
                yield f"{name} is not shown to tell {task} better than {rivals} do ({score})."

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        known = table.dropna(subset="rt_correlation")
        for name, rows in tested_models(known):
            best = rows.loc[rows["rt_correlation"].idxmax()]
            yield (
                f"{name}: the correlation with people's reaction times is highest at "
                f"{spaced(best['layer'])}, {best['rt_correlation']:z.2f}"
                f"{baselines_text(known, 'rt_correlation')}."
            )
        if missing := table["missing"].iloc[0]:
            yield f"{missing:,} trials of the dots are left out, since their images are absent."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/dots_auc", row.auc
            yield row.backbone, f"{row.layer}/dots_rt_correlation", row.rt_correlation


def _likenesses(backbone: Backbone, pixels: Tensor, dots: Tensor) -> Features:
    """Returns how alike the two dots of one image's trials are, in each layer that is a grid of
    places and in the model's masks.
    """
    image = as_floats(pixels)
    masks = backbone.masks(image)
    try:
        layers = backbone.run(image)
    except InputError:
        if masks is None:
            raise
        layers = {}  # it has masks, and no layer to read

    likenesses = {}
    for name, layer in layers.items():
        likenesses[name] = torch.empty(0)
        if is_grid(layer):
            side = math.isqrt(layer.patches.shape[1])
            first, second = _under(layer.patches[0].T.unflatten(1, (side, side)), dots)
            likenesses[name] = F.cosine_similarity(first, second)
    if masks is not None:
        are_labels = masks.ndim == 3
        first, second = _under(masks if are_labels else masks[0], dots)
        likenesses[MASKS] = (first == second if are_labels else first * second).sum(1).double()
    require(
        any(map(len, likenesses.values())),
        f"dots: {backbone.name} has no masks, and no layer that is a grid of places; choose "
        f"layers from {nameable(backbone.submodules())}",
    )
    return likenesses


def _under(grid: Tensor, dots: Tensor) -> Tensor:
    """Takes from a grid C x h x w the cells under the dots of N trials, as 2 x N x C."""
    height, width = grid.shape[1:]
    columns = (dots[..., 0] * width).long().clamp(max=width - 1)
    rows = (dots[..., 1] * height).long().clamp(max=height - 1)
    return grid.cpu()[:, rows, columns].permute(2, 1, 0).double()


def _correlation(
    a: NDArray[np.floating], b: NDArray[np.floating], trials: NDArray[np.integer]
) -> float:
    """Returns Spearman's correlation, over the trials that have both values."""
    known = trials[~np.isnan(a[trials] + b[trials])]
    if len(known) < 3 or not (np.ptp(a[known]) and np.ptp(b[known])):
        return math.nan
    return float(np.corrcoef(stats.rankdata(a[known]), stats.rankdata(b[known]))[0, 1])
