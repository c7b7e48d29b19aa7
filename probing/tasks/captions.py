"""Captions: does the text side tie each colour to its shape?

Each test is put twice, with images on which the two captions trade truth. So a liking for a word,
an order or a template scores 0.5.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Drawn, Look, Placed, place
from datamodules.utils.draws import Draws
from datamodules.utils.errors import require
from datamodules.vocabulary import COLOURS
from probing.backbones import Backbone
from probing.backbones.base import DualEncoder
from probing.backbones.identity import digest
from probing.device import evaluating, exact_float32
from probing.features.cache import Features
from probing.features.embedding import embed_all, store_for
from probing.measures.units import mean_with_interval
from probing.options import ProbeOptions
from probing.result import Row, Units
from probing.tasks.base import Subject, Task

TEMPLATES = ("{}", "an image of {}", "a drawing with {}")
_RIDGE = 0.1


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
    table, takes_untrained = "captions", False

    def __init__(self, canvas: Canvas, options: ProbeOptions) -> None:
        require({*canvas.colours} <= {*COLOURS}, "colours: captions need colours that have names")
        require(
            len(canvas.colours) > 3 and len(canvas.shapes) > 1,
            "captions need 4 colours and 2 shapes",
        )
        self.canvas, self.counts, self.trials = (
            canvas,
            options.caption_objects,
            options.caption_trials,
        )
        self._held = {
            Look(colour, canvas.shapes[0]) for colour in canvas.colours[: len(canvas.colours) // 2]
        }

    def check(self, backbone: Backbone) -> None:
        backbone.dual_encoder()

    def stimuli(self, side: int) -> tuple[Drawn, list[_Question]]:
        """Further trials of two objects, under the test `train`, are for the linear map alone."""
        images, questions = Drawn(side, []), list[_Question]()
        plan = [(count, trial, False) for count in self.counts for trial in range(self.trials)]
        plan += [
            (2, self.trials + n, True) for n in range(2 * self.trials * (max(self.counts) > 1))
        ]
        for count, trial, is_extra in plan:
            draws, is_unseen = (
                Draws("caption", self.canvas.seed, count, trial),
                not is_extra and trial % 2 == 1,
            )
            while True:
                (c1, c2, absent, *others), (s1, s2, *_) = map(
                    draws.shuffled, (self.canvas.colours, self.canvas.shapes)
                )
                true, swapped = (Look(c1, s1), Look(c2, s2)), (Look(c1, s2), Look(c2, s1))
                if bool(self._held & {*true, *swapped}) == is_unseen:
                    break
            rest = [
                Look(draws.choice(others), draws.choice(self.canvas.shapes))
                for _ in range(count - 2)
            ]
            scenes = [true, swapped, *[(Look(absent, s1), true[1])] * (not is_extra)]
            spots, a = self._spots(draws, side, count), len(images)
            images.objects += [
                tuple(
                    spot._replace(look=look)
                    for spot, look in zip(spots, [*own, *rest], strict=False)
                )
                for own in scenes
            ]
            asked: list[tuple[str, int, Sequence[Look], Sequence[Look]]] = [
                ("feature", a + 2, true[:1], scenes[-1][:1]),
                ("conjunction", a + 1, true[:1], swapped[:1]),
            ]
            asked = [] if is_extra else asked
            for order in (1, -1) if count > 1 else ():
                asked.append(
                    ("train" if is_extra else "swapped", a + 1, true[::order], swapped[::order])
                )
            questions += [
                _Question(test, count, trial, is_unseen, a, b, _phrase(*first), _phrase(*second))
                for test, b, first, second in asked
            ]
        return images, questions

    def _spots(self, draws: Draws, side: int, count: int) -> list[Placed]:
        """On a grid for the most objects, so that their size does not change with their number."""
        across = max(2, math.ceil(math.sqrt(max(self.counts))))
        box, cells = side // across, draws.shuffled(range(across**2))[:count]
        corners = [(cell % across * box, cell // across * box) for cell in cells]
        return [place(draws, Look("", ""), corner, box, (0.7, 1.0)) for corner in corners]

    @torch.no_grad()
    def measure(self, subject: Subject) -> list[Row]:
        towers = subject.backbone.dual_encoder()
        images, questions = self.stimuli(towers.side or self.canvas.side)
        phrases = sorted({text for q in questions for text in (q.first, q.second)})
        with evaluating(towers.module), exact_float32():
            seen, said = (
                _image_vectors(towers, images, subject),
                _text_vectors(towers, phrases, subject),
            )
        texts = dict(zip(phrases, said, strict=True))
        gaps = torch.stack([texts[q.first] - texts[q.second] for q in questions])
        a, b = (seen[[q[side] for q in questions]] for side in (4, 5))
        right = _accuracy((a * gaps).sum(1), (b * gaps).sum(1))
        scores: dict[tuple[str, int], dict[int, list[float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        mapped = _mapped(a, b, gaps, questions)
        for at, q in enumerate(questions):
            if q.test != "train":
                scores[q.test, q.objects][q.trial].append(float(right[at]))
            if q.test == "swapped" and q.is_unseen:
                scores["swapped_mapped", q.objects][q.trial].append(float(mapped[at]))
        rows = []
        for (test, count), trials in sorted(scores.items()):
            values = np.array([np.mean(own) for own in trials.values()])
            figures = dict(
                zip(("accuracy", "ci_low", "ci_high"), mean_with_interval(values), strict=True)
            )
            row = {"backbone": subject.backbone.name, "test": test, "objects": count, **figures}
            row |= {"trials": len(values), "units": Units(values[:0], values)}
            rows.append(row | ({"task": f"captions, {count} objects"} if test == "swapped" else {}))
        return rows


def _image_vectors(towers: DualEncoder, images: Drawn, subject: Subject) -> Tensor:
    weights, cache = digest(list(towers.module.named_parameters())), subject.cache
    is_known = towers.side is not None  # a user's `encode_image` need not be what `forward` is
    store = (
        store_for(subject.backbone, f"joint {weights}", images.side, cache)
        if cache and is_known
        else None
    )

    def embed(pixels: Tensor) -> Features:
        def compute() -> Features:
            return {
                "joint": towers.image(as_floats(pixels).to(subject.backbone.device)).float().cpu()
            }

        return store.get(pixels, compute) if store else compute()

    return F.normalize(
        embed_all(images, embed, subject.counter(len(images)))["joint"].double(), dim=1
    )


def _text_vectors(towers: DualEncoder, phrases: list[str], subject: Subject) -> Tensor:
    """Each phrase's mean over the templates."""
    texts, parts = [form.format(phrase) for phrase in phrases for form in TEMPLATES], []
    for first in range(0, len(texts), 48):
        parts.append(F.normalize(towers.text(texts[first : first + 48]).cpu().double(), dim=1))
        subject.progress(f"{subject.backbone.name}: captions", first + len(parts[-1]), len(texts))
    return F.normalize(torch.cat(parts).unflatten(0, (-1, len(TEMPLATES))).mean(1), dim=1)


def _accuracy(on_a: Tensor, on_b: Tensor) -> Tensor:
    """From how far each image prefers the first caption. A tie counts half."""
    return 0.5 + (on_a.round(decimals=7).sign() - on_b.round(decimals=7).sign()) / 4


def _mapped(a: Tensor, b: Tensor, gaps: Tensor, questions: list[_Question]) -> Tensor:
    """The accuracy of image · M text, for the M that ridge regression fits to the seen swaps."""
    rows = [
        at for at, q in enumerate(questions) if q.test in ("train", "swapped") and not q.is_unseen
    ]
    if not rows:
        return torch.full((len(gaps),), torch.nan)
    centre, gaps = (a[rows] + b[rows]).mean(0) / 2, F.normalize(gaps, dim=1, eps=1e-6)
    a, b = F.normalize(a - centre, dim=1), F.normalize(b - centre, dim=1)
    x, t, sign = torch.cat([a[rows], b[rows]]), gaps[rows].repeat(2, 1), a.new_tensor([1, -1])
    kernel = (x @ x.T) * (t @ t.T) + _RIDGE * torch.eye(len(x))
    weights = torch.linalg.solve(kernel, sign.repeat_interleave(len(rows)))
    mapped = gaps @ (t.T * weights) @ x
    return _accuracy((a * mapped).sum(1), (b * mapped).sum(1))
