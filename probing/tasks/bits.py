"""Bits: how much does a layer know of which colour goes with which shape?"""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.synthetic.assignments import Assignments, assignment_scenes
from datamodules.vocabulary import STIMULI
from probing.backbones.baselines import LOCAL, local_statistics
from probing.backbones.readouts import Activation
from probing.features.cache import Features
from probing.features.layer_files import LayerFiles
from probing.measures.bits import READOUTS, Scenes, shares_of_bits
from probing.measures.units import best_on_validation, interval_columns
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_depth
from probing.plotting.words import beside_local, layer_to_quote, spaced, tested_models
from probing.result import Row, Units
from probing.tasks.base import Logged, Progress, Subject, Task

Run = Callable[[Tensor], Mapping[str, Activation]]
_PIXEL_GRID = 8  # raw patches a side, for the baseline `pixels`
_PIXELS_A_PATCH = 14


class BitTask(Task):
    """Gives every model the same three readouts, on each layer and each kind of stimuli."""

    table = "bits"
    title = "Bits: how much is known of which colour goes with which shape?"
    caption = (
        "The share of the bits of a scene's pairing that a readout recovers, given the scene's "
        "colours and shapes. 1 is perfect, and a bag of features has 0. It is a lower bound, since "
        "another readout might find more. Bands are 95% intervals. `local` is a count of blocks of "
        "2 × 2 pixels, which knows no objects."
    )
    score = ("share", "ci_low", "ci_high")
    score_name = "share of the bits"
    conditions = ("stimuli",)

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        count = options.bit_scenes
        self.sizes = {"train": count, "val": count // 5, "test": count // 2}
        self.scenes = {x: self._all_splits(x) for x in options.stimuli or STIMULI}

    def _all_splits(self, stimuli: str) -> Assignments:
        parts = [assignment_scenes(self.canvas, stimuli, *split) for split in self.sizes.items()]
        images = parts[0].images
        images.objects = [objects for part in parts for objects in part.images.objects]
        candidates = np.concatenate([part.candidates for part in parts])
        return Assignments(images, candidates, np.concatenate([part.true for part in parts]))

    def measure(self, subject: Subject) -> list[Row]:
        backbone = subject.backbone
        wanted = self.options.layers

        def run(images: Tensor) -> dict[str, Activation]:
            layers = backbone.run(images)
            backbone.require_layers(wanted, layers)
            return {name: x for name, x in layers.items() if not wanted or name in wanted}

        rows = []
        for stimuli, scenes in self.scenes.items():
            about = f"bits: {self.canvas}, {self.sizes}, {self.options.bit_steps}, {wanted}"
            compute = partial(self._shares, backbone.name, run, stimuli, subject.progress)
            store = subject.store(f"{about}, {stimuli}", self.canvas.side)
            shares = store(torch.from_numpy(scenes.images[0]), compute)
            rows += self._rows(backbone.name, stimuli, shares)
        return rows

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        rows = []
        for stimuli in self.scenes:
            for name, shares in self._shares("baselines", _baselines, stimuli, progress).items():
                rows += self._rows(name, stimuli, {name: shares})
        return rows

    def _shares(self, model: str, run: Run, stimuli: str, progress: Progress) -> Features:
        """Returns, for each layer, readouts x scenes: the validation scenes, then the test ones."""
        scenes = self.scenes[stimuli]
        shares = {}
        with tempfile.TemporaryDirectory() as folder:

            def report(done: int) -> None:
                progress(f"{model}: embedding {stimuli} scenes", done, len(scenes.images))

            layers = LayerFiles(model, run, scenes.images, Path(folder), report)
            for done, name in enumerate(layers.names, 1):
                shares[name] = self._shares_of_layer(scenes, *layers.read(name))
                progress(f"{model}: readouts of {stimuli} scenes", done, len(layers.names))
        return shares

    def _shares_of_layer(self, scenes: Assignments, pooled: Tensor, tokens: Tensor) -> Tensor:
        sizes = list(self.sizes.values())
        labels = [torch.from_numpy(x).split(sizes) for x in (scenes.candidates, scenes.true)]
        for features in pooled, tokens:
            _standardise(features, self.sizes["train"])
        settings = self.options.bit_steps, self.options.seed
        shares = {}
        for name, readout in READOUTS.items():
            features = tokens if readout.reads_tokens else pooled
            train, val, test = map(Scenes, features.split(sizes), *labels)
            shares[name] = shares_of_bits(readout, train, val, test, *settings)
        # The quadratic readout may do without its products, if validation prefers that.
        either = shares["quadratic"], shares["linear"]
        shares["quadratic"] = max(either, key=lambda units: units.validation.mean())
        return torch.from_numpy(np.stack([np.concatenate(units) for units in shares.values()]))

    def _rows(self, name: str, stimuli: str, shares: Features) -> list[Row]:
        most_bits = math.log2(self.scenes[stimuli].candidates.shape[1])
        rows = []
        for number, (layer, of_readouts) in enumerate(shares.items(), 1):
            for readout, values in zip(READOUTS, of_readouts.numpy(), strict=True):
                units = Units(*np.split(values, [self.sizes["val"]]))
                row: Row = {"backbone": name, "layer": layer, "stimuli": stimuli}
                row |= {"readout": readout, "bits": most_bits * units.test.mean()}
                row |= interval_columns(units.test, "share") | {"unbound": 0.0}
                row |= above(units.test) | {"val_share": units.validation.mean()}
                row |= {"depth": number / len(shares), "task": f"bits, {stimuli}", "units": units}
                rows.append(row)
        best = best_on_validation(rows)
        return [row | {"chosen": row is best} for row in rows]

    def samples(self) -> dict[str, list[tuple[str, NDArray[np.uint8]]]]:
        pictures = {x: [scenes.images[0], scenes.images[1]] for x, scenes in self.scenes.items()}
        return {"stimuli": [(name, image) for name, two in pictures.items() for image in two]}

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        def draw(rows: pd.DataFrame, title: str, axis: Any) -> None:
            by_depth(rows, "share", title, ("ci_low", "ci_high"))(axis)
            axis.set_ylim(-0.05, 1.05)

        groups = table.groupby(["stimuli", "readout"], sort=False)
        return [partial(draw, rows, f"{stimuli}, {readout}") for (stimuli, readout), rows in groups]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        question = "which colour goes with which shape"
        for name, own in tested_models(table):
            for stimuli, rows in own.groupby("stimuli", sort=False):
                best = layer_to_quote(rows)
                if not best["binds"]:
                    yield f"{name} is not shown to know {question} on {stimuli} stimuli."
                    continue
                local = beside_local(best, table[table["stimuli"] == stimuli], BitTask.score)
                yield (
                    f"{name} knows {question} on {stimuli} stimuli: the {best['readout']} readout "
                    f"of {spaced(best['layer'])} recovers {best['share']:.0%} of the bits, where a "
                    f"bag of features has none.{local}"
                )

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/bits_share_{row.stimuli}_{row.readout}", row.share


def _standardise(features: Tensor, training: int) -> None:
    """Scales each channel in place, by the first scenes. A nearly constant one is not blown up."""
    sample = features[: min(training, 400)]
    spread, mean = torch.std_mean(sample, list(range(sample.ndim - 1)))
    least = 0.1 * spread[spread > 0].median() if spread.any() else 1.0
    features.sub_(mean).div_(spread.clamp(min=least))


def _baselines(images: Tensor) -> dict[str, Activation]:
    """Returns the baselines as layers. `pixels` has raw patches as its tokens."""
    resized = F.adaptive_avg_pool2d(images, _PIXEL_GRID * _PIXELS_A_PATCH)
    patches = F.unfold(resized, _PIXELS_A_PATCH, stride=_PIXELS_A_PATCH).mT
    return {"pixels": Activation(patches), LOCAL: Activation(local_statistics(images)[:, None])}
