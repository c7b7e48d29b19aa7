"""Captions: does the text side tie each colour to its shape?

A trial has two images, and two captions that trade truth between them. It is right if the contrast
s11 + s22 - s12 - s21 of their four similarities is positive. A liking for one caption cancels in
that, so it neither earns a score nor hides one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from datamodules.synthetic.stimuli import Look, Placed, SyntheticImages, place
from datamodules.utils.random_streams import RandomStream
from probing.backbones import Backbone
from probing.backbones.base import DualEncoder
from probing.measures.units import interval_columns
from probing.measures.verdicts import NEEDS_NO_BINDING, above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_objects
from probing.plotting.words import by_count, listed, tested_models
from probing.result import Row, Units
from probing.tasks.base import Logged, Subject, Task
from probing.tasks.towers import image_vectors, text_vectors

TEMPLATES = ("{}", "an image of {}", "a drawing with {}")
_RIDGE = 0.1
_MAP_TRIALS = 64  # at most


class _Question(NamedTuple):
    """`first` is true of image a and `second` of image b, and neither of the other."""

    test: str
    objects: int
    trial: int
    is_unseen: bool  # it names a combination that the linear map is never trained on
    a: int
    b: int
    first: str
    second: str


def _phrase(*looks: Look) -> str:
    return " and ".join(f"a{'n' * (x.colour[0] in 'aeiou')} {x.colour} {x.shape}" for x in looks)


class CaptionTask(Task):
    """Tests whether a text tower matches each image with the caption that binds rightly."""

    table = "captions"
    title = "Captions: does the text side bind?"
    caption = (
        'feature: "a red circle" beats an absent colour. conjunction: it beats "a red square". '
        "swapped: the true caption of two objects beats the one with their shapes exchanged. "
        "swapped_mapped: the same after a learned linear map on the text side, on combinations "
        "that it never saw. If only that succeeds, both towers bind, and their alignment does not. "
        "Higher is better, and a model that binds lies above the dotted line."
    )
    conditions = ("test", "objects")
    takes_untrained = False

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        self.canvas.require_describable("captions")
        first_half = self.canvas.colours[: len(self.canvas.colours) // 2]
        self._held_out = {Look(colour, self.canvas.shapes[0]) for colour in first_half}

    def check(self, backbone: Backbone) -> None:
        backbone.dual_encoder(self.table, self.canvas.side)

    def measure(self, subject: Subject) -> list[Row]:
        encoder = subject.backbone.dual_encoder(self.table, self.canvas.side)
        images, questions = self.stimuli(encoder.side)
        phrases = sorted({text for x in questions for text in (x.first, x.second)})
        pictures = (Image.fromarray(images[index]) for index in range(len(images)))
        of_images = image_vectors(encoder, pictures, len(images), subject)
        of_phrases = _text_vectors(encoder, phrases, subject)

        vector_of = dict(zip(phrases, of_phrases, strict=True))
        gaps = torch.stack([vector_of[x.first] - vector_of[x.second] for x in questions])
        a = of_images[[question.a for question in questions]]
        b = of_images[[question.b for question in questions]]
        outcomes = _outcomes((a * gaps).sum(1), (b * gaps).sum(1)).tolist()
        mapped_outcomes = _mapped(a, b, gaps, questions).tolist()
        scores: dict[tuple[str, int], dict[int, list[list[float]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for question, plain, mapped in zip(questions, outcomes, mapped_outcomes, strict=True):
            if question.test != "train":
                scores[question.test, question.objects][question.trial].append(plain)
            if question.test == "swapped" and question.is_unseen:
                scores["swapped_mapped", question.objects][question.trial].append(mapped)

        rows = []
        for (test, count), trials in sorted(scores.items()):
            values, by_image = np.array([np.mean(own, 0) for own in trials.values()]).T
            row: Row = {"backbone": subject.backbone.name, "test": test, "objects": count}
            row |= interval_columns(values, "accuracy") | {"image_accuracy": by_image.mean()}
            row |= {"trials": len(values), "units": Units(values[:0], values)}
            # The two images of a question hold the same features, unless one names an absent one.
            needs_binding = test != "feature" and count > 1
            row |= {"unbound": 0.5, **above(values - 0.5)} if needs_binding else NEEDS_NO_BINDING
            if test == "swapped":
                row["task"] = f"captions, {count} objects"
            rows.append(row)
        return rows

    def stimuli(self, side: int) -> tuple[SyntheticImages, list[_Question]]:
        """Returns the images and their captions.

        Further trials of two objects, under the test `train`, are for the linear map alone.
        """
        counts = self.options.caption_objects
        trials = self.options.caption_trials
        plan = [(count, trial) for count in counts for trial in range(trials)]
        if max(counts) > 1:
            plan += [(2, trial) for trial in range(trials, trials + min(2 * trials, _MAP_TRIALS))]
        images = SyntheticImages(side, [])
        questions = []
        for count, trial in plan:
            questions += self._add_trial(images, count, trial)
        return images, questions

    def _add_trial(self, images: SyntheticImages, count: int, trial: int) -> list[_Question]:
        """Adds a scene, the one with two shapes exchanged, and the one with another colour."""
        is_for_the_map = trial >= self.options.caption_trials
        is_unseen = not is_for_the_map and trial % 2 == 1
        rng = RandomStream("caption", self.canvas.seed, count, trial)
        while True:
            colour_1, colour_2, absent, *other_colours = rng.shuffled(self.canvas.colours)
            shape_1, shape_2, *_ = rng.shuffled(self.canvas.shapes)
            true = [Look(colour_1, shape_1), Look(colour_2, shape_2)]
            swapped = [Look(colour_1, shape_2), Look(colour_2, shape_1)]
            if bool(self._held_out & {*true, *swapped}) == is_unseen:
                break
        recoloured = [Look(absent, shape_1), true[1]]
        rest = [
            Look(rng.choice(other_colours), rng.choice(self.canvas.shapes))
            for _ in range(count - 2)
        ]
        spots = self._spots(rng, images.side, count)
        first = len(images)
        for looks in [true, swapped] if is_for_the_map else [true, swapped, recoloured]:
            pairs = zip(spots, [*looks, *rest], strict=False)
            images.objects.append(tuple(spot._replace(look=look) for spot, look in pairs))

        def question(test: str, other: int, right: list[Look], wrong: list[Look]) -> _Question:
            phrases = _phrase(*right), _phrase(*wrong)
            return _Question(test, count, trial, is_unseen, first, first + other, *phrases)

        questions = []
        if not is_for_the_map:
            questions.append(question("feature", 2, true[:1], recoloured[:1]))
            questions.append(question("conjunction", 1, true[:1], swapped[:1]))
        if count > 1:
            test = "train" if is_for_the_map else "swapped"
            questions.append(question(test, 1, true, swapped))
            questions.append(question(test, 1, true[::-1], swapped[::-1]))
        return questions

    def _spots(self, rng: RandomStream, side: int, count: int) -> list[Placed]:
        """Places objects on a grid for the most of them, so that their size does not change with
        their number.
        """
        across = max(2, math.ceil(math.sqrt(max(self.options.caption_objects))))
        box = side // across
        cells = rng.shuffled(range(across**2))[:count]
        corners = [(cell % across * box, cell // across * box) for cell in cells]
        return [place(rng, Look("", ""), corner, box, (0.7, 1.0)) for corner in corners]

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return [by_objects(rows, test) for test, rows in table.groupby("test", sort=False)]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        task = "a caption from one whose colours and shapes are exchanged"
        for name, rows in tested_models(table[table["test"] == "swapped"]):
            yield f"{name} {by_count(rows, f'tells {task}', f'is not shown to tell {task}')}"

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for (name, test), rows in table.groupby(["backbone", "test"]):
            scores = listed([f"{x.accuracy:.2f} with {x.objects}" for x in rows.itertuples()])
            yield f"{name}: on {test} captions, the accuracy is {scores} objects."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"captions/{row.test}_{row.objects}", row.accuracy


def _text_vectors(encoder: DualEncoder, phrases: list[str], subject: Subject) -> Tensor:
    """Returns each phrase's mean over the templates."""
    texts = [template.format(phrase) for phrase in phrases for template in TEMPLATES]
    vectors = text_vectors(encoder, texts, subject)
    return F.normalize(vectors.unflatten(0, (-1, len(TEMPLATES))).mean(1), dim=1)


def _outcomes(on_a: Tensor, on_b: Tensor) -> Tensor:
    """Takes how far each image prefers the first caption, and returns two scores for each question.

    The first says whether the contrast is positive. The second is the share of the two images that
    prefer their own caption. A tie counts half.
    """
    of_contrast, of_a, of_b = torch.stack([on_a - on_b, on_a, -on_b]).round(decimals=7).sign()
    return 0.5 + torch.stack([of_contrast / 2, (of_a + of_b) / 4], 1)


def _mapped(a: Tensor, b: Tensor, gaps: Tensor, questions: list[_Question]) -> Tensor:
    """Returns the outcomes of image · M text, for an M that is fitted to the seen swaps."""
    seen = [
        row for row, x in enumerate(questions) if x.test in ("train", "swapped") and not x.is_unseen
    ]
    if not seen:
        return torch.full((len(gaps), 2), torch.nan)
    centre = (a[seen] + b[seen]).mean(0) / 2
    a = F.normalize(a - centre, dim=1)
    b = F.normalize(b - centre, dim=1)
    gaps = F.normalize(gaps, dim=1, eps=1e-6)
    signs = a.new_tensor([1, -1]).repeat_interleave(len(seen))
    mapped = gaps @ _ridge_map(torch.cat([a[seen], b[seen]]), gaps[seen].repeat(2, 1), signs)
    return _outcomes((a * mapped).sum(1), (b * mapped).sum(1))


def _ridge_map(images: Tensor, texts: Tensor, signs: Tensor) -> Tensor:
    """Returns the M for which text M · image is nearest each sign.

    Conjugate gradients never form the kernel of all pairs of rows, so memory grows linearly.
    """

    def map_of(weights: Tensor) -> Tensor:
        return (texts.T * weights) @ images

    def kernel_times(vector: NDArray[np.floating]) -> NDArray[np.floating]:
        weights = torch.tensor(vector).flatten()
        return (((texts @ map_of(weights)) * images).sum(1) + _RIDGE * weights).numpy()

    kernel = LinearOperator((len(signs), len(signs)), kernel_times, dtype=float)
    weights, _ = cg(kernel, signs.numpy(), rtol=1e-12)
    return map_of(torch.from_numpy(weights))
