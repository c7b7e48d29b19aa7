"""Where a reader has to guess: it guesses right or stops, says so, and can be overridden."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO

from datamodules import InputError
from tests.datamodules.readers import writers
from tests.datamodules.readers.writers import COLOURS, WRITERS, drawn, opened, put, save
from tests.support import FIXTURES, TINY, read

EACH = drawn()
SCENES = [scene for *_, scene in drawn(sizes={"train": 80})]
LARGE = drawn(side=64)


def names(data, split):
    scenes = data.stored.splits[split]
    return [scenes.name(at) for at in range(len(scenes))]


def warnings(**options):
    data = opened(**options)
    data.inspect()
    return " ".join(text for kind, text in data.stored.found.warnings.items() if kind != "few")


def assert_stops(words, option, value, **options):
    """The reader stops with these words, until the option settles the matter."""
    with pytest.raises(InputError, match=f"{words}.*data.{option}"):
        opened(**options).inspect()
    opened(**options, **{option: value}).inspect()


def with_masks(paint, each=EACH, ending="png", **options):
    for split, number, scene in each:
        save(scene.image, f"data/{split}/images/{number}.png")
        save(paint(scene.mask), f"data/{split}/masks/{number}.{ending}", **options)


@pytest.mark.slow
def test_guesses_are_printed_stored_and_overridden(cli):
    WRITERS["voc"](EACH, list)
    said = cli("data", "--data.root=data", "--data.image_size=16", "--out=o").ok()
    assert "guessed data.masks: VOC2012/SegmentationObject/" in said.out
    assert "objects_before" in said.out and "only 7 images" in said.err
    unmasked = ["VOC2012/JPEGImages/without_a_mask.png", "no mask"]
    assert unmasked in pd.read_csv("o/left_out.csv").values.tolist()
    cli("train", *TINY, "--data.root=data", "--data.masks=*/SegmentationClass", "--out=run").ok()
    assert "masks" not in (guesses := read("run/run.json")["data"]["guesses"])
    assert guesses["background"] == "0 or black" and "test.txt" in guesses["test"]
    assert "class would count as one" in Path("run/evaluation/report.html").read_text()
    cli("data", "--data.root=data", "--data.test=tset", "--out=o").refused("data.test", "tset")
    put("data/none.txt", "")
    cli("data", "--data.root=data", "--data.test=none.txt", "--out=o").refused("lists no image")
    cli("train", "--data.background=3").refused("data.background", "no effect")


def test_options_name_what_no_rule_would_find():
    for number, scene in enumerate(SCENES[:12]):
        save(scene.image, f"data/x/{'AB'[number % 2]}/p{number}_left.png")
        save(
            np.where(scene.mask, scene.mask + 7, 7).astype("u1"),
            f"data/y/{'AB'[number % 2]}/p{number}_t.png",
        )
    data = opened(images="x", masks=Path("data/y"), background=7, ignore=[8], test="x/B", train="*")
    assert names(data, "test") == [f"x/B/p{number}_left.png" for number in range(1, 12, 2)]
    assert np.array_equal(data.scenes("test")[0].mask == 0, SCENES[1].mask == 0)
    assert np.array_equal(data.scenes("test")[0].mask < 0, SCENES[1].mask == 1)
    assert opened(images="x", masks="none").scenes("train")[0].mask is None


@pytest.mark.slow
def test_class_masks_alone_give_an_object_for_each_class():
    WRITERS["voc"](EACH, list)
    shutil.rmtree("data/VOC2012/SegmentationObject")
    assert_stops("of classes", "masks", "*/SegmentationClass")
    for at, (*_, scene) in enumerate(EACH[:20]):
        found = opened(masks="*/SegmentationClass").scenes("train")[at]
        classes = writers.class_mask(scene)
        assert np.array_equal(np.array([0, *map(int, found.classes)])[found.mask], classes)


def test_lists_tell_apart_files_of_one_name():
    for number, scene in enumerate(SCENES[:12]):
        save(scene.image, f"data/{('cat', 'dog')[number % 2]}/{number // 2}.png")
    put("data/train.txt", "cat/0.png 0\ndog/1.png 1\n\n./cat/2\nDOG\\3.PNG\n/home/x/cat/4.png\n")
    put("data/val.txt", "dog/0.png\n")
    put("data/test.txt", "cat/1.png\n")
    data = opened()
    assert names(data, "train") == ["cat/0.png", "cat/2.png", "cat/4.png", "dog/1.png", "dog/3.png"]
    assert names(data, "test") == ["cat/1.png"] and len(data.stored.found.left_out) == 5
    for line, words in {
        "5.png": "could be",
        "cat/0.png": "test and for train",
        "cow/5.png": "missing",
    }.items():
        put("data/test.txt", line)
        with pytest.raises(InputError, match=words):
            opened()


@pytest.mark.parametrize("folder", ["images", "holiday/2024"])
def test_a_made_split_is_the_same_from_each_level(folder):
    for number, scene in enumerate(SCENES):
        save(scene.image, f"data/{folder}/{number}.png")
    outer = names(opened(), "test")
    inner = names(opened(f"data/{folder}"), "test")
    assert outer == [f"{folder}/{name}" for name in inner]


@pytest.mark.parametrize("form", ["{v:08}/{f:08}.png", "clip_{v}/{f}.png", "v{v}_frame{f}.png"])
def test_frames_of_a_video_stay_together(form):
    videos = {form.format(v=n // 4, f=n % 4): n // 4 for n in range(80)}
    for name, scene in zip(videos, SCENES, strict=True):
        save(scene.image, f"data/{name}")
    for options, is_whole in ({}, True), ({"group_by": "image"}, False):
        data = opened(**options)
        train, val, test = ({videos[n] for n in names(data, s)} for s in ("train", "val", "test"))
        assert val and test and (not train & (val | test)) == is_whole


def test_clevrtex_has_its_official_split():
    writers.clevrtex([("all", n, scene) for n, scene in enumerate(SCENES[:25]) if n != 7], list)
    assert_stops("lacks images", "test", "*0.png")
    writers.clevrtex([("all", 7, SCENES[7])], list)
    data = opened()
    found = {s: [int(name[-10:-4]) for name in names(data, s)] for s in ("test", "val", "train")}
    assert found == {"test": [0, 1], "val": [2, 3, 4], "train": list(range(5, 25))}


def resized(mask):
    return Image.fromarray(COLOURS[mask[::2, ::2]]).resize((64, 64), Image.Resampling.BILINEAR)


@pytest.mark.parametrize(
    ("paint", "words", "option", "value"),
    [
        (resized, "blurred", "masks", "*/masks"),
        (lambda mask: np.zeros_like(mask, np.uint8), "no objects at all", "background", 0),
        (lambda mask: np.where(mask == 1, 0, mask + 1).astype(np.uint8), "border", "background", 1),
        (lambda mask: np.array([0, 40, 255, 90, 100], np.uint8)[mask], "255", "ignore", "none"),
    ],
)
@pytest.mark.slow
def test_masks_that_look_wrong_stop_the_reader(paint, words, option, value, cli):
    with_masks(paint, LARGE)
    assert_stops(words, option, value, image_size=64)
    # The manifest of its best guess is written all the same, and is the user's word from then on.
    said = cli("data", "--data.root=data", "--out=o")
    assert said.status == 1 and words in said.err and "o/manifest.csv" in said.err
    opened("o/manifest.csv", image_size=64).inspect()


def test_images_that_look_wrong_stop_the_reader():
    textured = writers.SceneDataModule(writers.DataOptions(kind="textured")).scenes("train")
    for number in range(8):
        save(textured[number].image, f"data/a/{number}.png")
        save(COLOURS[textured[number].mask], f"data/b/{number}.png")
        save(SCENES[number].image // 16, f"dark/{number}.png")
        save(SCENES[number].image, f"phone/{number}.png")
    assert_stops("b/.*look like masks", "images", "a")
    assert_stops("nearly black", "images", "*.png", root="dark")
    put("phone/8.heic", "")
    assert_stops("8.heic", "images", "*.png", root="phone")
    Path("phone/8.heic").rename("phone/7.heic")  # the same picture in another form
    later = [Image.fromarray(SCENES[9].image)]
    save(SCENES[8].image, "phone/8.gif", save_all=True, append_images=later)
    assert_stops("8.gif has several frames", "images", "*", root="phone")


def test_only_a_lossless_webp_is_a_mask():
    with_masks(COLOURS.__getitem__, ending="webp", lossless=True)
    assert np.array_equal(opened().scenes("train")[0].mask, EACH[0][2].mask)
    with_masks(COLOURS.__getitem__, ending="webp", quality=95)
    with pytest.raises(InputError, match="lossy WebP"):
        opened()


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_a_mask_follows_its_photographs_rotation(orientation, drawn_on):
    mask = np.zeros((16, 32), np.uint8)
    exif = Image.Exif()
    mask[2:6, 4:12] = 255
    exif[0x0112] = orientation
    save(mask, "data/test/a.png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("data/test/a.png")))
    save(mask if drawn_on == "stored" else upright, "data/test/a_mask.png")
    is_unclear = orientation < 5
    if is_unclear:
        assert_stops("EXIF", "masks_on", drawn_on)
    scene = opened(masks_on=drawn_on if is_unclear else "auto").scenes("test")[0]
    assert scene.mask.any() and np.array_equal(scene.image[..., 0] > 127, scene.mask == 1)


def test_several_background_layers_must_be_stated():
    room = np.zeros((16, 16), int)
    room[4:, :8] = 2
    room[4:, 8:] = 3
    room[11:] = 1
    Path("data").mkdir()
    with h5py.File("data/rooms.h5", "w") as file:
        file["image"] = np.stack([scene.image for scene in SCENES[:8]])
        entities = np.stack([np.where(scene.mask, scene.mask + 3, room) for scene in SCENES[:8]])
        file["mask"] = np.stack([entities == k for k in range(8)], 1)
        file["shape"] = np.tile(np.arange(8) * 10, (8, 1))
    assert_stops("border", "background", range(4))
    scenes = opened(background=range(4), test="*").scenes("test")
    assert np.array_equal(scenes[0].mask > 0, SCENES[0].mask > 0) and scenes[0].classes[0] == "40"


def coco_of(files, annotations=()):
    images = [{"id": n, "file_name": f, "width": 16, "height": 16} for n, f in enumerate(files)]
    annotations = [{"id": 40 + n, "image_id": 0, **x} for n, x in enumerate(annotations)]
    put("data/instances_test.json", {"images": images, "annotations": annotations})


def test_coco_never_takes_another_folders_image():
    for number, name in enumerate(["camA/1.png", "camA/2.png", "old/camA/1.png", "images/3.png"]):
        save(SCENES[number].image, f"data/{name}")
    for files in (["camB/1.png"], ["camA/2.png", "camB/1.png"], ["camB/2.png"]):
        coco_of(files)
        with pytest.raises(InputError, match="camB"):
            opened()
    for given, expected in {
        "camA/1.png": "camA/1.png",
        "C:\\me\\3.png": "images/3.png",
        "2.PNG": "camA/2.png",
    }.items():
        coco_of([given])
        assert names(opened(), "test") == [expected]


def test_coco_overlaps_crowds_and_boxes():
    def box(x, y, w, h, **more):
        return {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]], **more}

    save(SCENES[0].image, "data/1.png")
    parts = [box(4, 4, 2, 2), box(2, 2, 8, 8), box(8, 8, 8, 8, iscrowd=1)]
    parts.append({"segmentation": [], "bbox": [0, 14, 2, 2]})
    for order in (parts, parts[::-1]):
        coco_of(["1.png"], order)
        for options, areas in [
            ({}, {-1: 64, 1: 60, 2: 4}),
            ({"overlaps": "ignore", "crowds": "object"}, {-1: 12, 1: 56, 2: 60}),
        ]:
            mask = opened(**options).scenes("test")[0].mask
            assert {n: (mask == n).sum() for n in np.unique(mask[mask != 0])} == areas
    assert "1 annotations have no outline" in warnings()


@pytest.mark.parametrize("cut", range(1, 6))
def test_a_truncated_rle_is_refused_by_its_annotation(cut, cli):
    save(SCENES[0].image, "data/1.png")
    shape = writers.compressed(SCENES[0].mask > 0)
    coco_of(["1.png"], [{"segmentation": shape | {"counts": shape["counts"][:-cut]}}])
    cli("data", "--data.root=data", "--out=o").refused("annotation 40", "cut short")


@pytest.mark.slow
def test_real_coco_masks_equal_pycocotools(coco_sample):
    data = opened(str(coco_sample), overlaps="ignore", crowds="object").stored.splits["test"]
    oracle = COCO(coco_sample / "annotations/instances_val2017.json")
    ids = {f"val2017/{image['file_name']}": key for key, image in oracle.imgs.items()}
    assert len(data) == 206
    for at in range(len(data)):
        item = data.item(at)
        annotations = oracle.imgToAnns[ids[data.name(at)]]
        masks = [oracle.annToMask(each) for each in annotations]
        cover = sum(masks, np.zeros(item.ids.shape))
        assert np.array_equal(np.sign(item.ids), np.where(cover > 1, -1, cover))
        for each, mask in zip(annotations, masks, strict=True):
            for label in np.unique(item.ids[(mask > 0) & (cover == 1)]).tolist():
                assert np.array_equal(item.ids == label, (mask > 0) & (cover == 1))
                assert item.classes[label] == oracle.cats[each["category_id"]]["name"]


@pytest.mark.slow
def test_edited_masks_are_other_data(cli):
    with_masks(lambda mask: mask.astype(np.uint8))
    cli("train", *TINY, "--data.root=data", "--out=run").ok()
    before = Path("run/evaluation/per_image.csv").read_text()
    save(EACH[-1][2].mask.T.astype(np.uint8), "data/test/masks/6.png")
    assert "evaluation-last-" in cli("evaluate", "run").ok().out
    assert Path("run/evaluation/per_image.csv").read_text() == before
    cli("train", "--resume=run", "--trainer.max_steps=8").refused("began with")


@pytest.mark.parametrize("name", ["folder", "coco", "hdf5"])
@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_its_splits(name, cli):
    """That release wrote the fixture, on data that it split otherwise than today's rules do."""
    stored = FIXTURES / "splits_v1" / name
    writers.AS_FIRST_READ[name](drawn(sizes={"train": 30, "test": 12}), list)
    shutil.copytree(stored / "run", "run")
    before = read(stored / "meta.json")
    cli("train", *TINY, "--data.root=data", "--out=run").ok()
    assert Path("run/manifest.csv").exists()
    Path("data").rename("moved")
    cli("evaluate", "run", "--data.root=moved").ok()
    assert read("run/evaluation/meta.json")["test_set_hash"] == before["test_set_hash"]
    ours, theirs = (pd.read_csv(f / "per_image.csv") for f in (Path("run/evaluation"), stored))
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=5e-3, atol=5e-3)
    cli("train", *TINY, "--config=run/config.yaml", "--data.root=moved", "--out=new").ok()
    assert (
        json.loads(Path("new/evaluation/meta.json").read_text())["test_set_hash"]
        != before["test_set_hash"]
    )
