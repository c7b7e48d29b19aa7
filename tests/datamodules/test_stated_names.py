"""Rows are paired by the names that they state, and each split of a Dataset has its own scenes."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from datamodules import DataOptions, InputError, SceneDataModule
from datamodules.discovery.files import in_order_of_time
from datamodules.manifest import BLANK, Record
from datamodules.readers.object_files import with_objects_in_place
from mvba.config.resolving import resolve
from tests.datamodules.readers.writers import drawn, opened, put, save

GENERATED = """
import torch

class Eager(torch.utils.data.Dataset):
    def __init__(self, split):
        self.images = torch.rand(6, 3, 16, 16)
    def __len__(self):
        return len(self.images)
    def __getitem__(self, index):
        return self.images[index]

class Lazy(Eager):
    def __getitem__(self, index):
        return torch.rand(3, 16, 16)

class Divided(Eager):
    def __init__(self, split):
        pool = torch.rand(18, 3, 16, 16, generator=torch.Generator().manual_seed(1))
        self.images = pool[torch.randperm(18).chunk(3)[["train", "val", "test"].index(split)]]
"""


@pytest.mark.parametrize("name", ["Eager", "Lazy", "Divided"])
def test_no_two_splits_of_a_dataset_share_a_scene(name):
    Path("sets.py").write_text(GENERATED)
    config = resolve({"data.dataset.class_path": f"sets.py:{name}", "data.image_size": 16})
    data = SceneDataModule(config.data)
    splits = [data.scenes(split) for split in ("train", "val", "test")]
    assert len({own[index].image.tobytes() for own in splits for index in range(6)}) == 18


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("0.5.png 0.75.png 0.125.png 1.png", "0.125.png 0.5.png 0.75.png 1.png"),
        ("f10.png f9.png f1.png", "f1.png f9.png f10.png"),
        ("start.png middle.png end.png", "start.png middle.png end.png"),
    ],
)
def test_frames_go_by_their_numbers_or_else_by_their_rows(given, expected):
    assert in_order_of_time(given.split()) == expected.split()


def test_an_object_keeps_its_place_when_another_leaves():
    masks = [("cat/0.png", "dog/0.png"), ("dog/1.png",)]
    records = [Record(f"{n}.png", own, video="yard") for n, own in enumerate(masks)]
    assert with_objects_in_place(records, Path("list.csv"))[1].masks == (BLANK, "dog/1.png")


def test_a_folder_of_masks_beside_each_video_is_not_trained_on():
    for number, (*_, scene) in enumerate(drawn(sizes={"train": 12})):
        video = ["bear", "boat", "goat"][number // 4]
        save(scene.image, f"data/{video}/{number % 4:03}.png")
        save(scene.mask.astype(np.uint8), f"data/{video}_mask/{number % 4:03}.png")
    data = opened()
    names = [name for split in ("train", "val", "test") for name in data.names(split)]
    assert len(names) == 12 and not any("mask" in name for name in names)


def test_a_single_image_in_hdf5_is_not_read_as_rows_of_images():
    with h5py.File("one.h5", "w") as file:
        file["0/image"] = np.zeros((16, 16, 3), np.uint8)
    with pytest.raises(InputError, match="single image"):
        SceneDataModule(DataOptions(root="one.h5")).scenes("train")


def test_yolo_labels_may_be_in_scientific_notation():
    for number, (*_, scene) in enumerate(drawn(sizes={"train": 6})):
        save(scene.image, f"data/images/{number}.png")
        put(
            f"data/labels/{number}.txt", " ".join(f"{x:e}" for x in (0, 0, 0, 1, 0, 1, 0.5, 0, 0.5))
        )
    mask = opened().scenes("train")[0].mask
    assert (mask[:7] > 0).all() and not mask[9:].any()
