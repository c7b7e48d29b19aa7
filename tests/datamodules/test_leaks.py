"""No test score counts a training image, its copy, or a frame of a training video."""

import shutil
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mvba
from benchmarks import leaks
from datamodules import InputError
from tests.datamodules.readers.writers import WRITERS, drawn, opened, put, save
from tests.support import TINY, read

EACH = drawn()
SCENES = [scene for *_, scene in drawn(sizes={"train": 60})]


def save_scene(scene, name):
    save(scene.image, name)
    save(scene.mask.astype(np.uint8), name.replace("images", "masks"))


def kept_tests(data):
    data.leave_out_leaks()
    return data.names("test")


@pytest.mark.slow
def test_copies_are_left_out_and_counted(cli):
    WRITERS["index masks"](EACH, list)
    save_scene(EACH[4][2], "data/test/images/again.bmp")
    save(EACH[-1][2].image, "more/x.png")
    options = "--data.root=data", "--data.unlabelled=more"
    assert "2 of 8 test images" in cli("data", *options, "--out=o").ok().err
    assert "Left out 2 of 8 test images" in cli("train", *TINY, *options, "--out=run").ok().out
    scored = pd.read_csv("run/evaluation/per_image.csv")["file"].tolist()
    assert scored == [f"test/images/{number}.PNG" for number in range(6)]
    assert len(pd.read_csv("run/evaluation/left_out.csv")) == 2
    assert "Left out 2 of 8" in Path("run/evaluation/report.html").read_text()

    # Any other model gets the same test set, and so does a user's own Trainer.
    cli("evaluate", "colour_regions", *options, "--data.image_size=16", "--out=rival").ok()
    assert pd.read_csv("rival/per_image.csv")["file"].tolist() == scored
    data = opened(unlabelled="more")
    metrics = mvba.SegmentationMetrics()
    module = mvba.MVBAModule({"data.image_size": 16})
    lightning.Trainer(logger=False, callbacks=[metrics]).test(module, data, verbose=False)
    assert len(metrics.loop_scores.table) == 6


@pytest.mark.slow
def test_a_checkpoint_knows_its_training_images_anywhere(cli, trained):
    WRITERS["index masks"](drawn(seed=1), list)
    cli("train", *TINY, "--data.root=data", f"--trainer.init_from={trained}", "--out=run").ok()
    shutil.copy("run/checkpoints/last.ckpt", "final.ckpt")
    shutil.copytree("data/train", "other/test")
    shutil.rmtree("data")
    said = cli("evaluate", "final.ckpt", "--data.root=other", "--out=no")
    assert said.status == 1 and "all 20 were trained on" in said.err

    for number, (*_, scene) in enumerate(drawn(seed=2)[:3]):
        save_scene(scene, f"other/test/images/new{number}.png")
    cli("evaluate", "final.ckpt", "--data.root=other", "--out=scores").ok()
    assert (read("scores/meta.json")["images"], read("scores/meta.json")["left_out"]) == (3, 20)
    out = mvba.evaluate(mvba.load("final.ckpt"), {"data.root": "other"}, out="loaded")
    assert read(out / "meta.json")["left_out"] == 20

    # So does a model that starts from its weights.
    for number, (split, _, scene) in enumerate(drawn(seed=3, sizes={"train": 8, "val": 2})):
        save_scene(scene, f"other/{split}/images/{number}.png")
    cli("train", *TINY, "--data.root=other", "--trainer.init_from=final.ckpt", "--out=next").ok()
    assert read("next/evaluation/meta.json")["left_out"] == 20


@pytest.mark.slow
def test_drawn_training_scenes_are_known_in_files(cli, trained):
    WRITERS["index masks"]([("test", n, x[2]) for n, x in enumerate(EACH[17:23])], list)
    assert "Left out 3 of 6" in cli("evaluate", trained, "--data.root=data", "--out=o").ok().out


def moving(video, frame):
    """A textured ground of its own for each video, and a square that moves a pixel a frame."""
    image = np.random.default_rng(video).integers(0, 200, (16, 16, 3), np.uint8)
    image[4:8, frame : frame + 4] = 255
    return image


@pytest.mark.parametrize(
    "form",
    [
        "{split}/{video}/{frame}.png",
        "{split}/images/{video}_frame_{frame:04}.png",
        "{split}/{video}_{frame:03}.png",
        "{split}/images/{video}_mp4-{frame}_jpg.rf.0123456789abcdef.png",
    ],
)
def test_frames_of_a_training_video_are_left_out(form):
    for number, video in enumerate(["bear", "boat", "goat", "kite"]):
        for frame in range(6):
            is_test = video == "kite" or (video == "boat" and frame > 3)
            name = form.format(split="test" if is_test else "train", video=video, frame=frame)
            save(moving(number, frame), f"data/{name}")
    kept = kept_tests(opened(val="*goat*"))
    assert len(kept) == 6 and all("kite" in name for name in kept)
    assert len(kept_tests(opened(val="*goat*", group_by="image"))) == 8


def test_unpadded_frames_are_held_out_by_video_and_classes_are_not():
    for number, name in enumerate(["bear", "boat", "goat", "kite", "swan"]):
        for frame in range(12):
            save(moving(number, frame), f"videos/{name}/{frame + 1}.png")
            save(SCENES[12 * number + frame].image, f"classes/{name}/{frame + 1}.png")
    for root, are_videos in {"videos": True, "classes": False}.items():
        data = opened(root)
        train, test = ({x.split("/")[0] for x in data.names(s)} for s in ("train", "test"))
        assert train.isdisjoint(test) == are_videos
        assert kept_tests(data) and not data.leaks


def test_one_video_cannot_be_its_own_test_set():
    for frame in range(12):
        save(moving(0, frame), f"data/frame_{frame}.png")
    with pytest.raises(InputError, match=r"no test image is left.*frames of training videos"):
        kept_tests(opened())


def test_one_copied_frame_takes_its_video_out_unless_it_is_blank():
    blank = np.zeros((16, 16, 3), np.uint8)
    images = {"t": [moving(0, 0), blank], "a": [moving(0, 0), moving(0, 1)], "v": [moving(2, 0)]}
    images["b"] = [moving(1, 0), blank]
    rows = ["image,split,video"]
    for video, frames in images.items():
        for frame, image in enumerate(frames):
            save(image, f"data/{video}{frame}.png")
            split = {"t": "train", "v": "val"}.get(video, "test")
            rows.append(f"{video}{frame}.png,{split},{video}")
    put("data/list.csv", "\n".join(rows))
    assert kept_tests(opened("data/list.csv")) == ["b0.png"]


def test_files_named_as_copies_are_left_out():
    for number, name in enumerate(["train/a", "train/b", "val/c", "test/a_flipped", "test/d"]):
        save(SCENES[number].image, f"data/{name}.png")
    assert kept_tests(opened()) == ["test/d.png"]


@pytest.mark.parametrize("images", [leaks.synthetic_scenes, leaks.scans])
def test_changed_copies_are_left_out_and_no_other_images(images):
    assert not any(leaks.errors(images(), 12).values())


def test_other_objects_before_one_backdrop_are_no_copies():
    backdrop = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 7, 3), np.uint8))
    assert not any(leaks.errors(leaks.fixed_camera(backdrop), 12).values())


@pytest.mark.slow
def test_photographs_are_known_in_any_size_and_no_others_are(coco_sample):
    assert not any(leaks.errors(leaks.photographs(coco_sample), 30).values())


def test_a_manifests_group_id_keeps_a_patient_in_one_split():
    rows = ["image,Group ID"]
    for number, scene in enumerate(SCENES):
        save(scene.image, f"data/{number}.png")
        rows.append(f"{number}.png,patient{number % 20}")
    put("data/list.csv", "\n".join(rows))
    data = opened("data/list.csv")
    train, test = ({int(x[:-4]) % 20 for x in data.names(split)} for split in ("train", "test"))
    assert test and train.isdisjoint(test)
