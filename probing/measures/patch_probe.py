"""Trains and scores a probe, for each layer, of whether two patches lie on one object."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.sample import SceneSet
from probing.features.tokens import TokenChunks
from probing.heads import PatchProbe
from probing.measures.patch_pairs import Labelled, labelled_patches, patch_scores

_IMAGES = 12  # in a step
_PATCHES = 32  # of each of them
Probes = dict[str, PatchProbe]


class PatchScenes:
    """Some scenes of a set, as `Images`. Of their masks, only the labelled patches are kept."""

    def __init__(self, scenes: SceneSet, members: Sequence[int]) -> None:
        self.scenes = scenes
        self.members = members
        self._by_grid: dict[int, list[Labelled]] = {}

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return self.scenes[self.members[index]].image

    def labelled(self, grid: int) -> list[Labelled]:
        """Returns each scene's patches, on a grid of this many cells a side."""
        if grid not in self._by_grid:
            scenes = (self.scenes[member] for member in self.members)
            self._by_grid[grid] = [
                labelled_patches(np.asarray(scene.mask), scene.classes, grid) for scene in scenes
            ]
        return self._by_grid[grid]


def fit_probes(
    scenes: PatchScenes, tokens: TokenChunks, steps: int, seed: int, progress: Callable[[int], None]
) -> Probes:
    """Trains a patch probe on each layer.

    A step takes its images from one chunk, so that it reads one file.
    """
    probes = {
        layer: PatchProbe(values.flatten(0, 1).float(), seed=seed)
        for layer, values in tokens[0].items()
    }
    optimizers = {layer: probe.optimizer() for layer, probe in probes.items()}
    rng = np.random.RandomState(seed)
    for step in range(steps):
        chunk = rng.randint(len(tokens.rows))
        indices = tokens.rows[chunk]
        rows = rng.permutation(len(indices))[:_IMAGES]
        samples = {}  # layers with one grid share a sample
        for layer, values in tokens[chunk].items():
            grid = math.isqrt(values.shape[1])
            if grid not in samples:
                samples[grid] = _sample([scenes.labelled(grid)[indices[x]] for x in rows], rng)
            cells, objects = samples[grid]
            sampled = values[torch.from_numpy(rows)[:, None], cells].float()
            probes[layer].update(optimizers[layer], (sampled, objects))
        progress(step + 1)
    return {layer: probe.requires_grad_(False) for layer, probe in probes.items()}


def _sample(images: list[Labelled], rng: np.random.RandomState) -> tuple[Tensor, Tensor]:
    """Samples cells and their objects, B x `_PATCHES`.

    Object 0 fills up an image that has too few.
    """
    cells, objects = np.zeros((2, len(images), _PATCHES), np.int64)
    for row, patches in enumerate(images):
        taken = rng.permutation(len(patches.cells))[:_PATCHES]
        cells[row, : len(taken)] = patches.cells[taken]
        objects[row, : len(taken)] = patches.objects[taken]
    return torch.from_numpy(cells), torch.from_numpy(objects)


def score_probes(
    scenes: PatchScenes, tokens: TokenChunks, probes: Probes
) -> dict[tuple[str, str], NDArray[np.floating]]:
    """Returns images x `SCORES`, for the `probe` and for the plain `cosine` in each layer."""
    scores = defaultdict(list)
    for chunk, indices in enumerate(tokens.rows):
        for layer, values in tokens[chunk].items():
            labelled = scenes.labelled(math.isqrt(values.shape[1]))
            for index, image_tokens in zip(indices, values, strict=True):
                for kind, own in _scores(probes[layer], image_tokens, labelled[index]).items():
                    scores[kind, layer].append(own)
    return {key: np.array(values) for key, values in scores.items()}


def score_places(
    scenes: PatchScenes, tokens: TokenChunks, probes: Probes
) -> dict[tuple[str, str], NDArray[np.floating]]:
    """Scores the mean token at each place, which knows nothing of any one image, as `score_probes`
    does.
    """
    sums: dict[str, Tensor] = {}
    for chunk in range(len(tokens.rows)):
        for layer, values in tokens[chunk].items():
            sums[layer] = values.float().sum(0) + sums.get(layer, 0)
    scores = defaultdict(list)
    for layer, total in sums.items():
        for patches in scenes.labelled(math.isqrt(len(total))):
            for kind, own in _scores(probes[layer], total / len(scenes), patches).items():
                scores[kind, layer].append(own)
    return {key: np.array(values) for key, values in scores.items()}


def _scores(probe: PatchProbe, image_tokens: Tensor, patches: Labelled) -> dict[str, list[float]]:
    inside = image_tokens[patches.cells].float()
    unit = F.normalize(inside, dim=1)
    likenesses = {"probe": probe(inside), "cosine": unit @ unit.T}
    # Rounded, or equal tokens would be ranked by their rounding errors.
    return {kind: patch_scores(x.numpy().round(4), patches) for kind, x in likenesses.items()}


def object_maps(
    tokens: TokenChunks, probes: Probes, index: int, place: tuple[float, float]
) -> dict[str, NDArray[np.floating]]:
    """Returns for each layer the probability that each patch of an image shares the object
    at (y, x).
    """
    chunk = next(number for number, indices in enumerate(tokens.rows) if index in indices)
    maps = {}
    for layer, values in tokens[chunk].items():
        grid = math.isqrt(values.shape[1])
        row, column = (int(share * grid) for share in place)
        logits = probes[layer](values[index - tokens.rows[chunk].start].float())
        maps[layer] = logits[row * grid + column].sigmoid().view(grid, grid).numpy()
    return maps
