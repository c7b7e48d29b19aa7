"""Interchange: where does a vision-language model hold a pointer, and where the answer?

The base scene has a red circle on the left and a blue square on the right. The source has a green
square on the left and a yellow circle on the right. Both are asked for the circle's colour, and one
layer of the base gets the source's activations. "Red" is the base's answer and "yellow" the
source's. "Blue" is right for neither: that layer held a pointer, "the one on the right".

A model that guesses, or that the edit merely damages, says "blue" too. So there is a control: the
source with its two shapes exchanged, whose circle is on the left. A pointer from there gives "red".
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Look, place, render
from datamodules.utils.draws import Draws
from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.intervention import intervene, on_tensor
from probing.measures.units import interval_columns, mean_with_interval
from probing.measures.verdicts import p_above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, curve, models, name_layers, unbound_line
from probing.plotting.panels import literal
from probing.plotting.words import where
from probing.result import Row
from probing.tasks.base import FurtherTask, Logged, Subject
from probing.tasks.questions import chosen_shares, colour_prompt

ANSWERS = ("base", "pointer", "source")
_UNEDITED = "no layer edited"
Recording = dict[str, list[Tensor]]
"""Each layer's output, at each of its calls."""


class InterchangeTask(FurtherTask):
    table = "interchange"
    title = "Interchange: where is the pointer, and where the answer?"
    caption = (
        "One layer gets the activations of another scene, in which the object that is asked about "
        "lies on the other side. The pointer's answer is the first scene's colour there. A layer "
        "holds a pointer where that answer lies above the dotted line, which is its share when the "
        "other scene has the object on the same side."
    )
    verdict = "has_pointer"
    takes_untrained = False
    asks_questions = True

    def __init__(self, canvas: Canvas, options: ProbeOptions, files: Files) -> None:
        super().__init__(canvas, options, files)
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
        is_right = []
        for trial in range(trials):
            pixels, colours = self._scenes(trial, side)
            scores = dict(store(pixels, partial(self._swapped, model, paths, pixels)))
            is_right.append(chosen_shares(scores.pop(_UNEDITED))[colours[0]] == 1)
            for layer, of_both in scores.items():
                shares[layer].append([chosen_shares(own)[colours] for own in of_both])
            report(trial + 1)

        rows = []
        for number, (layer, values) in enumerate(shares.items(), 1):
            row: Row = {"backbone": model.name, "layer": layer}
            row |= _scores_of_layer(np.array(values)[is_right])
            rows.append(
                row | {"wrong_unedited": trials - sum(is_right), "depth": number / len(shares)}
            )
        return rows

    def _scenes(self, trial: int, side: int) -> tuple[Tensor, list[int]]:
        """The base, the source and the control, and the numbers of the colours of `ANSWERS`."""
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
            (Look(fourth, target), Look(source, other)),
        ):
            pairs = zip(looks, corners, strict=True)
            objects = [place(draws, look, corner, box, (0.7, 1.0)) for look, corner in pairs]
            images.append(render(objects, side))
        numbers = [self.colours.index(colour) for colour in (base, pointer, source)]
        return torch.from_numpy(np.stack(images)), numbers

    def _swapped(self, model: Answerer, paths: Mapping[str, str], pixels: Tensor) -> Features:
        """The scores of the base's answers: unedited, and for each layer 2 x colours.

        The first row is with that layer taken from the source, and the second from the control.
        """
        base, *others = as_floats(pixels).split(1)
        recordings = [self._record(model, paths, image, self.prompt) for image in others]
        layers = recordings[0]
        require(layers, f"interchange: no layer of {model.name} gives a tensor while it answers")
        for layer in self.options.layers or []:
            require(
                layer in layers, f"layers: {layer!r} gives no tensor while {model.name} answers"
            )
        starts = self._text_starts(model, paths, others[0], layers)

        def with_layer_of(recording: Recording, layer: str) -> Tensor:
            edit = partial(_swap, zip(recording[layer], starts[layer], strict=True))
            with intervene(model.module, {paths[layer]: on_tensor(edit)}):
                return model.score(base, [self.prompt], self.colours)[0]

        scores = {x: torch.stack([with_layer_of(own, x) for own in recordings]) for x in layers}
        return scores | {_UNEDITED: model.score(base, [self.prompt], self.colours)[0]}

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
            unbound_line(axis, rows, "depth")
            axis.set(title=f"interchange: {literal(name)}", ylim=(0, 1.02))
            name_layers(axis, rows)

        return [partial(draw, name, rows) for name, rows in models(table)]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            trials = rows["trials"].iloc[0]
            if not rows["has_pointer"].any():
                yield (
                    f"{name} is not shown to hold a pointer to the object that it is asked about, "
                    f"in the {trials} trials that it answers rightly."
                )
                continue
            best = rows.loc[(rows["pointer"] - rows["unbound"]).idxmax()]
            yield (
                f"{name} holds a pointer to the object that it is asked about "
                f"{where(rows['layer'], rows['has_pointer'])} (the pointer's answer in up to "
                f"{best['pointer']:.0%} of {trials} trials, against {best['unbound']:.0%} in the "
                "control)."
            )

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            if (holds_answer := rows["source"] > 0.5).any():
                layers = where(rows["layer"], holds_answer)
                yield f"{name}: in most trials, the answer itself is held {layers}."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            for answer in ANSWERS:
                yield row.backbone, f"{row.layer}/interchange_{answer}", getattr(row, answer)


def _scores_of_layer(shares: NDArray[np.floating]) -> Row:
    """From trials x 2 x `ANSWERS`: how far each was chosen under the source, and the control."""
    row: Row = {}
    for answer, own in zip(ANSWERS, shares[:, 0].T, strict=True):
        row |= interval_columns(own, answer, f"{answer}_low", f"{answer}_high")
    row["other"] = round(1 - sum(row[answer] for answer in ANSWERS), 9)
    with_source, with_control = shares[:, :, ANSWERS.index("pointer")].T
    row["unbound"] = mean_with_interval(with_control)[0]
    return row | {"p": p_above(with_source - with_control), "trials": len(shares)}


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
