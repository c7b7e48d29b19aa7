from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from datamodules import PairDataModule
from datamodules.pairs import VARIANTS
from datamodules.synthetic.stimuli import TEXTURES, Canvas, Look, Placed, render
from datamodules.vocabulary import SHAPES

CASES = [
    (2, ("colour", "shape"), "images"),
    (2, ("colour", "shape"), "combinations"),
    (2, ("colour", "texture"), "images"),
    (3, ("colour", "shape", "texture"), "images"),
    (4, ("colour", "shape"), "combinations"),
    (5, ("colour", "shape"), "images"),
    (6, ("colour", "shape", "texture"), "images"),
]


@pytest.fixture(scope="module", params=CASES, ids=str)
def data(request):
    objects, features, split = request.param
    canvas = Canvas(side=64, seed=objects)
    return PairDataModule(
        objects=objects, features=features, split=split, bags=18, layouts=4, canvas=canvas
    )


def looks(data, row):
    return Counter(item.look for item in data.images.objects[row])


def bag(data, row):
    return Counter(feature for look in looks(data, row).elements() for feature in look)


def places(data, row):
    return {(item.x, item.y): item.look for item in data.images.objects[row]}


def test_objects_are_whole_and_apart(data):
    for row in range(0, len(data.images), 7):
        covered = (data.images[row] != 240).any(2)
        objects = data.images.objects[row]
        assert covered.sum() == sum(item.area for item in objects)
        assert ndimage.label(covered, np.ones((3, 3)))[1] == len(objects)
        assert all(
            min(item.x, item.y) >= 0 and max(item.x, item.y) + item.box <= 64 for item in objects
        )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_pairs_are_what_their_label_says(data, variant):
    train = data.pairs(variant, "train")
    test = data.pairs(variant, "test")
    assert train.same.mean() == test.same.mean() == 0.5
    seen = {data.images[row].tobytes() for row in {*train.a, *train.b}}
    assert not any(data.images[row].tobytes() in seen for row in {*test.a, *test.b})
    for a, b, same, _ in zip(*test, strict=True):
        assert a != b
        assert (looks(data, a) == looks(data, b)) == same
        if variant in ("original", "fixed", "swapped"):
            assert bag(data, a) == bag(data, b)
        if variant in ("fixed", "swapped"):
            assert places(data, a).keys() == places(data, b).keys()
        if variant == "fixed" and same:
            assert places(data, a) == places(data, b)
        if variant == "one_changed" and not same:
            assert (
                (bag(data, a) - bag(data, b)).total()
                == (looks(data, a) - looks(data, b)).total()
                == 1
            )
        if variant == "all_different" and not same:
            assert not looks(data, a) & looks(data, b)


def test_each_feature_moves_as_often_under_both_labels(data):
    pairs = data.pairs("swapped", "train")
    for name in Look._fields:
        moved = np.array(
            [
                any(
                    getattr(look, name) != getattr(places(data, b)[at], name)
                    for at, look in places(data, a).items()
                )
                for a, b in zip(pairs.a, pairs.b, strict=True)
            ]
        )
        assert moved[pairs.same == 1].mean() == moved[pairs.same == 0].mean()


@pytest.mark.slow
def test_every_image_of_the_combination_split_has_an_unseen_object():
    data = PairDataModule(split="combinations", layouts=4)
    train = data.pairs("original", "train")
    test = data.pairs("original", "test")
    seen = {look for row in {*train.a, *train.b} for look in looks(data, row)}
    assert all(set(looks(data, row)) - seen for row in {*test.a, *test.b})


def test_a_histogram_tells_neither_shape_nor_texture():
    images = [
        render([Placed(Look("red", shape, texture), 3, 3, 47, 1012, (0.3, -0.2))], 56)
        for shape in SHAPES
        for texture in TEXTURES
    ]
    assert len({image.tobytes() for image in images}) == len(images)
    assert len({np.sort(image, None).tobytes() for image in images}) == 1


def test_loaders_yield_the_pairs_as_images():
    data = PairDataModule("swapped", bags=3, layouts=4, canvas=Canvas(side=32), batch_size=5)
    (a, b, same) = next(iter(data.test_dataloader()))
    pairs = data.pairs("swapped", "test")
    assert a.shape == b.shape == (5, 3, 32, 32)
    assert same.tolist() == pairs.same[:5].tolist()
    assert np.allclose(b[3].permute(1, 2, 0), data.images[pairs.b[3]] / 255)
