"""Every layout gives back the scenes that were written in it, in whatever order."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamodules.readers import LAYOUTS
from datamodules.utils.draws import Draws
from tests.datamodules.readers.writers import SHAPES, SIZES, WITH_CLASSES, WRITERS, drawn, opened


def assert_same_scene(found, scene, has_classes):
    assert np.array_equal(found.image, scene.image)
    pairs = np.unique(np.stack([found.mask.ravel(), scene.mask.ravel()], 1), axis=0)
    assert pairs[0].tolist() == [0, 0] and len(pairs) == len(set(pairs[:, 0])) == len(
        set(pairs[:, 1])
    )
    for ours, theirs in pairs[1:] if has_classes else ():
        shape = scene.objects[theirs - 1].shape
        assert found.classes[ours - 1] in (shape, str(1 + SHAPES.index(shape)))


@pytest.mark.parametrize("name", WRITERS)
def test_a_layout_reads_back_alike_in_any_order(name):
    seed, masks = list(WRITERS).index(name), []
    each = drawn(seed)
    for order in (list, Draws(seed).shuffled):
        shutil.rmtree("data", ignore_errors=True)
        WRITERS[name](order(each), order)
        data = opened()
        assert {split: len(data.scenes(split)) for split in SIZES} == SIZES
        for split, number, scene in each:
            assert_same_scene(data.scenes(split)[number], scene, name in WITH_CLASSES)
        masks.append(data.batch("train", range(20)).masks)
    assert masks[0].equal(masks[1])
    data.inspect()
    expected = {"colours on grey": {"background"}, "spread greys": {"ignore"}}.get(name, set())
    assert data.stored.found.warnings.keys() == {"few"} | expected
    # A guess that is stated gives the same, and a copy elsewhere is the same data.
    Path("data").rename("moved")
    stated = opened("moved", layout=data.stored.found.guesses["layout"])
    assert stated.batch("train", range(20)).masks.equal(masks[0])
    assert "layout" not in stated.stored.found.guesses


def test_every_reader_has_a_writer():
    found = {"published"}  # test_readers.py reads the real one
    for name, write in WRITERS.items():
        write(drawn(sizes={"train": 2}), list)
        found.add(opened().stored.found.guesses["layout"])
        Path("data").rename(name.replace("/", " "))
    assert found == LAYOUTS.keys()


@pytest.mark.parametrize("name", ["index masks", "coco polygons", "hdf5 layers"])
def test_stored_scenes_score_as_the_drawn_ones(name, cli, trained):
    WRITERS[name](drawn(), list)
    cli("evaluate", trained, "--data.root", "data", "--out", "scores").ok()
    ours, theirs = (
        pd.read_csv(f / "per_image.csv") for f in (trained / "evaluation", Path("scores"))
    )
    pd.testing.assert_frame_equal(ours, theirs)
