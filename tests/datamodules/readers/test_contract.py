"""Every layout gives back the scenes that were written in it, in whatever order."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamodules.readers.inventory import inventory
from datamodules.readers.table import LAYOUTS
from datamodules.utils.random_streams import RandomStream
from tests.datamodules.readers.writers import (
    SHAPES,
    SIZES,
    WITH_CLASSES,
    WRITERS,
    drawn,
    opened,
    put,
)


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
@pytest.mark.slow
def test_a_layout_reads_back_alike_in_any_order(name):
    seed = list(WRITERS).index(name)
    masks = []
    each = drawn(seed)
    for order in (list, RandomStream(seed).shuffled):
        shutil.rmtree("data", ignore_errors=True)
        WRITERS[name](order(each), order)
        data = opened()
        assert {split: len(data.scenes(split)) for split in SIZES} == SIZES
        for split, number, scene in each:
            assert_same_scene(data.scenes(split)[number], scene, name in WITH_CLASSES)
        masks.append(data.batch("train", range(20)).masks)
    assert masks[0].equal(masks[1])
    data.inspect()
    kinds = {kind.partition(":")[0] for kind in data.stored.found.warnings}
    assert kinds == ({"few", "unused"} if name == "voc" else {"few"})
    # Its manifest alone gives the same scenes, and the same list again.
    data.stored.write_manifest(Path("elsewhere/manifest.csv"))
    listed = opened("elsewhere/manifest.csv")
    for split, number, scene in each:
        assert_same_scene(listed.scenes(split)[number], scene, name in WITH_CLASSES)
    assert not listed.stored.found.guesses.keys() - {"planes"}
    listed.stored.write_manifest(Path("again.csv"))
    assert Path("again.csv").read_text() == Path("elsewhere/manifest.csv").read_text()
    # A guess that is stated gives the same, and a copy elsewhere is the same data.
    Path("data").rename("moved")
    stated = opened("moved", layout=data.stored.found.guesses["layout"])
    assert stated.batch("train", range(20)).masks.equal(masks[0])
    assert "layout" not in stated.stored.found.guesses


@pytest.mark.parametrize("name", WRITERS)
def test_a_random_set_gives_back_its_scenes_and_every_file_has_a_role(name):
    random = np.random.default_rng(list(WRITERS).index(name))
    sizes = {split: int(random.integers(2, 7)) for split in SIZES}
    each = drawn(int(random.integers(1000)), sizes)
    WRITERS[name](each, list)
    strays = ["data/README.md", "data/more/phone.heic"]
    for stray in strays:
        put(stray, "")

    data = opened()
    assert {split: len(data.scenes(split)) for split in SIZES} == sizes
    for split, number, scene in each:
        assert_same_scene(data.scenes(split)[number], scene, name in WITH_CLASSES)
    rows = inventory(data.stored)
    files = {path for path in Path("data").rglob("[!.]*") if path.is_file()}
    assert {Path("data", file.partition(":")[0]) for file, _, _ in rows} == files
    assert all(reason for _, role, reason in rows if role in ("ignored", "metadata"))
    assert {"README.md", "more/phone.heic"} <= {file for file, role, _ in rows if role == "ignored"}
    assert any("phone.heic" in text for text in data.stored.found.warnings.values())


@pytest.mark.slow
def test_every_reader_has_a_writer():
    found = {"published"}  # test_readers.py reads the real one
    found.add("coco_in_order")  # a run of the first release has it, in test_guesses.py
    for name, write in WRITERS.items():
        write(drawn(sizes={"train": 2, "val": 1, "test": 1}), list)
        found.add(opened().stored.found.guesses["layout"])
        Path("data").rename(name.replace("/", " "))
    assert found == LAYOUTS.keys()


@pytest.mark.parametrize("name", ["index masks", "coco polygons", "hdf5 layers"])
@pytest.mark.slow
def test_stored_scenes_score_as_the_drawn_ones(name, cli, trained):
    WRITERS[name](drawn(), list)
    cli("evaluate", trained, "--data.root", "data", "--out", "scores").ok()
    ours, theirs = (
        pd.read_csv(f / "per_image.csv") for f in (trained / "evaluation", Path("scores"))
    )
    assert theirs.pop("file").is_unique
    pd.testing.assert_frame_equal(ours, theirs)
