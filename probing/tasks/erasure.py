"""Erasure: do the later layers need a layer's binding directions?

A probe on the last layer tells which of a scene's two colours is that of one shape. A bag of
features scores 0.5. The probe is fitted once, and tested while an earlier layer is edited.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Look, SyntheticImages, on_grid, place
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream
from probing.backbones.axes import as_tokens
from probing.features.cache import Features
from probing.features.embedding import chunks, embed_all, require_finite
from probing.intervention import Site, find_sites, intervene, on_tensor
from probing.measures.logistic import fit_logistic, principal_axes
from probing.measures.subspaces import binding_directions, energy_share, removals
from probing.measures.units import interval_columns
from probing.measures.verdicts import above, add_verdicts, p_above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, chance_line, curve, models, name_layers
from probing.plotting.panels import literal
from probing.plotting.words import listed, spaced, tested_models, where
from probing.result import Row, Units
from probing.tasks.base import Logged, Subject, Task

_TRAINING_SCENES = 1200
_ENERGY_SCENES = 96
_ROUNDS = 12  # of one-object images, in which each combination has the same place and area
_CONTROLS = ("random", "principal")


class ErasureTask(Task):
    """Removes a layer's binding directions, and tests whether the last layer suffers."""

    table = "erasure"
    title = "Erasure: are the binding directions needed?"
    caption = (
        "How often the last layer tells which of two colours is that of one shape, while "
        "directions are removed from every token of an earlier layer. The controls remove as "
        "much energy, along random directions or along the principal ones. A model that binds lies "
        "above the dotted line, and one that needs its binding directions falls further without "
        "them than under both controls."
    )
    conditions = ("removed",)
    ranks_by_readout = True

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        require(
            len(self.canvas.colours) > 1 and len(self.canvas.shapes) > 1,
            "erasure needs 2 colours and 2 shapes",
        )
        self.singles, self.codes = _single_objects(self.canvas)
        self.train, self.train_colours = _two_objects(self.canvas, "train", _TRAINING_SCENES)
        self.test, self.test_colours = _two_objects(self.canvas, "test", options.erasure_scenes)

    def measure(self, subject: Subject) -> list[Row]:
        whole = Subject(subject.backbone.to_the_end(), subject.options, subject.progress)
        trial = as_floats(torch.from_numpy(self.test[0])[None])
        layers = list(whole.backbone.run(trial))
        sites = self._edited_sites(whole, layers, trial)
        class_means = self._class_means(whole, sites)
        moments = self._moments(whole, sites)
        hits_of = self._fitted_probe(whole)

        unedited = hits_of(self._last_layer(whole, self.test, "unedited"))
        rows = []
        for layer, site in sites.items():
            mean, covariance = moments[layer]
            binding = binding_directions(class_means[layer], self.codes)
            outcomes = {"none": (0.0, unedited)}
            for removed, removal in removals(binding, covariance, self.options.seed).items():
                edit = partial(_remove, removal.float(), mean.float(), site.channels)
                with intervene(whole.backbone.module, {site.path: on_tensor(edit)}):
                    vectors = self._last_layer(whole, self.test, f"{layer} without {removed}")
                outcomes[removed] = energy_share(removal, covariance), hits_of(vectors)
            for removed, (energy, hits) in outcomes.items():
                row: Row = {"backbone": whole.backbone.name, "layer": layer, "removed": removed}
                row |= {"energy": energy, **interval_columns(hits, "accuracy")}
                row |= {"binding_directions": binding.shape[1], "read_at": layers[-1]}
                row |= {"unbound": 0.5, **above(_of_twins(hits) - 0.5), "p_needed": math.nan}
                if removed == "binding":
                    gaps = [_of_twins(outcomes[x][1] - hits) for x in _CONTROLS if x in outcomes]
                    row["p_needed"] = max(map(p_above, gaps), default=1.0)
                rows.append(row | {"depth": (layers.index(layer) + 1) / len(layers)})
        rows[0] |= {"task": "erasure, unedited", "units": Units(unedited[:0], unedited)}
        return rows

    def judge(self, rows: list[Row]) -> None:
        super().judge(rows)
        add_verdicts(rows, "needed", p="p_needed")

    def _edited_sites(self, subject: Subject, layers: list[str], trial: Tensor) -> dict[str, Site]:
        name = subject.backbone.name
        sites = find_sites(subject.backbone, trial)
        editable = [layer for layer in layers[:-1] or layers if layer in sites]
        for layer in self.options.layers or []:
            require(
                layer in sites,
                f"layers: {name} cannot be edited at {layer!r}; it can at {', '.join(sites)}",
            )
        chosen = [layer for layer in sites if layer in (self.options.layers or editable)]
        require(chosen, f"erasure: no layer of {name} is the output of one module")
        return {layer: sites[layer] for layer in chosen}

    def _tokens(self, subject: Subject, sites: dict[str, Site], pixels: Tensor) -> Features:
        """Returns all tokens at each site, [CLS] among them, B x N x C."""
        tokens = {}

        def keep(layer: str, output: Tensor) -> None:
            tokens[layer] = as_tokens(output, sites[layer].channels).to("cpu", copy=True).float()

        looks = {site.path: on_tensor(partial(keep, layer)) for layer, site in sites.items()}
        with intervene(subject.backbone.module, looks):
            subject.backbone.run(as_floats(pixels))
        require_finite(tokens, subject.backbone.name)
        return tokens

    def _class_means(self, subject: Subject, sites: dict[str, Site]) -> Features:
        """Combinations x C, over images and tokens."""
        store = subject.store(f"erasure: mean tokens at {sites}", self.canvas.side)

        def mean_tokens(pixels: Tensor) -> Features:
            return {x: tokens.mean(1) for x, tokens in self._tokens(subject, sites, pixels).items()}

        means = embed_all(
            self.singles,
            lambda pixels: store(pixels, partial(mean_tokens, pixels)),
            subject.counter(len(self.singles), "binding directions"),
        )
        return {layer: x.unflatten(0, (_ROUNDS, -1)).mean(0) for layer, x in means.items()}

    def _moments(
        self, subject: Subject, sites: dict[str, Site]
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns the mean and the covariance of the tokens of some training scenes."""
        sums: dict[str, Any] = dict.fromkeys(sites, 0)
        products: dict[str, Any] = dict.fromkeys(sites, 0)
        counts = dict.fromkeys(sites, 0)
        for _, pixels in chunks(
            SyntheticImages(self.canvas.side, self.train.objects[:_ENERGY_SCENES])
        ):
            for layer, tokens in self._tokens(subject, sites, pixels).items():
                tokens = tokens.flatten(0, 1).double()
                sums[layer] += tokens.sum(0)
                products[layer] += tokens.T @ tokens
                counts[layer] += len(tokens)
        means = {layer: sums[layer] / counts[layer] for layer in sites}
        return {
            layer: (mean, products[layer] / counts[layer] - mean.outer(mean))
            for layer, mean in means.items()
        }

    def _last_layer(self, subject: Subject, scenes: SyntheticImages, condition: str) -> Tensor:
        backbone = subject.backbone
        readout = subject.options.readout
        store = subject.store(f"erasure: {condition}, {readout}, {self.canvas}", self.canvas.side)

        def last_layer(pixels: Tensor) -> Features:
            layer, vectors = backbone.embed(as_floats(pixels), readout).popitem()
            return {layer: vectors}

        features = embed_all(
            scenes,
            lambda pixels: store(pixels, partial(last_layer, pixels)),
            subject.counter(len(scenes), condition),
        )
        require_finite(features, backbone.name)
        return features.popitem()[1].double()

    def _fitted_probe(self, subject: Subject) -> Any:
        """Returns a function from the test scenes' vectors to their hits. A tie counts half."""
        train = self._last_layer(subject, self.train, "unedited")
        require(
            train.std(0).any(), f"erasure: the last layer of {subject.backbone.name} is constant"
        )
        mean, axes = principal_axes(train)
        probe = fit_logistic((train - mean) @ axes, self.train_colours[:, 0], self.options.l2)

        def hits_of(vectors: Tensor) -> Any:
            right, wrong = probe.logits((vectors - mean) @ axes).gather(1, self.test_colours).T
            return (0.5 + 0.5 * (right - wrong).round(decimals=4).sign()).numpy()

        return hits_of

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        def draw(name: str, rows: pd.DataFrame, axis: Any) -> None:
            for removed, own in rows.groupby("removed", sort=False):
                curve(axis, own, "depth", "accuracy", f"{removed} removed", ("ci_low", "ci_high"))
            chance_line(axis, 0.5)
            axis.set(title=f"erasure: {literal(name)}", ylabel="accuracy", ylim=(0.3, 1.02))
            name_layers(axis, rows)

        return [partial(draw, name, rows) for name, rows in models(table)]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in tested_models(table):
            yield f"{name} {_answer(rows)}"

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            energies = rows.pivot(index="layer", columns="removed", values="energy")
            is_short = energies[list(_CONTROLS)].min(axis=1) < 0.95 * energies["binding"] - 1e-6
            if is_short.any():
                layers = listed(energies.index[is_short])
                yield (
                    f"{name}: at {layers}, all other directions hold less energy than the binding "
                    "ones."
                )

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/erasure_{row.removed}", row.accuracy


def _remove(removal: Tensor, mean: Tensor, channels: int, output: Tensor) -> Tensor:
    """Removes directions from a layer's output.

    The tokens keep their mean, so that only what differs between them is lost.
    """
    tokens = output.movedim(channels, -1)
    edited = tokens - (tokens - mean.to(tokens)) @ removal.to(tokens)
    return torch.empty_like(output).copy_(edited.movedim(-1, channels))


def _of_twins(hits: NDArray[np.floating]) -> NDArray[np.floating]:
    """Averages each scene with its twin. They share their colours, so they are one unit."""
    return np.asarray(hits.reshape(-1, 2).mean(1))


def _answer(rows: pd.DataFrame) -> str:
    unedited = rows[rows["removed"] == "none"].iloc[0]
    if not unedited["binds"]:
        return (
            f"is not shown to tell which shape has which colour even unedited "
            f"({unedited['accuracy']:.0%} right, against 50% without binding), so erasure shows "
            "nothing."
        )
    binding = rows[rows["removed"] == "binding"]
    needed = binding[binding["needed"]]
    worst = (needed if len(needed) else binding).sort_values("accuracy").iloc[0]
    controls = rows[rows["removed"].isin(_CONTROLS) & (rows["layer"] == worst["layer"])]
    score = (
        f"without them at {spaced(worst['layer'])}, {unedited['accuracy']:.0%} right becomes "
        f"{worst['accuracy']:.0%}, against {controls['accuracy'].min():.0%} in the lower control"
    )
    if needed.empty:
        return f"is not shown to need its binding directions more than others ({score})."
    return f"needs its binding directions {where(binding['layer'], binding['needed'])} ({score})."


def _single_objects(canvas: Canvas) -> tuple[SyntheticImages, Tensor]:
    """Returns the images, and each combination's colour and shape as 2 x combinations numbers."""
    codes = list(itertools.product(range(len(canvas.colours)), range(len(canvas.shapes))))
    looks = [Look(canvas.colours[colour], canvas.shapes[shape]) for colour, shape in codes]
    box = canvas.box(2)
    objects = []
    for number in range(_ROUNDS):
        rng = RandomStream("erasure", canvas.seed, "single", number)
        corner = rng.integer(0, canvas.side - box), rng.integer(0, canvas.side - box)
        spot = place(rng, looks[0], corner, box, (0.7, 1.0))
        objects += [(spot._replace(look=look),) for look in looks]
    return SyntheticImages(canvas.side, list(objects)), torch.tensor(codes).T


def _two_objects(canvas: Canvas, split: str, count: int) -> tuple[SyntheticImages, Tensor]:
    """Returns the scenes, and for each the colour of the first shape and the other colour.

    Each scene is followed by its twin, in which the two colours have traded shapes. So a liking
    for some colour scores exactly 0.5.
    """
    target, *others = canvas.shapes
    scenes = []
    colours = []
    for number in range(count // 2):
        rng = RandomStream("erasure", canvas.seed, split, number)
        pair = rng.shuffled(range(len(canvas.colours)))[:2]
        shapes = target, rng.choice(others)
        for own in (pair, pair[::-1]):
            looks = [Look(canvas.colours[c], shape) for c, shape in zip(own, shapes, strict=True)]
            scenes.append(on_grid(rng, looks, canvas.side, across=2, box=canvas.box(2)))
            colours.append(own)
    return SyntheticImages(canvas.side, scenes), torch.tensor(colours)
