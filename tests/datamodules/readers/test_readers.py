"""Each layout is written by its format's own library, and must read back as the drawn scenes."""

import json
import resource
import shutil
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools import mask as rle

from datamodules import DataOptions, SceneDataModule
from datamodules.readers.images import read_image
from tests.support import TINY

SIZES = {"train": 20, "val": 4, "test": 7}
DRAWN = SceneDataModule(DataOptions(image_size=16))
SCENES = {split: [DRAWN.scenes(split)[i] for i in range(n)] for split, n in SIZES.items()}
EACH = [(split, f"{split}{i}", s) for split, found in SCENES.items() for i, s in enumerate(found)]


def save(content, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(
        path, **options
    )


def opened(root="data", **options):
    return SceneDataModule(DataOptions(root=root, **{"image_size": 16, **options}))


def index_masks():
    for split, name, scene in EACH:
        save(scene.image, f"data/{split}/images/{name}.PNG")
        save(scene.mask.astype(np.uint8), f"data/{split}/masks/{name}.png")
    Path("data/train/images/.DS_Store").write_bytes(b"\0")
    Path("data/train/images/Thumbs.db").write_bytes(b"\0")


def voc():
    for _, name, scene in EACH:
        mask = Image.fromarray(scene.mask.astype(np.uint8))
        mask.putpalette(list(range(256)) * 3)
        save(scene.image, f"data/VOC2012/JPEGImages/{name}.png")
        save(mask, f"data/VOC2012/SegmentationObject/{name}.png")
        save((scene.mask > 0).astype(np.uint8), f"data/VOC2012/SegmentationClass/{name}.png")
    lists = Path("data/VOC2012/ImageSets/Segmentation")
    lists.mkdir(parents=True)
    for split, count in SIZES.items():
        (lists / f"{split}.txt").write_text("".join(f"{split}{i}\r\n" for i in range(count)))


def clevrtex():
    colours = np.array([(0, 0, 0), (9, 0, 9), (9, 200, 0), (70, 3, 4), (255, 0, 0)], np.uint8)
    for split, name, scene in EACH:
        save(scene.image, f"data/{split}/0/{name}.png")
        save(colours[scene.mask], f"data/{split}/0/{name}_flat.png")
        save(scene.image // 2, f"data/{split}/0/{name}_albedo.png")


def coco(encode=lambda m: {"size": [16, 16], "counts": rle.encode(m)["counts"].decode()}):
    Path("data/annotations").mkdir(parents=True)
    for split, found in SCENES.items():
        images, annotations = [], []
        for at, scene in enumerate(found):
            save(scene.image, f"data/{split}2017/{at}.png")
            images.append({"id": 100 - at, "file_name": f"{at}.png", "width": 16, "height": 16})
            for label in np.unique(scene.mask[scene.mask > 0]):
                shape = encode(np.asfortranarray(scene.mask == label, np.uint8))
                annotations.append({"image_id": 100 - at, "segmentation": shape, "iscrowd": 0})
        content = json.dumps({"images": images, "annotations": annotations})
        Path(f"data/annotations/instances_{split}2017.json").write_text(content)


def coco_plain_runs():
    def runs(mask):
        edges = np.flatnonzero(np.diff(np.r_[0, mask.ravel("F")].astype(int)))
        return {"size": [16, 16], "counts": np.diff(np.r_[0, edges, mask.size]).tolist()}

    coco(runs)


def coco_polygons():
    coco(lambda m: [[x, y, x + 1, y, x + 1, y + 1, x, y + 1] for y, x in np.argwhere(m).tolist()])


def hdf5_groups():
    Path("data").mkdir()
    with h5py.File("data/scenes.hdf5", "w") as file:
        for split, found in SCENES.items():
            file[f"{split}/imgs"] = np.stack([scene.image for scene in found])
            file[f"{split}/masks"] = np.stack([scene.mask[..., None] for scene in found])


def hdf5_layers():
    Path("data").mkdir()
    for split, found in SCENES.items():
        with h5py.File(f"data/{split}.h5", "w") as file:
            file["image"] = np.stack([scene.image.transpose(2, 0, 1) / 255 for scene in found])
            file["mask"] = np.stack([[255 * (s.mask == k) for k in range(5)] for s in found])


@pytest.mark.parametrize(
    "write",
    [index_masks, voc, clevrtex, coco, coco_plain_runs, coco_polygons, hdf5_groups, hdf5_layers],
)
def test_a_layout_gives_the_drawn_images_masks_and_scores(write, cli, trained):
    write()
    data = opened()
    for split, found in SCENES.items():
        assert len(data.scenes(split)) == len(found)
        for at, scene in enumerate(found):
            got = data.scenes(split)[at]
            assert np.array_equal(got.image, scene.image)
            assert np.array_equal(
                got.mask.ravel(), np.unique(scene.mask.ravel(), return_inverse=True)[1]
            )
    cli("evaluate", trained, "--data.root", "data", "--out", "scores").ok()
    ours, theirs = (
        pd.read_csv(f / "per_image.csv") for f in (trained / "evaluation", Path("scores"))
    )
    pd.testing.assert_frame_equal(ours, theirs)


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
    save(np.where(truth == 0, 255, truth).astype(np.uint8), "data/test/masks/test0.png")
    assert np.array_equal(opened().scenes("test")[0].mask < 0, truth == 0)


def test_a_made_split_does_not_reshuffle_when_files_are_added():
    def split_of(count):
        for at in range(count):
            save(SCENES["train"][0].image, f"data/nested/deep/{at}.png")
        splits = opened().stored.splits
        return {s.name(i): split for split, s in splits.items() for i in range(len(s))}

    before, after = split_of(200), split_of(300)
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
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    for mode, suffix in {"L": "png", "P": "gif", "RGBA": "png", "LA": "png", "CMYK": "tif"}.items():
        save(plain.convert(mode), f"in/{mode}.{suffix}")
    save(grey.astype(np.uint16) * 257, "in/deep.png")
    save(plain.rotate(90, expand=True), "in/turned.png", exif=turned)
    for path in Path("in").iterdir():
        assert np.array_equal(np.asarray(read_image(path)), np.dstack([grey] * 3)), path


def test_images_without_masks_train_and_get_no_segmentation_scores(cli):
    for _, name, scene in EACH:
        save(scene.image, f"data/{name}.JPG")
    assert "without masks" in cli("train", *TINY, "--data.root", "data", "--out", "run").ok().out
    summary = json.loads(Path("run/evaluation/summary.json").read_text())
    assert "mse" in summary and "fg_ari" not in summary


def truncate():
    path = Path("data/train/images/train13.PNG")
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize(
    ("write", "damage", "words"),
    [
        (index_masks, truncate, ["train13.PNG"]),
        (
            index_masks,
            lambda: save(np.zeros((9, 9), np.uint8), "data/train/masks/train3.png"),
            ["train3.png", "9 x 9"],
        ),
        (index_masks, lambda: Path("data/test/masks/test2.png").unlink(), ["test2.PNG", "no mask"]),
        (coco, lambda: Path("data/train2017/5.png").unlink(), ["5.png"]),
        (voc, lambda: Path("data/VOC2012/JPEGImages/val1.png").unlink(), ["val1"]),
        (hdf5_groups, lambda: Path("data/scenes.hdf5").write_bytes(b"no"), ["scenes.hdf5"]),
        (Path("data").mkdir, lambda: None, ["data", "no images"]),
    ],
)
def test_a_bad_file_is_named_before_training_starts(write, damage, words, cli):
    write()
    damage()
    cli("train", *TINY, "--data.root", "data", "--out", "run").refused(*words)
    assert not Path("run").exists()


def test_oversized_files_are_refused_under_a_memory_cap(spawn):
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
        process = spawn("data", "--data.root", root, "--out", "out", preexec_fn=cap)
        error = process.communicate()[1]
        assert process.returncode == 1 and name in error and "limit" in error, error
