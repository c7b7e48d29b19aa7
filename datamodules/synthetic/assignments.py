"""Scenes whose objects all differ in colour and in shape, so that a pairing is one of n!."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.synthetic.joins import joined_as
from datamodules.synthetic.stimuli import Canvas, Look, SyntheticImages
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream


class Assignments(NamedTuple):
    """N scenes of n objects, and all the ways in which each one's features could be paired."""

    images: SyntheticImages
    candidates: NDArray[np.float32]  # N x n! x colours x shapes; 1 where an assignment has a pair
    true: NDArray[np.int64]  # N: the number of the assignment that the scene shows


def assignment_scenes(canvas: Canvas, stimuli: str, split: str, count: int) -> Assignments:
    """Generates scenes of three objects, or of two if they are tethered.

    Every assignment of a scene's colours to its shapes is equally likely.
    """
    objects = min(2 if stimuli == "tethered" else 3, len(canvas.colours), len(canvas.shapes))
    require(objects > 1, "bits needs 2 colours and 2 shapes")
    join = joined_as(stimuli, canvas, objects)
    orders = list(itertools.permutations(range(objects)))
    shape = count, len(orders), len(canvas.colours), len(canvas.shapes)
    scenes = Assignments(join.images(), np.zeros(shape, np.float32), np.zeros(count, np.int64))
    for index in range(count):
        rng = RandomStream("assignment", canvas.seed, stimuli, split, index)
        colours = sorted(rng.shuffled(range(len(canvas.colours)))[:objects])
        shapes = np.array(sorted(rng.shuffled(range(len(canvas.shapes)))[:objects]))
        for number, order in enumerate(orders):
            scenes.candidates[index, number, colours, shapes[list(order)]] = 1
        scenes.true[index] = rng.integer(0, len(orders) - 1)
        pairs = np.argwhere(scenes.candidates[index, scenes.true[index]]).tolist()
        looks = [Look(canvas.colours[colour], canvas.shapes[kind]) for colour, kind in pairs]
        scenes.images.objects.append(join.placed(rng, looks, join.layout(rng, objects)))
    return scenes
