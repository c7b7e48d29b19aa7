"""Cored and tethered stimuli keep a colour away from its shape's edge."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.planted.seeing import PALETTE
from datamodules import Canvas, InputError, PairDataModule
from datamodules.batches import as_floats
from datamodules.synthetic.assignments import assignment_scenes
from datamodules.vocabulary import BACKGROUND, SHAPES
from probing.backbones.baselines import local_statistics


def statistics_with_colours_exchanged(stimuli, canvas):
    images = assignment_scenes(canvas, stimuli, "train", 30).images
    for index, (first, second, *others) in enumerate(images.objects):
        recoloured = [
            own._replace(look=own.look._replace(colour=other.look.colour))
            for own, other in ((first, second), (second, first))
        ]
        both = np.stack([images[index], images.draw([*recoloured, *others], canvas.side)])
        yield local_statistics(as_floats(torch.from_numpy(both)))


@pytest.mark.parametrize("canvas", [Canvas(64), Canvas(112), Canvas(150, shapes=SHAPES, seed=1)])
@pytest.mark.parametrize("stimuli", ["filled", "cored", "tethered"])
def test_local_statistics_see_an_exchange_of_colours_only_where_shapes_are_filled(stimuli, canvas):
    are_equal = [a.equal(b) for a, b in statistics_with_colours_exchanged(stimuli, canvas)]
    assert set(are_equal) == {stimuli != "filled"}


@pytest.mark.parametrize("stimuli", ["cored", "tethered"])
def test_each_colour_is_connected_to_the_shape_that_its_label_names(stimuli):
    scenes = assignment_scenes(Canvas(), stimuli, "test", 30)
    for index, objects in enumerate(scenes.images.objects):
        image = scenes.images[index]
        regions, _ = ndimage.label((image != BACKGROUND).any(2))
        assert (np.bincount(regions.ravel())[1:] > 4).sum() == len(objects)
        for colour, shape in np.argwhere(scenes.candidates[index, scenes.true[index]]):
            (item,) = (x for x in objects if x.look.shape == SHAPES[shape])
            of_shape = regions[item.y + item.box // 2, item.x + item.box // 2]
            assert set(regions[(image == PALETTE[colour]).all(2)]) == {of_shape}


def test_tethered_pairs_have_two_objects():
    first, _, _ = next(iter(PairDataModule(bags=6, stimuli="tethered").train_dataloader()))
    assert first.shape == (64, 3, 112, 112)
    with pytest.raises(InputError, match="two objects"):
        PairDataModule(objects=3, stimuli="tethered")
