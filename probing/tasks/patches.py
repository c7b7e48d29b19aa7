"""Patches: do two tokens belong to one object?"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from datamodules.options import DataOptions
from datamodules.sample import SceneSet
from datamodules.scenes import SceneDataModule
from datamodules.synthetic.close_ups import CloseUps
from datamodules.synthetic.stimuli import Canvas
from datamodules.utils.draws import Draws
from datamodules.utils.errors import require
from probing.features.tokens import TokenChunks
from probing.heads import PatchProbe
from probing.measures.patch_pairs import (
    SCORES,
    Labelled,
    labelled_patches,
    patch_scores,
    squared_distances,
)
from probing.measures.units import best_on_validation, interval_columns
from probing.options import ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, models
from probing.plotting.panels import literal, panels
from probing.result import Result, Row, Units
from probing.tasks.base import FurtherTask, Logged, Progress, Subject

_SAMPLED = 32  # patches of each image in a step
_BATCH = 12  # images in a step


@dataclass
class _Part:
    """Some scenes of a set, as `Images`. Only the labelled patches of their masks are kept."""

    scenes: SceneSet
    members: Sequence[int]

    def __post_init__(self) -> None:
        self._labelled: dict[int, list[Labelled]] = {}

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return self.scenes[self.members[index]].image

    def labelled(self, side: int) -> list[Labelled]:
        if side not in self._labelled:
            scenes = map(self.scenes.__getitem__, self.members)
            self._labelled[side] = [
                labelled_patches(np.asarray(x.mask), x.classes, side) for x in scenes
            ]
        return self._labelled[side]


class PatchTask(FurtherTask):
    """A fifth of the training images choose the layer. Scores are means over test images."""

    table = "patches"
    title = "Patches: do two belong to one object?"
    caption = (
        "The AUC within each test image: among all pairs of patches, among those equally far "
        "apart, and among those of one class."
    )
    needs_untrained = True
    takes_scenes = True

    def __init__(self, canvas: Canvas, options: ProbeOptions, root: Path | None) -> None:
        count = options.patch_images
        train: SceneSet = CloseUps(canvas, "train", count)
        test: SceneSet = CloseUps(canvas, "test", count // 2)
        if root:
            data = SceneDataModule(DataOptions(root=str(root), image_size=canvas.side, fit="crop"))
            train = data.scenes("train")
            test = data.scenes("test")
            require(len(train) > 4 and len(test), f"--scenes: {data.describe()} are too few")
            require(test[0].mask is not None, f"--scenes: {root} has no masks")
            data.inspect(is_whole=False)
        draws = Draws("patches", options.seed)
        order, tested = (draws.shuffled(range(len(x))) for x in (train, test))
        held = len(order[:count]) // 5
        self.train = _Part(train, order[held:count])
        self.val = _Part(train, order[:held])
        self.test = _Part(test, tested[: count // 2])
        self._sides: set[int] = set()
        require(
            any(len(np.unique(np.maximum(test[index].mask, 0))) > 2 for index in self.test.members),  # type: ignore[arg-type]
            f"--scenes: no test scene of {root} has two objects, so no two patches lie on "
            "different objects",
        )

    @cached_property
    def example(self) -> tuple[int, tuple[float, float]]:
        """A test image with a few objects, and a place in its largest, in shares of a side."""
        scenes = self.test.labelled(16)
        at = next((n for n, x in enumerate(scenes) if 2 <= len(set(x.objects)) <= 5), 0)
        if not len(scenes[at].cells):
            return at, (0.5, 0.5)
        own = scenes[at].objects == np.bincount(scenes[at].objects).argmax()
        cell = scenes[at].cells[own][squared_distances(scenes[at])[own][:, own].sum(1).argmin()]
        return at, ((cell // 16 + 0.5) / 16, (cell % 16 + 0.5) / 16)

    @torch.inference_mode(False)
    def measure(self, subject: Subject) -> list[Row]:
        name = subject.backbone.name
        options = subject.options
        with tempfile.TemporaryDirectory() as folder:
            train, val, test = (
                TokenChunks(
                    subject.backbone,
                    part,
                    options.layers,
                    subject.cache or Path(folder),
                    subject.counter(len(part)),
                )
                for part in (self.train, self.val, self.test)
            )
            probes = self._fitted(train, subject)
            chosen = self._scores(self.val, val, probes)
            tested = self._scores(self.test, test, probes)
            maps = self._maps(test, probes)
        require(
            any(np.isfinite(scores[:, 0]).any() for scores in tested.values()),
            f"patches: on the grid of {name}, no test scene has patches inside two objects; use a "
            "larger image_size",
        )
        rows: list[Row] = []
        for kind, label in (("probe", name), ("cosine", f"{name} (cosine)")):
            own = [
                _row(label, layer, tested[kind, layer], math.isqrt(train.shapes[layer][0]))
                | {"depth": at / len(probes), "task": "patches"}
                | {"units": Units(chosen[kind, layer][:, 1], tested[kind, layer][:, 1])}
                | ({"map": maps[layer]} if kind == "probe" else {})
                for at, layer in enumerate(probes, 1)
            ]
            rows += [row | {"chosen": row is best_on_validation(own)} for row in own]
        self._sides |= {row["grid"] for row in rows if row["chosen"] and row["backbone"] == name}
        return rows

    def _fitted(self, tokens: TokenChunks, subject: Subject) -> dict[str, PatchProbe]:
        options = subject.options
        probes = {}
        for layer, values in tokens[0].items():
            probes[layer] = PatchProbe(values.flatten(0, 1).float(), seed=options.seed)
        every = torch.nn.ModuleList(probes.values())
        optimizer = torch.optim.AdamW(
            every.parameters(), PatchProbe.lr, weight_decay=0.3, fused=True
        )
        draws = np.random.RandomState(options.seed)
        for step in range(options.pair_steps):
            chunk = draws.randint(len(tokens.rows))
            layers = tokens[chunk]
            rows = draws.permutation(len(tokens.rows[chunk]))[:_BATCH]
            samples: dict[int, tuple[Tensor, Tensor]] = {}
            optimizer.zero_grad()
            for layer, probe in probes.items():
                if (side := math.isqrt(layers[layer].shape[1])) not in samples:
                    labelled = [self.train.labelled(side)[tokens.rows[chunk][at]] for at in rows]
                    samples[side] = _sample(labelled, draws)
                cells, objects = samples[side]
                with torch.enable_grad():
                    x = layers[layer][torch.from_numpy(rows)[:, None], cells].float()
                    probe.loss(probe(x), objects).backward()
            optimizer.step()
            subject.progress(f"{subject.backbone.name}: patch probes", step + 1, options.pair_steps)
        every.requires_grad_(False)
        return probes

    def _scores(
        self, part: _Part, tokens: TokenChunks, probes: dict[str, PatchProbe]
    ) -> dict[tuple[str, str], NDArray[np.floating]]:
        """Images x `SCORES`, for the probe and for the plain cosine in each layer."""
        scores = defaultdict(list)
        for chunk, rows in enumerate(tokens.rows):
            for layer, values in tokens[chunk].items():
                for index, own in zip(rows, values, strict=True):
                    patches = part.labelled(math.isqrt(len(own)))[index]
                    x = own[patches.cells].float()
                    cosine = F.normalize(x, dim=1) @ F.normalize(x, dim=1).T
                    for kind, likeness in (("probe", probes[layer](x)), ("cosine", cosine)):
                        # Rounded, or equal tokens would be ranked by their rounding errors.
                        scores[kind, layer].append(patch_scores(likeness.numpy().round(4), patches))
        return {key: np.array(values) for key, values in scores.items()}

    def _maps(
        self, tokens: TokenChunks, probes: dict[str, PatchProbe]
    ) -> dict[str, NDArray[np.floating]]:
        (index, (y, x)) = self.example
        maps = {}
        chunk = next(at for at, rows in enumerate(tokens.rows) if index in rows)
        for layer, values in tokens[chunk].items():
            side = math.isqrt(values.shape[1])
            logits = probes[layer](values[index - tokens.rows[chunk].start].float())
            maps[layer] = (
                logits[int(y * side) * side + int(x * side)].sigmoid().view(side, -1).numpy()
            )
        return maps

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        """On the grid of each model's chosen layer."""
        return [row for side in sorted(self._sides) for row in self._baselines_at(side)]

    def _baselines_at(self, side: int) -> Iterator[Row]:
        by_baseline = defaultdict(list)
        for index, patches in enumerate(self.test.labelled(side)):
            image = torch.from_numpy(self.test[index]).permute(2, 0, 1).double()
            colours = F.adaptive_avg_pool2d(image, side).flatten(1).T[patches.cells]
            by_baseline["distance"].append(patch_scores(-squared_distances(patches), patches))
            by_baseline["pixels"].append(
                patch_scores(-torch.cdist(colours, colours).numpy().round(2), patches)
            )
        for name, scores in by_baseline.items():
            yield _row(name, f"{side} x {side}", np.array(scores), side) | {
                "depth": 1.0,
                "chosen": True,
            }

    def pictures(self, result: Result) -> dict[str, Figure]:
        """Where each layer of each model puts the rest of the marked patch's object."""
        index, (y, x) = self.example
        figures = {}
        for name in dict.fromkeys(name for name, _ in result.maps):
            shown = {"image": self.test[index]}
            shown |= {layer: v for (own, layer), v in result.maps.items() if own == name}  # type: ignore[misc]
            figure, axes = panels(len(shown), columns=7, size=(1.5, 1.7))
            for axis, (title, values) in zip(axes, shown.items(), strict=True):
                style = {"vmin": 0, "vmax": 1, "cmap": "magma", "interpolation": "none"}
                axis.imshow(values, extent=(0, 1, 1, 0), **style)
                axis.plot(x, y, "+", color="cyan")
                axis.set_title(literal(title), size=9)
                axis.set_axis_off()
            figures[f"{name}: where is the rest of the marked patch's object?"] = figure
        return figures

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        titles = "patches: AUC", "at equal distance", "within one class"
        return [
            by_depth(table, column, title, (f"{column}_low", f"{column}_high"))
            for column, title in zip(SCORES, titles, strict=True)
        ]

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            best = rows[rows["chosen"]].iloc[0]
            if np.isnan(best["auc"]):
                yield f"{name}: at {best['layer']}, no test scene has patches inside two objects."
                continue
            text = f"{name}: two patches of {best['layer']} are told to share an object with AUC "
            text += (
                f"{best['auc']:.2f}{baselines_text(table[table['grid'] == best['grid']], 'auc')}"
            )
            if not np.isnan(best["matched_auc"]):
                text += f", and {best['matched_auc']:.2f} at equal distance"
            yield f"{text}."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table[::-1].itertuples():  # so the probe's row comes after its cosine's
            for name in SCORES:
                yield row.backbone, f"{row.layer}/patch_{name}", getattr(row, name)


def _sample(images: list[Labelled], draws: np.random.RandomState) -> tuple[Tensor, Tensor]:
    """Cells and their objects, B x `_SAMPLED`. Object 0 fills up an image that has too few."""
    cells, objects = np.zeros((2, len(images), _SAMPLED), np.int64)
    for row, own in enumerate(images):
        taken = draws.permutation(len(own.cells))[:_SAMPLED]
        cells[row, : len(taken)] = own.cells[taken]
        objects[row, : len(taken)] = own.objects[taken]
    return torch.from_numpy(cells), torch.from_numpy(objects)


def _row(name: str, layer: str, scores: NDArray[np.floating], side: int) -> Row:
    row: Row = {"backbone": name, "layer": layer}
    for key, values in zip(SCORES, scores.T, strict=True):
        row |= interval_columns(values, key, f"{key}_low", f"{key}_high")
    counts = (~np.isnan(scores)).sum(0).tolist()
    return row | {"images": counts[0], "same_class_images": counts[2], "grid": side}
