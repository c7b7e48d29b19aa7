"""Questions to a vision-language model about synthetic scenes: a colour, a search and a count.

Fixed answers are scored by their likelihood, so no text is parsed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Look, Placed, on_grid, render
from datamodules.utils.random_streams import RandomStream
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.measures.units import wilson_interval
from probing.measures.verdicts import NEEDS_NO_BINDING, above, p_above_rate
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_objects
from probing.plotting.words import by_count, listed
from probing.result import Row, Units
from probing.tasks.base import Logged, Subject, Task

_COUNTS = [str(count) for count in range(1, 10)]
_IMPOSSIBLE = -1e4  # stands for a log-likelihood of minus infinity
_IN_WORDS = {
    "colour": ("names the colour of a given shape", "name the colour of a given shape"),
    "search": ("finds a given colour and shape together", "find a given colour and shape together"),
}


def colour_prompt(shape: str) -> str:
    """Returns the question for the colour of a shape."""
    return f"What color is the {shape}?"


def chosen_shares(scores: Tensor) -> NDArray[np.floating]:
    """Returns 1 for the likeliest answer, and 0 for the others. Answers that tie share the 1."""
    is_best = (scores == scores.max()).double().numpy()
    return np.asarray(is_best / is_best.sum())


class QuestionTask(Task):
    """Asks a vision-language model for a colour, a search and a count."""

    table = "questions"
    title = "Questions: does the model answer about the right object?"
    caption = (
        "Accuracy against the number of objects, which keep their size. Higher is better, and a "
        "model that binds lies above the dotted line, which knows every colour and shape but not "
        "which go together. A search asks for a shape in each of two colours, on two images in "
        "which those colours are exchanged. It is right if the model leans more to yes where the "
        "object is there. Counting needs no binding."
    )
    conditions = ("test", "objects")
    takes_untrained = False
    asks_questions = True

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        self.canvas.require_describable("questions")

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
                rng = RandomStream("question", self.canvas.seed, count, trial)
                looks = self._looks(rng, count)
                objects = on_grid(rng, looks, side, across)
                colours = looks[0].colour, self._lure(looks)
                scenes = objects, _exchanged(objects, *colours)
                pixels = torch.from_numpy(np.stack([render(scene, side) for scene in scenes]))
                scores = store(pixels, partial(self._ask, model, pixels, looks[0].shape, colours))
                named = chosen_shares(scores["colour"])
                hits["colour"].append(named[list(self.canvas.colours).index(colours[0])])
                hits["search"].append(_search_hit(scores["search"]))
                hits["count"].append(chosen_shares(scores["count"])[count - 1])
                errors.append(self._colour_error(named, looks))
                report(position * trials + trial + 1)
            rows += self._rows(model.name, count, hits, np.array(errors))
        return sorted(rows, key=lambda row: ["colour", "search", "count"].index(row["test"]))

    def _looks(self, rng: RandomStream, count: int) -> list[Look]:
        """Samples the looks of a scene's objects.

        The first is the object asked about. No other has its shape.

        The colours are as different as the palette allows, and are dealt out at random. So no
        count or area of a colour tells which is the first object's.
        """
        palette = itertools.cycle(rng.shuffled(self.canvas.colours))
        colours = rng.shuffled(list(itertools.islice(palette, count)))
        shape, *other_shapes = rng.shuffled(self.canvas.shapes)
        shapes = [shape, *(rng.choice(other_shapes) for _ in range(count - 1))]
        return list(map(Look, colours, shapes))

    def _lure(self, looks: Sequence[Look]) -> str:
        """Returns another object's colour, or for a lone object a colour that is absent."""
        shown_first = [*(look.colour for look in looks), *self.canvas.colours]
        return next(colour for colour in shown_first if colour != looks[0].colour)

    def _ask(
        self, model: Answerer, pixels: Tensor, shape: str, colours: tuple[str, str]
    ) -> Features:
        """Returns the answers' scores. Those of the search are images x colours x (yes, no)."""
        images = as_floats(pixels).split(1)
        searches = [f"Is there a{'n' * (x[0] in 'aeiou')} {x} {shape}?" for x in colours]
        scores = {
            "colour": model.score(images[0], [colour_prompt(shape)], list(self.canvas.colours))[0],
            "count": model.score(images[0], ["How many objects are there?"], _COUNTS)[0],
        }
        found = [model.score(image, [x], ["yes", "no"])[0] for image in images for x in searches]
        return scores | {"search": torch.stack(found).view(2, 2, 2)}

    def _colour_error(self, chosen: NDArray[np.floating], looks: Sequence[Look]) -> list[float]:
        """Returns whether the answer is wrong, whether it is another object's colour, and the
        probability of that by chance.
        """
        colours = list(self.canvas.colours)
        others = [colours.index(colour) for colour in {x.colour for x in looks} - {looks[0].colour}]
        wrong = 1 - chosen[colours.index(looks[0].colour)]
        return [wrong, chosen[others].sum(), wrong * len(others) / (len(colours) - 1)]

    def _rows(
        self, name: str, count: int, hits: dict[str, list[float]], errors: NDArray[np.floating]
    ) -> list[Row]:
        tests = {
            "colour": (np.array(hits["colour"]), 1 / len(self.canvas.colours)),
            "search": (np.array(hits["search"]), 1 / 2),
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
        if test == "search":  # the two images hold one bag of features
            return {"unbound": 0.5, **above(hits - 0.5)}
        rate = math.ceil(count / len(self.canvas.colours)) / count  # of the commonest colour
        error = math.sqrt(rate * (1 - rate) / len(hits))
        return {"unbound": rate, "p": p_above_rate(hits, rate), "standard_error": error}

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


def _exchanged(objects: Sequence[Placed], first: str, second: str) -> list[Placed]:
    """Gives the first object the colour `second`, and one that had it the colour `first`."""
    colours = [item.look.colour for item in objects]
    if second in colours:
        colours[colours.index(second)] = first
    colours[0] = second
    pairs = zip(objects, colours, strict=True)
    return [item._replace(look=item.look._replace(colour=colour)) for item, colour in pairs]


def _search_hit(scores: Tensor) -> float:
    """Returns 1 if the log-odds of yes have a positive contrast s11 + s22 - s12 - s21.

    A liking for yes, or for one colour, cancels in it. A tie counts half.
    """
    yes, no = scores.double().clamp(min=_IMPOSSIBLE).unbind(2)
    log_odds = yes - no
    contrast = log_odds.trace() - log_odds.flip(0).trace()
    return 0.5 + 0.5 * float(contrast.round(decimals=6).sign())


def _misbinding(errors: NDArray[np.floating]) -> Row:
    """Returns the share of the wrong colours that another object has, and the share that chance
    gives.
    """
    wrong, misbound, expected = errors.sum(0).tolist()
    share = misbound / wrong if wrong else np.nan
    low, high = wilson_interval(share, wrong) if wrong else (np.nan, np.nan)
    row = {"errors": wrong, "misbound": share, "misbound_low": low, "misbound_high": high}
    return row | {"misbound_chance": expected / wrong if wrong else np.nan}
