"""Questions to a vision-language model about drawn scenes: a colour, a search and a count.

Fixed answers are scored by their likelihood, so no text is parsed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Look, on_grid, render
from datamodules.utils.draws import Draws
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.measures.units import wilson_interval
from probing.measures.verdicts import NEEDS_NO_BINDING, p_above, p_above_rate
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_objects
from probing.plotting.words import by_count, listed
from probing.result import Row, Units
from probing.tasks.base import FurtherTask, Logged, Subject

_COUNTS = [str(count) for count in range(1, 10)]
_IN_WORDS = {
    "colour": ("names the colour of a given shape", "name the colour of a given shape"),
    "search": ("finds a given colour and shape together", "find a given colour and shape together"),
}


class _Question(NamedTuple):
    prompt: str
    answers: list[str]
    right: str


def colour_prompt(shape: str) -> str:
    return f"What color is the {shape}?"


def chosen_shares(scores: Tensor) -> NDArray[np.floating]:
    """1 for the likeliest answer. Answers that tie share it."""
    is_best = (scores == scores.max()).double().numpy()
    return np.asarray(is_best / is_best.sum())


class QuestionTask(FurtherTask):
    table = "questions"
    title = "Questions: does the model answer about the right object?"
    caption = (
        "Accuracy against the number of objects, which keep their size. Higher is better, and a "
        "model that binds lies above the dotted line, which knows every colour and shape but not "
        "which go together. A search asks once for an object that is there, and once for its shape "
        "in another object's colour. Counting needs no binding."
    )
    takes_untrained = False
    asks_questions = True

    def __init__(self, canvas: Canvas, options: ProbeOptions, files: Files) -> None:
        super().__init__(canvas, options, files)
        canvas.require_describable("questions")

    def check(self, backbone: Backbone) -> None:
        as_answerer(backbone, self.table)

    def measure(self, subject: Subject) -> list[Row]:
        model = as_answerer(subject.backbone, self.table)
        side = model.fixed_size or self.canvas.side
        counts = self.options.question_objects
        trials = self.options.question_trials
        across = max(2, math.ceil(math.sqrt(max(counts))))
        store = subject.store_of(model, f"questions: {self.canvas}", side)
        report = subject.counter(len(counts) * trials, "questions")
        rows = []
        for position, count in enumerate(counts):
            hits = defaultdict(list)
            errors = []
            for trial in range(trials):
                draws = Draws("question", self.canvas.seed, count, trial)
                looks = self._looks(draws, count)
                pixels = torch.from_numpy(render(on_grid(draws, looks, side, across), side))[None]
                questions = self._questions(looks)
                scores = store(pixels, partial(_ask, model, pixels, questions))
                chosen = {name: chosen_shares(values) for name, values in scores.items()}
                for name, question in questions.items():
                    hits[name].append(chosen[name][question.answers.index(question.right)])
                errors.append(self._colour_error(chosen["colour"], looks))
                report(position * trials + trial + 1)
            rows += self._rows(model.name, count, hits, np.array(errors))
        return sorted(rows, key=lambda row: ["colour", "search", "count"].index(row["test"]))

    def _looks(self, draws: Draws, count: int) -> list[Look]:
        """The first is the object asked about. No other has its shape.

        The colours are as different as the palette allows, and are dealt out at random. So no
        count or area of a colour tells which is the first object's.
        """
        palette = itertools.cycle(draws.shuffled(self.canvas.colours))
        colours = draws.shuffled(list(itertools.islice(palette, count)))
        shape, *other_shapes = draws.shuffled(self.canvas.shapes)
        shapes = [shape, *(draws.choice(other_shapes) for _ in range(count - 1))]
        return list(map(Look, colours, shapes))

    def _questions(self, looks: Sequence[Look]) -> dict[str, _Question]:
        target = looks[0]
        colours = list(self.canvas.colours)
        shown_first = [*(look.colour for look in looks), *colours]
        lure = next(colour for colour in shown_first if colour != target.colour)

        def search(colour: str, right: str) -> _Question:
            article = "an" if colour[0] in "aeiou" else "a"
            return _Question(f"Is there {article} {colour} {target.shape}?", ["yes", "no"], right)

        return {
            "colour": _Question(colour_prompt(target.shape), colours, target.colour),
            "present": search(target.colour, "yes"),
            "absent": search(lure, "no"),
            "count": _Question("How many objects are there?", _COUNTS, str(len(looks))),
        }

    def _colour_error(self, chosen: NDArray[np.floating], looks: Sequence[Look]) -> list[float]:
        """Whether the answer is wrong, whether it is another object's colour, and that chance."""
        colours = list(self.canvas.colours)
        others = [colours.index(colour) for colour in {x.colour for x in looks} - {looks[0].colour}]
        wrong = 1 - chosen[colours.index(looks[0].colour)]
        return [wrong, chosen[others].sum(), wrong * len(others) / (len(colours) - 1)]

    def _rows(
        self, name: str, count: int, hits: dict[str, list[float]], errors: NDArray[np.floating]
    ) -> list[Row]:
        tests = {
            "colour": (np.array(hits["colour"]), 1 / len(self.canvas.colours)),
            "search": (np.mean([hits["present"], hits["absent"]], axis=0), 1 / 2),
            "count": (np.array(hits["count"]), 1 / len(_COUNTS)),
        }
        rows = []
        for test, (values, chance) in tests.items():
            row: Row = {"backbone": name, "test": test, "objects": count}
            low, high = wilson_interval(values.mean(), len(values))
            row |= {"accuracy": values.mean(), "ci_low": low, "ci_high": high}
            row |= {"chance": chance, "trials": len(values)}
            row |= self._against_a_bag(test, count, values)
            row |= {
                "task": f"questions, {test}, {count} objects",
                "units": Units(values[:0], values),
            }
            if test == "colour":
                row |= _misbinding(errors)
            rows.append(row)
        return rows

    def _against_a_bag(self, test: str, count: int, hits: NDArray[np.floating]) -> Row:
        if test == "count" or count == 1:
            return NEEDS_NO_BINDING
        if test == "search":  # it says yes to both questions, or guesses at both
            return {"unbound": 0.5, "p": p_above(hits - 0.5)}
        commonest_colour = math.ceil(count / len(self.canvas.colours)) / count
        return {"unbound": commonest_colour, "p": p_above_rate(hits, commonest_colour)}

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return [
            by_objects(rows, f"questions: {x}") for x, rows in table.groupby("test", sort=False)
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        tested = table[table["p"].notna()]
        for (name, test), rows in tested.groupby(["backbone", "test"], sort=False):
            does, to_do = _IN_WORDS[test]
            yield f"{name} {by_count(rows, does, f'is not shown to {to_do}')}"

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for (name, test), rows in table.groupby(["backbone", "test"], sort=False):
            scores = listed([f"{x.accuracy:.2f} with {x.objects}" for x in rows.itertuples()])
            yield f"{name}: on {test}, the accuracy is {scores} objects."
            errors = rows["errors"].sum()
            if errors > 0:
                misbound = (rows["misbound"] * rows["errors"]).sum()
                yield (
                    f"{name}: {misbound:.0f} of {errors:.0f} wrong colours are another object's. "
                    "Every error of a bag of features is of that kind, so this is no sign of "
                    "binding."
                )

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"questions/{row.test}_{row.objects}", row.accuracy


def _ask(model: Answerer, pixels: Tensor, questions: dict[str, _Question]) -> Features:
    image = as_floats(pixels)
    return {name: model.score(image, [x.prompt], x.answers)[0] for name, x in questions.items()}


def _misbinding(errors: NDArray[np.floating]) -> Row:
    """Of the wrong colours, the share that another object has, and the share that chance gives."""
    wrong, misbound, expected = errors.sum(0).tolist()
    share = misbound / wrong if wrong else np.nan
    low, high = wilson_interval(share, wrong) if wrong else (np.nan, np.nan)
    row = {"errors": wrong, "misbound": share, "misbound_low": low, "misbound_high": high}
    return row | {"misbound_chance": expected / wrong if wrong else np.nan}
