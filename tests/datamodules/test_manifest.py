"""A manifest says what each file is, as people write and save one."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import InputError
from tests.datamodules.readers.writers import WRITERS, drawn, opened, put, save
from tests.support import TINY, assert_same_run, read

EACH = drawn(sizes={"train": 6, "val": 2, "test": 3})
ROWS = [[f"a/p{n}.png", f"b/q{99 - n}.png", split] for n, (split, *_) in enumerate(EACH)]
HEADER = ["image", "mask", "split"]


@pytest.fixture(autouse=True)
def files(own_folders):
    for (image, mask, _), (*_, scene) in zip(ROWS, EACH, strict=True):
        save(scene.image, f"set/{image}")
        save(scene.mask.astype(np.uint8), f"set/{mask}")


def as_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def listed(rows, header=HEADER, **options):
    put("set/list.csv", as_text([header, *rows]))
    return opened("set/list.csv", **options)


def changed(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return rows


CLEAN = as_text([HEADER, *ROWS])
SAVED = {
    "semicolons with a BOM": as_text([HEADER, *ROWS], delimiter=";").encode("utf-8-sig"),
    "tabs in UTF-16": as_text([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "quoted": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL).encode(),
    "a title and empty rows": ("My images,,\n,,\n" + CLEAN + ",,\n,,\n").encode(),
    "letter case": CLEAN.replace("image,mask,split", "Image, Mask ,SPLIT")
    .replace("test", "Test ")
    .replace("val", "Validation")
    .encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "row numbers and notes": pd.DataFrame(ROWS, columns=HEADER).assign(note="é").to_csv().encode(),
    "empty further columns": as_text([[*HEADER, "video", "frame"], *([*x, "", ""] for x in ROWS)])
    .replace("image", "file_name")
    .encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(form):
    Path("set/list.csv").write_bytes(SAVED[form])
    data = opened("set/list.csv")
    for split, number, scene in EACH:
        assert np.array_equal(data.scenes(split)[number].image, scene.image)
        assert np.array_equal(data.scenes(split)[number].mask > 0, scene.mask > 0)
    assert data.stored.fingerprint() == listed(ROWS).stored.fingerprint()


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (changed(2, 0, "a/none.png"), "line 4: image 'a/none.png' is not a file"),
        (changed(2, 0, ""), "line 4: image '' is empty"),
        (changed(9, 1, ""), "line 11: mask '' is empty, though"),
        (changed(3, 1, "a/p3.png"), "line 5: mask .* is the image itself"),
        (changed(9, 0, "b/../a/p1.png"), "line 11: image .* is on line 3 too"),
        (changed(0, 2, "tset"), "line 2: split 'tset' is not train"),
        (changed(0, 2, ""), "line 2: split '' is not train"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(rows, words):
    with pytest.raises(InputError, match=f"list.csv, {words}"):
        listed(rows)


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (["photo", "mask", "split"], "no column 'image'"),
        (["image", "maks", "split"], "'maks' and none called 'mask'"),
        (["image", "truth", "split"], "'truth' and none called 'mask'"),
        (["image", "mask", "use"], "'use' and none called 'split'"),
    ],
)
def test_a_column_by_another_name_is_not_dropped(header, words):
    with pytest.raises(InputError, match=words):
        listed(ROWS, header)


def test_frames_go_by_their_numbers_and_videos_stay_whole():
    header = ["image", "mask", "video", "frame"]
    rows = [[*row[:2], f"-v{n // 3}", f"{9 - n % 3}.0"] for n, row in enumerate(ROWS[:9])]
    data = listed(rows, header, frames=3, batch_size=3)
    assert len(data.scenes("train")) == 3 and len(data.clips("val") + data.clips("test")) == 2
    clip = data.clips("test")[0]
    first = 3 * int(clip.name[2])
    for item, (*_, scene) in zip(clip.frames(), EACH[first : first + 3][::-1], strict=True):
        assert np.array_equal(item.image, scene.image)
    rows[1][3] = "9"
    with pytest.raises(InputError, match="line 3: frame '9' of -v0 is on line 2 too"):
        listed(rows, header)


def test_opening_decodes_no_image(monkeypatch):
    monkeypatch.setattr(Image, "open", None)
    assert len(listed(ROWS).scenes("test")) == 3
    assert len(listed([row[:2] for row in ROWS], HEADER[:2]).scenes("train")) > 5


def test_a_mask_may_be_a_coco_file():
    WRITERS["coco"](EACH, list)
    rows = [
        [f"../data/test2017/{n}.png", "../data/annotations/instances_test2017.json"] for n in (2, 0)
    ]
    scenes = listed(rows, HEADER[:2], test="*").scenes("test")
    assert np.array_equal(scenes[0].mask > 0, EACH[-1][2].mask > 0) and scenes[0].classes


def test_odd_file_names_survive_a_manifest():
    names = ["=1+1.png", "a + b.png", 'x;"y",.png', " z.png", os.fsdecode(b"caf\xe9.png"), "#1.png"]
    for name, (*_, scene) in zip(names, EACH, strict=False):
        save(scene.image, f"odd/{name}")
    data = opened("odd").stored
    data.write_manifest(Path("manifest.csv"))
    assert opened("manifest.csv").stored.records == data.records


@pytest.mark.slow
def test_a_run_keeps_its_own_list(cli, crash_at):
    listed(ROWS)
    cli("train", *TINY, "--data.root=set/list.csv", "--out=whole").ok()
    crash_at(3, "--data.root=set/list.csv")
    listed(ROWS[::-1][1:])
    Path("set").rename("moved")
    cli("train", "--resume=run", "--data.root=moved/list.csv").ok()
    assert_same_run("whole", "run")

    # The edited list is other data, and the run's own is a manifest like any other.
    Path("moved").rename("set")
    cli("evaluate", "whole", "--data.root=set/list.csv", "--out=edited").ok()
    cli("evaluate", "whole", "--data.root=run/manifest.csv", "--out=own").ok()
    assert read("edited/meta.json")["images"] == 2
    assert read("own/summary.json") == read("whole/evaluation/summary.json")


@pytest.mark.slow
def test_files_that_are_added_later_change_no_run(cli):
    WRITERS["index masks"](EACH, list)
    cli("train", *TINY, "--data.root=data", "--out=run").ok()
    before = read("run/evaluation/meta.json")["test_set_hash"]
    WRITERS["index masks"](drawn(sizes={"test": 5}), list)
    assert "run/evaluation/report" in cli("evaluate", "run").ok().out
    assert read("run/evaluation/meta.json")["test_set_hash"] == before
    shutil.copytree("data", "larger")
    cli("evaluate", "run", "--data.root=larger", "--out=more").ok()
    assert read("more/meta.json")["images"] == 5
