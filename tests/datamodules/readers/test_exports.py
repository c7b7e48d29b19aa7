"""Data sets as common tools export them. What a set says of itself comes before any guess."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import InputError
from tests.datamodules.readers.writers import opened, put, save

SPLIT_OF = {"train": [1, 2, 3, 4], "val": [5, 6], "test": [7, 8, 9]}
TWO_BOXES = np.zeros((16, 16), np.uint8)
TWO_BOXES[8:12, 8:14] = 1
TWO_BOXES[2:6, 2:6] = 2
OUTLINES = "0 .125 .125 .375 .125 .375 .375 .125 .375\n0 .5 .5 .875 .5 .875 .75 .5 .75\n"


def numbered(number):
    """A picture that holds its own number in every pixel."""
    return np.full((16, 16, 3), number, np.uint8)


def numbers_by_split(data):
    return {
        split: sorted(int(scene.image[0, 0, 0]) for scene in scenes_of(data, split))
        for split in SPLIT_OF
    }


def scenes_of(data, *splits):
    return [data.scenes(split)[i] for split in splits for i in range(len(data.scenes(split)))]


def warnings_of(data):
    data.inspect()
    return "\n".join(data.stored.found.warnings.values())


def save_yolo(name, number, lines=OUTLINES):
    save(numbered(number), f"data/images/{name}.png")
    put(f"data/labels/{name}.txt", lines)


def save_arrays(path, **arrays):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def stack(numbers):
    return np.stack([numbered(number) for number in numbers])


@pytest.mark.parametrize("form", ["folder", "absolute", "list", "list_file", "autosplit"])
def test_yolo_splits_are_the_stated_ones(form):
    yaml = ["names: [box]"]
    for (split, numbers), folder in zip(SPLIT_OF.items(), "abc", strict=True):
        for number in numbers:
            save_yolo(f"{folder}/{number}", number)
        listed = "".join(f"./images/{folder}/{number}.png\n" for number in numbers)
        if form == "autosplit":
            put(f"data/autosplit_{split}.txt", listed)
            continue
        if form == "list_file":
            put(f"data/{folder}.txt", listed)
        places = {
            "folder": f"images/{folder}",
            "absolute": str(Path(f"data/images/{folder}").resolve()),
            "list": [f"images/{folder}"],
            "list_file": f"{folder}.txt",
        }
        yaml.append(f"{split}: {json.dumps(places[form])}")
    put("data/data.yaml", "\n".join(yaml))

    data = opened()
    assert numbers_by_split(data) == SPLIT_OF
    assert all(np.array_equal(x.mask, TWO_BOXES) for x in scenes_of(data, *SPLIT_OF))


def test_label_studio_notes_do_not_hide_the_outlines():
    for number in range(6):
        save_yolo(f"{number:08x}-photo", number)
    put("data/classes.txt", "box\n")
    put("data/notes.json", {"categories": [{"id": 0, "name": "box"}], "info": {"year": 2024}})
    scenes = scenes_of(opened(), *SPLIT_OF)
    assert [scene.classes for scene in scenes] == [("box", "box")] * 6


def test_keypoints_are_not_read_as_outlines():
    for number in range(6):
        save_yolo(number, number, "0 .5 .5 .4 .4 .1 .1 .9 .1 .5 .9\n")
    put("data/data.yaml", "kpt_shape: [3, 2]\nnames: [box]\n")
    with pytest.raises(InputError, match="keypoints"):
        opened()


def test_copies_of_one_picture_stay_in_one_split():
    for original in range(40):
        for copy in "abc":
            save_yolo(f"IMG_{original}_jpg.rf.{copy * 32}", original)
    train, val, test = map(set, numbers_by_split(opened()).values())
    assert len(train) + len(val) + len(test) == 40
    assert train and val and test


def test_a_training_split_without_masks_is_trained_on():
    for number in range(12):
        split = "train" if number < 8 else "validation"
        name = f"data/{split}/{number:08}/00000000"
        save(numbered(number), f"{name}_image.png")
        for label in range(3) if split == "validation" else ():
            save(np.uint8(255) * (label == TWO_BOXES), f"{name}_mask_{label:02}.png")
    data = opened()
    numbers = numbers_by_split(data)
    assert max(numbers["train"]) < 8
    assert sorted(np.concatenate(list(numbers.values()))) == list(range(12))
    assert all(np.array_equal(scene.mask, TWO_BOXES) for scene in scenes_of(data, "test"))


@pytest.mark.parametrize("named_by", ["file", "array"])
def test_an_hdf5_test_split_is_never_trained_on(named_by):
    if named_by == "file":
        save_arrays("data/rooms.hdf5", image=stack(range(20)))
        save_arrays("data/rooms_test_six_objects.hdf5", image=stack(range(20, 25)))
    else:
        save_arrays("data/rooms.hdf5", images=stack(range(20)), test_images=stack(range(20, 25)))
    numbers = numbers_by_split(opened())
    assert numbers["test"] == list(range(20, 25))
    assert sorted(numbers["train"] + numbers["val"]) == list(range(20))


def test_object_0_counts_on_a_background_of_minus_1():
    save_arrays("data/a.h5", image=stack(range(6)), mask=np.stack([TWO_BOXES.astype(int) - 1] * 6))
    assert all(np.array_equal(x.mask, TWO_BOXES) for x in scenes_of(opened(), *SPLIT_OF))


def test_class_masks_are_named_as_such():
    for number in range(6):
        save(numbered(40 * number), f"data/images/{number}.png")
        save(np.minimum(TWO_BOXES, 1), f"data/masks/{number}.png")
    with pytest.raises(InputError, match=r"class.*data.masks.*manifest"):
        opened().inspect()
    assert "class" in warnings_of(opened(masks="masks"))


def test_a_scenes_file_over_the_limit_is_refused_before_it_is_parsed():
    save(numbered(1), "data/images/0.png")
    objects = [{"shape": "cube", "mask": {"size": [16, 16], "counts": [0, 256]}}]
    put("data/scenes.json", {"scenes": [{"image_filename": "0.png", "objects": objects}]})
    os.truncate("data/scenes.json", 513 * 2**20)
    with pytest.raises(InputError, match=r"scenes\.json.*512"):
        opened().scenes("train")


def test_the_data_command_lists_every_file(cli):
    for number in range(6):
        save_yolo(number, 40 * number)
    put("data/7.heic", "")
    cli("data", "--data.root", "data", "--out", "out").ok()
    roles = pd.read_csv("out/files.csv")["role"].value_counts().to_dict()
    assert roles == {"image": 6, "mask": 6, "ignored": 1}


@pytest.mark.slow
def test_predict_keeps_every_frame_and_every_earlier_result(cli, trained):
    first, *later = (Image.fromarray(numbered(number)) for number in (50, 100, 150))
    first.save("clip.gif", save_all=True, append_images=later)
    save(numbered(60), "a/scene.png")
    save(numbered(200), "b/scene.png")
    for file in ("clip.gif", "a/scene.png", "b/scene.png"):
        cli("predict", trained, file, "--out", "out").ok()
    assert len({path.read_bytes() for path in Path("out").rglob("*overlay*.png")}) == 5


@pytest.mark.parametrize("file", ["test.txt", "splits.csv"])
def test_an_empty_split_file_is_named(file):
    for number in range(6):
        save(numbered(40 * number), f"data/images/{number}.png")
    put(f"data/{file}", "")
    with pytest.raises(InputError, match=f"{file} gives no image a split"):
        opened()
    assert numbers_by_split(opened(test="images/5.png"))["test"] == [200]
