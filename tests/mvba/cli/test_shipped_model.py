import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageDraw
from skimage import data

import mvba
from mvba.config.effects import experiment_changes, training_changes
from mvba.config.resolving import resolve
from mvba.storage.checkpoint import locate, read_checkpoint, restore, stored_config
from tests.support import SMALL_PROBE_FLAGS, read

needs_backbone = pytest.mark.skipif(
    not try_to_load_from_cache("facebook/dinov2-small", "model.safetensors"),
    reason="facebook/dinov2-small has not been downloaded",
)


def test_it_is_small_and_is_the_default_run():
    assert locate("mvba-full").stat().st_size < 2e6
    _, config, checkpoint = restore(locate("mvba-full"), allow_imports=False)
    raw_run = resolve({"postprocess": "none", "postprocess.relink": True})
    assert experiment_changes(raw_run, config).keys() == {"trainer.val_loss"}
    assert checkpoint["global_step"] == 2000


def test_it_splits_a_picture_that_it_never_saw(cli):
    image = Image.new("RGB", (128, 128), (240, 240, 240))
    ImageDraw.Draw(image).ellipse((14, 14, 50, 50), fill="red")
    ImageDraw.Draw(image).rectangle((76, 70, 110, 104), fill="blue")
    image.save("mine.png")
    cli("predict", "mvba-full", "mine.png", "--out=split").ok()
    segments = np.asarray(Image.open("split/mine_segments.png"))
    parts = [np.unique(p) for p in (segments[22:42, 22:42], segments[76:98, 82:104], segments[-9:])]
    assert list(map(len, parts)) == [1, 1, 1] and len(np.unique(parts)) == 3


@pytest.mark.slow
def test_it_can_be_scored_and_probed(cli):
    cli("evaluate", "mvba-full").refused("--out")
    cli("evaluate", "mvba-full", "--data.test_scenes=50", "--data.train_scenes=9", "--out=e").ok()
    assert read("e/summary.json")["fg_ari"] > 0.9
    cli("probe", "--backbone=mvba-full", *SMALL_PROBE_FLAGS, "--layers=what", "--out=p").ok()
    assert "mvba-full" in set(pd.read_csv("p/layers.csv")["backbone"])


@pytest.mark.slow
def test_a_folder_of_that_name_comes_first(trained):
    shutil.copytree(trained, Path("mvba-full"))
    assert mvba.load("mvba-full").image_size == 16


@pytest.mark.parametrize(
    ("name", "recipe"), [("mvba-photos", "photos"), ("mvba-photos-fine", "photos_fine")]
)
def test_a_model_for_photographs_is_small_and_is_its_recipe(name, recipe):
    path = locate(name)
    config = stored_config(read_checkpoint(path), path, allow_imports=False)
    assert path.stat().st_size < 10e6
    assert not training_changes(resolve({}, recipe), config)
    assert config.postprocess.smoothing and config.postprocess.relink


@needs_backbone
@pytest.mark.slow
def test_the_fine_model_follows_an_outline_more_closely():
    """A disc of the cat, pasted on a wall, has a known outline."""
    rows, columns = np.indices((448, 448))
    disc = np.hypot(rows - 200, columns - 230) < 90
    cat, wall = (
        np.asarray(Image.fromarray(x).resize((448, 448))) for x in (data.chelsea(), data.brick())
    )
    image = torch.tensor(np.where(disc, cat.transpose(2, 0, 1), wall) / 255).float()[None]
    overlaps = []
    for name in ("mvba-photos", "mvba-photos-fine"):
        segments = mvba.load(name).decompose(image).masks.argmax(1)
        overlaps.append(mvba.score_masks(segments, disc[None].astype(int))["mbo"].item())
    assert 0.8 < overlaps[0] < overlaps[1]


@needs_backbone
@pytest.mark.slow
def test_it_keeps_a_large_object_whole_and_parts_smaller_ones(cli):
    for name in ("chelsea", "astronaut"):
        Image.fromarray(getattr(data, name)()).save(f"{name}.png")
    cli("predict", "mvba-photos", "chelsea.png", "astronaut.png", "--out=o").ok()
    cat, scene = (np.asarray(Image.open(f"o/{n}_segments.png")) for n in ("chelsea", "astronaut"))
    assert Image.open("o/chelsea_overlay.png").size == (451, 300)
    face = cat[20:260, 60:300]
    assert np.bincount(face.ravel()).max() > 0.95 * face.size
    suit = scene[330, 90]
    helmet = scene[450, 380]
    flag = scene[100, 30]
    assert len({suit, helmet, flag}) == 3
    cli("evaluate", "mvba-photos", "--out=e").refused("--data.root")


def test_a_pillow_image_is_decomposed_as_its_pixels_are():
    pixels = np.full((48, 64, 3), 240, np.uint8)
    pixels[8:24, 8:24] = 255, 0, 0
    model = mvba.load("mvba-full")
    expected = model.decompose(torch.tensor(pixels).permute(2, 0, 1)[None] / 255).masks
    torch.testing.assert_close(
        model.decompose(Image.fromarray(pixels).convert("RGBA")).masks, expected
    )
