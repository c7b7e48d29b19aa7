"""Foils: does a photograph's caption beat a false one that differs in a few words?

The text alone often gives the answer away, since false captions read less naturally. So each score
stands beside that with the images shuffled. Only an item whose two captions have the same words
needs binding, and it has a harder rival too: a lookalike, which is the other image whose caption
shares the most words. A bag of features may follow its liking for a text more closely on an image
that has the right features.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.readers.images import fit_image, read_image
from datamodules.readers.published_tests import Foil, read_foils
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream, stable_hash
from probing.backbones import Backbone
from probing.backbones.answerers import Answerer, as_answerer
from probing.features.cache import Features
from probing.measures.units import percentile_interval, wilson_interval
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, bars, models
from probing.plotting.words import listed
from probing.result import Row, Units
from probing.tasks.base import Logged, Subject, Task
from probing.tasks.towers import image_vectors, text_vectors

Hits = NDArray[np.floating]
"""For each item: 1 if the caption wins, 0 if the foil does, and 0.5 for a tie."""
_RESAMPLES = 2000
_ARTICLES = {"an": "a"}


class _Outcomes(NamedTuple):
    own: Hits
    shuffled: Hits
    lookalike: Hits  # of the items that need binding


class FoilTask(Task):
    """Tests whether a model prefers a photograph's caption to a false one."""

    table = "foils"
    title = "Foils: does a true caption beat a false one?"
    caption = (
        "How often a photograph's caption is preferred to a false one, with 95% intervals. Higher "
        "is better. The dash is the score with the images shuffled, which the text alone gives "
        "away, so only the part of a bar above its dash comes from seeing."
    )
    takes_untrained = False
    asks_questions = True
    score = ("binding_accuracy", "", "")
    conditions = ("part",)
    reads = "items"

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        assert files.items is not None
        every = read_foils(files.items, files.images)
        absent = Counter(item.part for item in every if not item.image)
        self.missing = {item.part: absent[item.part] for item in every}
        self.items: list[Foil] = []
        for part in self.missing:
            own = [item for item in every if item.part == part and item.image]
            chosen = RandomStream("foils", options.seed, part).shuffled(range(len(own)))
            self.items += [own[index] for index in sorted(chosen[: options.foil_items])]

        paths = [item.image for item in self.items if item.image]
        number_of = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        require(len(number_of) > 1, f"--items: {files.items} needs two or more images to shuffle")
        self.images: list[Path] = list(number_of)
        self.image_of = np.array([number_of[path] for path in paths])
        self.needs_binding = np.array([_words(x.caption) == _words(x.foil) for x in self.items])
        self.lookalike_of = self._lookalikes()

    def _lookalikes(self) -> dict[int, int]:
        """Finds for each item that needs binding another image with a like caption.

        A rare word counts more than a common one.
        """
        column_of: dict[str, int] = {}
        cells = [
            (row, column_of.setdefault(word, len(column_of)))
            for row, item in enumerate(self.items)
            for word in _words(item.caption)
        ]
        shape = len(self.items), len(column_of)
        has_word = sparse.csr_array((np.ones(len(cells)), np.reshape(cells, (-1, 2)).T), shape)
        rarity = np.log((1 + len(self.items)) / has_word.sum(0))
        weighted = sparse.csr_array(has_word * rarity)
        lengths = np.sqrt((weighted * weighted).sum(1)).clip(min=1e-9)
        lookalikes = {}
        for index in np.flatnonzero(self.needs_binding).tolist():
            likeness = weighted @ weighted[[index]].toarray()[0] / lengths
            likeness[self.image_of == self.image_of[index]] = -1
            lookalikes[index] = int(self.image_of[likeness.argmax()])
        return lookalikes

    def check(self, backbone: Backbone) -> None:
        if not _generates(backbone):
            backbone.dual_encoder(self.table, self.canvas.side)

    def measure(self, subject: Subject) -> list[Row]:
        measured = self._of_generative if _generates(subject.backbone) else self._of_towers
        outcomes = measured(subject)
        parts = np.array([item.part for item in self.items])
        rows = []
        for part, missing in self.missing.items():
            own = parts == part
            row: Row = {"backbone": subject.backbone.name, "part": part}
            row |= {"items": int(own.sum()), "missing": missing}
            row |= self._accuracy(outcomes.own, own) | {"blind": _mean(outcomes.shuffled[own])}
            row |= self._against_rivals(outcomes, own & self.needs_binding)
            if own.any():
                by_image = self._by_image(outcomes.own, own)
                row |= {"task": f"foils, {part}", "units": Units(by_image[:0], by_image)}
            rows.append(row)
        return rows

    def _against_rivals(self, outcomes: _Outcomes, chosen: NDArray[np.bool_]) -> Row:
        row: Row = {"binding_items": int(chosen.sum())}
        row["binding_accuracy"] = _mean(outcomes.own[chosen])
        if not chosen.any():
            return row | {"unbound": math.nan, "p": math.nan}
        rivals = outcomes.shuffled, outcomes.lookalike
        return row | {
            "unbound": max(_mean(rival[chosen]) for rival in rivals),
            **above(*(self._by_image(outcomes.own - rival, chosen) for rival in rivals)),
        }

    def _of_towers(self, subject: Subject) -> _Outcomes:
        """Scores a dual encoder.

        In the shuffled control, each item gets the mean over all other images.
        """
        encoder = subject.backbone.dual_encoder(self.table, self.canvas.side)
        images = image_vectors(encoder, map(read_image, self.images), len(self.images), subject)
        texts = list(dict.fromkeys(text for x in self.items for text in (x.caption, x.foil)))
        vector_of = dict(zip(texts, text_vectors(encoder, texts, subject), strict=True))
        outcomes = _Outcomes(*np.zeros((3, len(self.items))))
        for index, item in enumerate(self.items):
            on_each = _hits(images @ (vector_of[item.caption] - vector_of[item.foil]))
            outcomes.own[index] = on_each[self.image_of[index]]
            outcomes.shuffled[index] = np.delete(on_each, self.image_of[index]).mean()
            if index in self.lookalike_of:
                outcomes.lookalike[index] = on_each[self.lookalike_of[index]]
        return outcomes

    def _of_generative(self, subject: Subject) -> _Outcomes:
        """Scores a generative model, which sees each image once.

        In the shuffled control, each item gets one other image.
        """
        model = as_answerer(subject.backbone, self.table)
        side = model.fixed_size or self.canvas.side
        order = RandomStream("shuffled images", self.options.seed).shuffled(range(len(self.images)))
        other_of = dict(zip(order, [*order[1:], order[0]], strict=True))
        outcomes = _Outcomes(*np.zeros((3, len(self.items))))
        shown_with = defaultdict(list)  # an image's items, each with the hits that it counts in
        for index, image in enumerate(self.image_of.tolist()):
            shown_with[image].append((index, outcomes.own))
            shown_with[other_of[image]].append((index, outcomes.shuffled))
        for index, image in self.lookalike_of.items():
            shown_with[image].append((index, outcomes.lookalike))

        store = subject.store_of(model, "foils", side)
        report = subject.counter(len(self.images), "foils")
        for image, path in enumerate(self.images):
            pixels = torch.from_numpy(fit_image(read_image(path), side))[None]
            items = [self.items[index] for index, _ in shown_with[image]]
            texts = [text for item in items for text in (item.caption, item.foil)]
            of_texts = torch.tensor(list(stable_hash(texts).to_bytes(8)), dtype=torch.uint8)
            key = torch.cat([pixels.flatten(), of_texts])
            scores = store(key, partial(_likelihoods, model, pixels, texts))["texts"].view(-1, 2)
            found = _hits(scores[:, 0] - scores[:, 1])
            for (index, hits), hit in zip(shown_with[image], found, strict=True):
                hits[index] = hit
            report(image + 1)
        return outcomes

    def _by_image(self, values: Hits, chosen: NDArray[np.bool_]) -> NDArray[np.floating]:
        """Items that share an image are not independent, so they are one unit."""
        return np.asarray(pd.Series(values[chosen]).groupby(self.image_of[chosen]).mean())

    def _accuracy(self, hits: Hits, chosen: NDArray[np.bool_]) -> Row:
        """Returns the accuracy over items, as it is published. Its interval resamples images."""
        if not chosen.any():
            return dict.fromkeys(("accuracy", "ci_low", "ci_high"), math.nan)
        by_image = pd.Series(hits[chosen]).groupby(self.image_of[chosen])
        sums = by_image.sum().to_numpy()
        counts = by_image.size().to_numpy()

        def accuracy(images: NDArray[np.integer]) -> float:
            return float(sums[images].sum() / counts[images].sum())

        low, high = percentile_interval(accuracy, len(sums), _RESAMPLES, self.options.seed)
        if low == high:  # every resample agrees
            low, high = wilson_interval(low, len(sums))
        return {"accuracy": _mean(hits[chosen]), "ci_low": low, "ci_high": high}

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        def draw(axis: Any) -> None:
            bars(axis, table, "part", "accuracy", "blind", "images shuffled")
            axis.set(title="foils: accuracy", ylim=(0, 1.02))

        return [draw]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        task = "a photograph's caption from one with the same words in other places"
        for name, rows in models(table):
            tested = rows[rows["binding_items"] > 0]
            if tested.empty:
                accuracy, blind = (
                    _mean_over_items(rows, x, "items") for x in ("accuracy", "blind")
                )
                yield (
                    f"{name} prefers the true caption in {accuracy:.0%} of the items, against "
                    f"{blind:.0%} with the images shuffled. That is no test of binding, since no "
                    "foil has the same words as its caption."
                )
                continue
            shown = tested[tested["binds"]] if tested["binds"].any() else tested
            accuracy = _mean_over_items(shown, "binding_accuracy", "binding_items")
            unbound = _mean_over_items(shown, "unbound", "binding_items")
            verb = "tells" if tested["binds"].any() else "is not shown to tell"
            yield (
                f"{name} {verb} {task} ({accuracy:.0%} of {shown['binding_items'].sum():,} such "
                f"items in {listed(shown['part'])}, against {unbound:.0%} with other images)."
            )

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table.dropna(subset="accuracy")):
            scores = [f"{x.accuracy:.2f} on {x.part} ({x.blind:.2f})" for x in rows.itertuples()]
            yield f"{name}: the accuracy, with that for shuffled images, is {listed(scores)}."
        parts = table.drop_duplicates("part")
        if missing := parts["missing"].sum():
            yield f"{missing:,} items are left out, since their images are absent."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"foils/{row.part}", row.accuracy


def _generates(backbone: Backbone) -> bool:
    """Returns whether a model scores text by generating it.

    A module of the user's that can do both is read by its towers.
    """
    module = backbone.module
    can_score = callable(getattr(module, "score", None)) and not hasattr(module, "encode_text")
    return isinstance(backbone, Answerer) or can_score


def _likelihoods(model: Answerer, pixels: Tensor, texts: list[str]) -> Features:
    return {"texts": model.score_captions(as_floats(pixels), texts)[0]}


def _hits(leads: Tensor) -> Hits:
    """Returns whether each caption is ahead of its foil, with 0.5 for a tie.

    Rounding errors do not break a tie.
    """
    return (0.5 + 0.5 * leads.double().nan_to_num(0).round(decimals=6).sign()).numpy()


def _words(text: str) -> Counter[str]:
    return Counter(_ARTICLES.get(word, word) for word in re.findall(r"\w+", text.casefold()))


def _mean(values: Hits) -> float:
    return float(values.mean()) if len(values) else math.nan


def _mean_over_items(rows: pd.DataFrame, column: str, counts: str) -> float:
    return float((rows[column] * rows[counts]).sum() / rows[counts].sum())
