"""Interchange: where does a vision-language model hold a pointer, and where the answer?

The base scene has a red circle on the left and a blue square on the right. The source has a green
square on the left and a yellow circle on the right. Both are asked for the circle's colour, and one
layer of the base gets the source's activations. "Red" is the base's answer and "yellow" the
source's. "Blue" is right for neither: that layer held a pointer, "the one on the right".
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Look, place, render
from datamodules.utils.draws import Draws
from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.intervention import intervene, on_tensor
from probing.measures.units import interval_columns
from probing.options import ProbeOptions
from probing.plotting.curves import Panel, curve, models, name_layers
from probing.plotting.panels import literal
from probing.result import Row
from probing.tasks.base import FurtherTask, Logged, Subject
from probing.tasks.questions import chosen_shares, colour_prompt

ANSWERS = ("base", "pointer", "source")
Recording = dict[str, list[Tensor]]
"""Each layer's output, at each of its calls."""


class InterchangeTask(FurtherTask):
    table = "interchange"
    title = "Interchange: where is the pointer, and where the answer?"
    caption = (
        "One layer gets the activations of another scene, in which the object that is asked about "
        "lies on the other side. The pointer's answer is the first scene's colour there."
    )
    takes_untrained = False
    asks_questions = True

    def __init__(self, canvas: Canvas, options: ProbeOptions, scenes: Path | None) -> None:
        super().__init__(canvas, options, scenes)
        canvas.require_describable("the scenes of interchange")
        self.colours = list(canvas.colours)
        self.prompt = colour_prompt(canvas.shapes[0])

    def check(self, backbone: Backbone) -> None:
        as_answerer(backbone, self.table).layer_paths(self.options.layers)

    def measure(self, subject: Subject) -> list[Row]:
        model = as_answerer(subject.backbone, self.table)
        side = model.fixed_size or self.canvas.side
        paths = model.layer_paths(self.options.layers)
        store = subject.store_of(model, f"interchange: {self.canvas}, {paths}", side)
        trials = self.options.interchange_trials
        report = subject.counter(trials, "interchange")
        shares = defaultdict(list)
        for trial in range(trials):
            pixels, colours = self._scenes(trial, side)
            for layer, scores in store(
                pixels, partial(self._swapped, model, paths, pixels)
            ).items():
                shares[layer].append(chosen_shares(scores)[colours])
            report(trial + 1)

        rows = []
        for number, (layer, values) in enumerate(shares.items(), 1):
            row: Row = {"backbone": model.name, "layer": layer}
            for answer, own in zip(ANSWERS, np.transpose(values), strict=True):
                row |= interval_columns(own, answer, f"{answer}_low", f"{answer}_high")
            row["other"] = round(1 - sum(row[answer] for answer in ANSWERS), 9)
            rows.append(row | {"trials": trials, "depth": number / len(shares)})
        return rows

    def _scenes(self, trial: int, side: int) -> tuple[Tensor, list[int]]:
        """The base and the source, and the numbers of the colours that are `ANSWERS`."""
        draws = Draws("interchange", self.canvas.seed, trial)
        base, pointer, source, fourth = draws.shuffled(self.colours)[:4]
        target, other = self.canvas.shapes[:2]
        box = int(0.42 * side)
        corners = [((quarter * side // 4) - box // 2, (side - box) // 2) for quarter in (1, 3)]
        if trial % 2:
            corners.reverse()
        images = []
        for looks in (
            (Look(base, target), Look(pointer, other)),
            (Look(fourth, other), Look(source, target)),
        ):
            pairs = zip(looks, corners, strict=True)
            objects = [place(draws, look, corner, box, (0.7, 1.0)) for look, corner in pairs]
            images.append(render(objects, side))
        numbers = [self.colours.index(colour) for colour in (base, pointer, source)]
        return torch.from_numpy(np.stack(images)), numbers

    def _swapped(self, model: Answerer, paths: Mapping[str, str], pixels: Tensor) -> Features:
        """The scores of the base's answers, with each layer in turn taken from the source."""
        base, source = as_floats(pixels).split(1)
        recording = self._record(model, paths, source, self.prompt)
        require(recording, f"interchange: no layer of {model.name} gives a tensor while it answers")
        for layer in self.options.layers or []:
            require(
                layer in recording, f"layers: {layer!r} gives no tensor while {model.name} answers"
            )
        starts = self._text_starts(model, paths, source, recording)
        scores = {}
        for layer, outputs in recording.items():
            edit = partial(_swap, zip(outputs, starts[layer], strict=True))
            with intervene(model.module, {paths[layer]: on_tensor(edit)}):
                scores[layer] = model.score(base, [self.prompt], self.colours)[0]
        return scores

    def _record(
        self, model: Answerer, paths: Mapping[str, str], image: Tensor, prompt: str
    ) -> Recording:
        recording: Recording = defaultdict(list)

        def keep(layer: str, output: Any) -> None:
            if isinstance(output, Tensor):
                recording[layer].append(output.clone())

        looks = {path: on_tensor(partial(keep, layer)) for layer, path in paths.items()}
        with intervene(model.module, looks):
            model.score(image, [prompt], self.colours)
        return dict(recording)

    def _text_starts(
        self, model: Answerer, paths: Mapping[str, str], image: Tensor, recording: Recording
    ) -> dict[str, list[int | None]]:
        """For each call of each layer, the first token to swap; None if it holds no text.

        The image's own tokens must stay, or the base would simply see the source. Where the model
        does not say which they are, they are those that another question leaves as they were.
        """
        if (start := model.text_start()) is not None:
            # Later calls see only the beginnings of the longer answers.
            return {layer: [start, *[0] * (len(x) - 1)] for layer, x in recording.items()}
        other = self._record(model, paths, image, colour_prompt(self.canvas.shapes[1]))
        starts = {
            layer: list(map(_first_difference, outputs, other[layer]))
            for layer, outputs in recording.items()
        }
        if any(start is not None for own in starts.values() for start in own):
            return starts
        return {layer: [0] * len(outputs) for layer, outputs in recording.items()}

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        def draw(name: str, rows: pd.DataFrame, axis: Any) -> None:
            for answer in ANSWERS:
                band = f"{answer}_low", f"{answer}_high"
                curve(axis, rows, "depth", answer, f"{answer}'s answer", band)
            axis.set(title=f"interchange: {literal(name)}", ylim=(0, 1.02))
            name_layers(axis, rows)

        return [partial(draw, name, rows) for name, rows in models(table)]

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            pointers = rows.loc[rows["pointer"] > 0.5, "layer"].tolist()
            answers = rows.loc[rows["source"] > 0.5, "layer"].tolist()
            if pointers:
                held = f"a pointer to the object is held at {', '.join(pointers)}"
            else:
                held = "no layer holds a pointer to the object"
            if answers:
                yield f"{name}: in most trials, {held}, and the answer first at {answers[0]}."
            else:
                yield f"{name}: in most trials, {held}, and none holds the answer."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            for answer in ANSWERS:
                yield row.backbone, f"{row.layer}/interchange_{answer}", getattr(row, answer)


def _first_difference(a: Tensor, b: Tensor) -> int | None:
    """The first token at which two outputs differ; 0 for outputs that are not tokens."""
    if a.shape == b.shape and torch.equal(a, b):
        return None
    if a.ndim != 3:
        return 0
    length = min(a.shape[1], b.shape[1])
    differs = (a[:, :length] != b[:, :length]).any(2).any(0)
    return int(differs.byte().argmax()) if differs.any() else length


def _swap(calls: Iterator[tuple[Tensor, int | None]], output: Any) -> Tensor | None:
    if not isinstance(output, Tensor):
        return None
    source, start = next(calls, (output, None))
    if start is None:
        return None
    if start == 0:
        return source.clone()
    return torch.cat([output[:, :start], source[:, start:]], 1)
