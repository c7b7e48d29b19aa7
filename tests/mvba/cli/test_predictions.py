"""`evaluate --predictions` scores what another program wrote, as it would score that model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import mvba
from tests.datamodules.readers.writers import COLOURS, WRITERS, drawn, put, save
from tests.support import read

pytestmark = pytest.mark.slow
EACH = drawn()
TESTS = [scene for split, _, scene in EACH if split == "test"]
DATA = "--data.root=data", "--data.image_size=16"


def evaluate(cli, *options, out="scores"):
    return cli("evaluate", "--predictions=theirs", *options, f"--out={out}")


@pytest.mark.parametrize("postprocess", ["none", "edges"])
def test_they_score_as_their_model_does(postprocess, cli):
    WRITERS["index masks"](EACH, list)
    cli("predict", "colour_k_means", "data/test/images", DATA[1], "--out=theirs").ok()
    terms = *DATA, f"--postprocess={postprocess}"
    untuned = "--model.place_weight=0.2"
    cli("evaluate", "colour_k_means", untuned, *terms, "--out=model").ok()
    evaluate(cli, *terms, "--model.slots=5").ok()
    for name in ("per_image.csv", "floors.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(f"scores/{name}"), pd.read_csv(f"model/{name}"))
    cli("compare", "scores", "model", "--out=both").ok()


FORMS = {
    "{n}.png": lambda mask: COLOURS[mask],
    "masks/test/{n:06}.PNG": lambda mask: (1000 * (4 - mask)).astype(np.uint16),
    "test/images/{n}.npy": lambda mask: -7.0 * mask[None],
    "{n}.npy": lambda mask: np.kron(mask, np.ones((3, 3), int)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["index masks", "hdf5 groups", None])
def test_any_labels_in_any_usual_place_will_do(form, layout, cli):
    data = DATA if layout else ("--data.test_scenes=7", "--data.image_size=16")
    if layout:
        WRITERS[layout](EACH, list)
    for number, scene in enumerate(TESTS):
        path = Path("theirs", form.format(n=number))
        path.parent.mkdir(parents=True, exist_ok=True)
        labels = FORMS[form](scene.mask)
        np.save(path, labels) if path.suffix == ".npy" else save(labels, path)
    evaluate(cli, *data).ok()
    assert read("scores/summary.json")["mbo"] == 1


def test_they_are_cropped_as_the_true_masks_are(cli):
    wide = [np.pad(x.mask, ((0, 0), (8, 8))).astype(np.uint8) for x in TESTS]
    large = [np.kron(mask, np.ones((2, 2), np.uint8)) for mask in wide]
    for number, mask in enumerate(large):
        save(COLOURS[mask], f"data/test/images/{number}.png")
        save(mask, f"data/test/masks/{number}.png")
    protocol = *DATA, "--data.fit=crop", "--data.mask_size=32"
    for labels in (large, wide, [scene.mask.astype(np.uint8) for scene in TESTS]):
        for number, mask in enumerate(labels):
            save(mask, f"theirs/{number}.png")
        evaluate(cli, *protocol).ok()
        assert read("scores/summary.json")["mbo"] == 1
    save(large[0].T, "theirs/0.png")
    assert "0.png: it is 32 x 64" in evaluate(cli, *protocol).err


def test_a_missing_or_unclear_file_is_an_error(cli):
    WRITERS["index masks"](EACH, list)
    shutil.copytree("data/train/masks", "theirs/train")

    def refusal():
        said = evaluate(cli, *DATA)
        assert said.status == 1 and not Path("scores/summary.json").exists()
        return said.err.splitlines()[-1]

    assert "7 of the 7 test images: images/0" in refusal()
    shutil.copytree("data/test/masks", "theirs/test")
    np.save("theirs/test/3.npy", np.zeros((2, 16, 16)))
    assert "test/3.npy and test/3.png" in refusal()
    Path("theirs/test/3.png").unlink()
    assert "argmax" in refusal()
    np.save("theirs/test/3.npy", np.array([print], object), allow_pickle=True)
    assert "3.npy: not an array of numbers" in refusal()


def test_tracks_are_scored_with_their_own_labels(cli):
    for video in ("kite", "swan"):
        for frame in range(4):
            mask = np.zeros((16, 16), np.uint8)
            mask[2:6, frame : frame + 4] = 1
            mask[9:13, 4:8] = 2
            save(COLOURS[mask], f"data/images/{video}/{frame}.png")
            save(mask, f"data/masks/{video}/{frame}.png")
            swaps = video == "swan" and frame > 1
            labels = np.array([5, 0, 9] if swaps else [5, 9, 0], np.uint8)[mask]
            save(Image.fromarray(labels), f"theirs/{video}/{frame}.png")
    settings = {"data.root": "data", "data.image_size": 16}
    out = mvba.evaluate(settings=settings, predictions="theirs", video=True, out="scores")
    clips = pd.read_csv(out / "per_clip.csv")
    assert clips["id_switches"].tolist() == [0, 2] and clips["frame_mbo"].tolist() == [1, 1]
    assert clips["video_mbo"].tolist() == pytest.approx([1, 1 / 3])


def test_a_folder_of_masks_for_each_image_is_a_label_map(cli):
    WRITERS["index masks"](EACH, list)
    for number, scene in enumerate(TESTS):
        for label in np.unique(scene.mask[scene.mask > 0]):
            save(255 * (scene.mask == label).astype(np.uint8), f"theirs/{number}/{label}.png")
    evaluate(cli, *DATA).ok()
    assert read("scores/summary.json")["mbo"] == 1


def test_maps_that_were_enlarged_smoothly_are_refused(cli):
    WRITERS["index masks"](EACH, list)
    for number, scene in enumerate(TESTS):
        smooth = Image.fromarray(COLOURS[scene.mask].astype(np.uint8)).resize((64, 64))
        save(np.asarray(smooth), f"theirs/{number}.png")
    said = evaluate(cli, *DATA)
    assert said.status == 1 and "look blurred" in said.err


def test_cocos_results_are_paired_by_image_id(cli):
    images, objects = [], []
    for number, scene in enumerate(TESTS):
        save(scene.image, f"data/val2017/{number}.png")
        images.append({"id": 90 - number, "file_name": f"{number}.png", "width": 16, "height": 16})
        for label in np.unique(scene.mask[scene.mask > 0]):
            outline = coco_masks.encode(np.asfortranarray(scene.mask == label))
            outline["counts"] = outline["counts"].decode()
            about = {"id": len(objects), "image_id": 90 - number, "category_id": 1, "score": 0.5}
            objects.append(about | {"segmentation": outline})
    truth = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}
    put("data/annotations/instances_val2017.json", json.dumps(truth))
    put("results.json", json.dumps(objects[::-1]))
    cli("evaluate", "--predictions=results.json", *DATA, "--out=scores").ok()
    assert read("scores/summary.json")["mbo"] == 1
