"""Images of every kind, and files that are damaged or too large."""

import json
import resource
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamodules.readers.images import read_image
from tests.datamodules.readers.writers import WRITERS, drawn, opened, save
from tests.support import TINY

EACH = drawn()
SCENES = {split: [scene for own, _, scene in EACH if own == split] for split in ("train", "test")}
index_masks, coco, voc, hdf5_groups = (
    lambda name=name: WRITERS[name](EACH, list)
    for name in ("index masks", "coco", "voc", "hdf5 groups")
)


@pytest.mark.slow
def test_the_published_set_is_read_with_its_masks(published):
    data = opened(str(published), image_size=64)
    assert len(data.scenes("test")) == 2000
    assert len(data.scenes("train")) + len(data.scenes("val")) == 8000
    for scene in map(data.scenes("test").__getitem__, range(200)):
        palette = np.array([(240, 240, 240), *(item.colour for item in scene.objects)])
        assert np.array_equal(palette[scene.mask], scene.image)


def test_void_pixels_and_crowds_are_ignored():
    coco()
    path = Path("data/annotations/instances_test2017.json")
    content = json.loads(path.read_text())
    content["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    truth = SCENES["test"][0].mask
    assert np.array_equal(opened().scenes("test")[0].mask < 0, truth == truth[truth > 0].min())
    shutil.rmtree("data")
    index_masks()
    save(np.where(truth == 0, 255, truth).astype(np.uint8), "data/test/masks/0.png")
    assert np.array_equal(opened().scenes("test")[0].mask < 0, truth == 0)


def test_a_made_split_does_not_reshuffle_when_files_are_added():
    def split_of(count):
        for at in range(count):
            save(SCENES["train"][0].image, f"data/nested/deep/{at}.png")
        splits = opened().stored.splits
        return {s.name(i): split for split, s in splits.items() for i in range(len(s))}

    before = split_of(200)
    after = split_of(300)
    assert set(before.values()) == {"train", "val", "test"}
    assert before.items() <= after.items()


@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_image_and_mask_are_transformed_alike(fit):
    mask = np.zeros((90, 200), np.uint8)
    mask[20:70, 70:120] = 7
    save(np.repeat((mask > 0)[..., None] * np.uint8(255), 3, 2), "data/test/a.png")
    save(mask, "data/test/a_mask.png")
    scene = opened(image_size=32, fit=fit).scenes("test")[0]
    assert scene.mask.sum() > 100
    assert ((scene.image[..., 0] > 127) != (scene.mask == 1)).sum() <= 4  # the corners


def test_every_kind_of_image_reads_as_a_viewer_shows_it():
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    plain = Image.fromarray(grey)
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode, suffix in {"L": "png", "P": "gif", "RGBA": "png", "LA": "png", "CMYK": "tif"}.items():
        save(plain.convert(mode), f"in/{mode}.{suffix}")
    save(grey.astype(np.uint16) * 257, "in/deep.png")
    save(plain.rotate(90, expand=True), "in/turned.png", exif=turned)
    for path in Path("in").iterdir():
        assert np.array_equal(np.asarray(read_image(path)), np.dstack([grey] * 3)), path


@pytest.mark.slow
def test_images_without_masks_train_and_get_no_segmentation_scores(cli):
    for number, (*_, scene) in enumerate(EACH):
        save(scene.image, f"data/{number}.JPG")
    assert "without masks" in cli("train", *TINY, "--data.root", "data", "--out", "run").ok().out
    summary = json.loads(Path("run/evaluation/summary.json").read_text())
    assert "mse" in summary and "fg_ari" not in summary


def truncate():
    path = Path("data/train/images/13.PNG")
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize(
    ("write", "damage", "words"),
    [
        (index_masks, truncate, ["13.PNG"]),
        (
            index_masks,
            lambda: save(np.zeros((9, 9), np.uint8), "data/train/masks/3.png"),
            ["3.png", "9 x 9"],
        ),
        (index_masks, lambda: Path("data/test/masks/2.png").unlink(), ["2.PNG", "no mask"]),
        (coco, lambda: Path("data/train2017/5.png").unlink(), ["5.png"]),
        (voc, lambda: Path("data/VOC2012/JPEGImages/va1.png").unlink(), ["va1"]),
        (hdf5_groups, lambda: Path("data/all.hdf5").write_bytes(b"no"), ["all.hdf5"]),
        (Path("data").mkdir, lambda: None, ["data", "no images"]),
    ],
)
def test_a_bad_file_is_named_before_training_starts(write, damage, words, cli):
    write()
    damage()
    cli("train", *TINY, "--data.root", "data", "--out", "run").refused(*words)
    assert not Path("run").exists()


@pytest.mark.slow
def test_oversized_files_are_refused_under_a_memory_cap():
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0))
    Path("big").mkdir()
    Path("big/huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    coco()
    with Path("data/annotations/instances_val2017.json").open("r+b") as file:
        file.truncate(3 * 2**30)  # sparse
    for root, name in {"big": "huge.png", "data": "instances_val2017.json"}.items():
        command = [sys.executable, "-m", "mvba", "data", "--data.root", root, "--out", "out"]
        done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
        assert done.returncode == 1 and name in done.stderr and "limit" in done.stderr, done.stderr
