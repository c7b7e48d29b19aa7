"""Interchange: where does a vision-language model hold a pointer, and where the answer?

The base scene has a red circle, a blue square and a green triangle in a row. In the source, a
yellow circle is where the base has its square. Both are asked for the circle's colour, and one
layer of the base gets the source's activations. "Red" is the base's answer and "yellow" the
source's. "Blue" is right for neither: that layer held a pointer, "the one in the middle".

A model that guesses, or that the edit merely damages, says "blue" too, but "green" as often. So a
pointer must name the object at the source's place more often than the third. Each base gets a
source for each of its two other places, so that a liking for a colour or a place cancels.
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
from datamodules.synthetic.stimuli import Look, place, render
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.intervention import intervene, on_tensor
from probing.measures.units import interval_columns, mean_with_interval
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, curve, models, name_layers, unbound_line
from probing.plotting.panels import literal
from probing.plotting.words import where
from probing.result import Row
from probing.tasks.base import Logged, Subject, Task
from probing.tasks.questions import chosen_shares, colour_prompt

ANSWERS = ("base", "pointer", "source")
_UNEDITED = "no layer edited"
Recording = dict[str, list[Tensor]]
"""Each layer's output, at each of its calls."""


class InterchangeTask(Task):
    """Gives one layer another scene's activations, and sees which colour the model names."""

    table = "interchange"
    title = "Interchange: where is the pointer, and where the answer?"
    caption = (
        "One layer gets the activations of another scene, in which the object that is asked about "
        "lies elsewhere. The pointer's answer is the first scene's colour at that place. A layer "
        "holds a pointer where that answer lies above the dotted line, which is how often the "
        "model names the third object."
    )
    score = ("pointer", "pointer_low", "pointer_high")
    score_name = "share of answers"
    verdict = "has_pointer"
    takes_untrained = False
    asks_questions = True

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        self.canvas.require_describable("the scenes of interchange")
        self.colours = list(self.canvas.colours)
        self.prompt = colour_prompt(self.canvas.shapes[0])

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
            is_right.append(chosen_shares(scores.pop(_UNEDITED))[colours[0][0]] == 1)
            for layer, of_both in scores.items():
                chosen = [chosen_shares(x)[own] for x, own in zip(of_both, colours, strict=True)]
                shares[layer].append(np.mean(chosen, 0))
            report(trial + 1)

        rows = []
        for number, (layer, values) in enumerate(shares.items(), 1):
            row: Row = {"backbone": model.name, "layer": layer}
            row |= _scores_of_layer(np.array(values)[is_right])
            rows.append(
                row | {"wrong_unedited": trials - sum(is_right), "depth": number / len(shares)}
            )
        return rows

    def _scenes(self, trial: int, side: int) -> tuple[Tensor, list[list[int]]]:
        """Returns the pixels of the base and its two sources, and the colours that matter.

        For each source, those are the numbers of the colours of `ANSWERS` and of the third object.
        """
        rng = RandomStream("interchange", self.canvas.seed, trial)
        colours = rng.shuffled(self.colours)
        target, *other_shapes = self.canvas.shapes
        shapes = [target, *rng.shuffled((other_shapes * 2)[:2])]
        box = side // 3 - 1
        places = [(trial + step) % 3 for step in (0, *rng.shuffled([1, 2]))]
        corners = [(number * side // 3, (side - box) // 2) for number in places]

        def scene(own_colours: list[str], own_corners: list[tuple[int, int]]) -> NDArray[np.uint8]:
            pairs = zip(map(Look, own_colours, shapes), own_corners, strict=True)
            return render([place(rng, *pair, box, (0.7, 1.0)) for pair in pairs], side)

        images = [scene(colours[:3], corners)]
        numbers = []
        source_colours = (colours[3:] * 3)[:3]  # none is one of the base's
        for pointed, third in (1, 2), (2, 1):
            moved = list(corners)
            moved[0], moved[pointed] = corners[pointed], corners[0]
            images.append(scene(source_colours, moved))
            named = colours[0], colours[pointed], source_colours[0], colours[third]
            numbers.append([self.colours.index(colour) for colour in named])
        return torch.from_numpy(np.stack(images)), numbers

    def _swapped(self, model: Answerer, paths: Mapping[str, str], pixels: Tensor) -> Features:
        """Returns the scores of the base's answers: unedited, and for each layer 2 x colours.

        The two rows are with that layer taken from the first source, and from the second.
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
        """Returns for each call of each layer the first token to swap, or None if it holds no text.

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
            axis.set(
                title=f"interchange: {literal(name)}", ylabel="share of answers", ylim=(0, 1.02)
            )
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
                f"{best['pointer']:.0%} of {trials} trials, against {best['unbound']:.0%} for the "
                "third object)."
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
    """Takes, for each base scene, how often each of `ANSWERS` and the third object was named."""
    row: Row = {}
    *of_answers, third = shares.T
    for answer, own in zip(ANSWERS, of_answers, strict=True):
        row |= interval_columns(own, answer, f"{answer}_low", f"{answer}_high")
    row["other"] = round(1 - sum(row[answer] for answer in ANSWERS), 9)
    row["unbound"] = mean_with_interval(third)[0]
    return row | above(of_answers[ANSWERS.index("pointer")] - third) | {"trials": len(shares)}


def _first_difference(a: Tensor, b: Tensor) -> int | None:
    """Returns the first token at which two outputs differ; 0 for outputs that are not tokens."""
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
