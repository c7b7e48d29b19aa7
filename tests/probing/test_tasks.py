"""Patches, captions, the ladder and comparisons, on models with planted answers."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

import probing
from datamodules import InputError
from datamodules.vocabulary import COLOURS, SHAPES
from probing.measures.patch_pairs import auc_within
from probing.measures.units import compare_models
from probing.monitor import logged_values
from probing.result import Units
from probing.tasks.ladder import capacity
from tests.datamodules.readers.writers import save
from tests.support import SMALL_PROBE_FLAGS


def test_auc_within_strata_equals_scikit_learns():
    draws = np.random.RandomState(0)
    scores = draws.randint(9, size=300)
    same = draws.rand(300) < 0.4
    strata = draws.randint(4, size=300)
    parts = [(scores[strata == n], same[strata == n]) for n in range(4)]
    aucs = [roc_auc_score(y, x) for x, y in parts]
    expected = np.average(aucs, weights=[y.sum() * (~y).sum() for _, y in parts])
    assert auc_within(scores, same, strata) == pytest.approx(expected)


class Planted(nn.Module):
    """Red holds an object's identity and green its class. A layer reads one, or the place."""

    def __init__(self):
        super().__init__()
        self.identity, self.kind, self.place = (nn.Identity() for _ in range(3))

    def forward(self, images):
        cells = (255 * images[:, :, 2::4, 2::4]).round().long()
        self.identity(F.one_hot(cells[:, 0] // 40, 7).float())
        self.kind(F.one_hot(cells[:, 1] // 100, 3).float())
        grid = torch.stack(torch.meshgrid(*[torch.arange(8.0)] * 2, indexing="ij"))
        return self.place(grid.expand(len(images), -1, -1, -1))


@pytest.mark.slow
def test_identity_is_found_and_place_or_class_alone_fails_its_control():
    draws = np.random.RandomState(0)
    for number in range(70):
        seeds = draws.rand(4, 2) * 8
        places = np.indices((8, 8)).transpose(1, 2, 0)
        mask = 1 + np.square(places[:, :, None] - seeds).sum(3).argmin(2).repeat(4, 0).repeat(4, 1)
        mask = np.pad(mask[1:-1, 1:-1], 1)  # an object on the border might be a floor
        name = f"set/{'train' if number < 30 else 'test'}/{{}}/{number}.png"
        save(
            np.dstack([40 * mask, 100 * (1 + mask % 2), 0 * mask]).astype("u1"),
            name.format("images"),
        )
        save(mask.astype("u1"), name.format("masks"))
        save((1 + mask % 2).astype("u1"), name.format("semantic"))
    result = probing.probe(Planted(), tasks=["patches"], scenes="set", image_size=32, pair_steps=60)
    found = result.patches.set_index(["backbone", "layer"])
    assert (
        found.loc[("Planted", "identity"), ["auc", "matched_auc", "same_class_auc", "chosen"]]
        .eq(1)
        .all()
    )
    assert (
        found.loc[("Planted", "kind"), "auc"] > 0.7
        and found.loc[("Planted", "kind"), "same_class_auc"] == 0.5
    )
    place = found.loc["Planted", "place"]
    assert place["auc"] > 0.75 and place["matched_auc"] == pytest.approx(0.5, abs=0.05)
    assert found.loc[("distance", "8 x 8"), "matched_auc"] == 0.5
    assert logged_values(result)["binding/identity/patch_auc"] == 1


class Reader(nn.Module):
    """Reads the objects off the pixels. `code` turns (colour, shape) pairs into a vector."""

    def __init__(self, image_code, text_code=None):
        super().__init__()
        self.codes = image_code, text_code or image_code

    def forward(self, images):
        return images

    def encode_image(self, images):
        found = []
        for image in (255 * images).round().permute(0, 2, 3, 1).numpy():
            looks = []
            for colour, value in enumerate(COLOURS.values()):
                if (pixels := np.argwhere((image == value).all(2))).size:
                    filled = len(pixels) / np.prod(np.ptp(pixels, axis=0) + 1)
                    looks.append((colour, 2 if filled < 0.64 else 0 if filled < 0.87 else 1))
            found.append(self.codes[0](looks))
        return torch.stack(found)

    def encode_text(self, texts):
        named = [re.findall(f"({'|'.join(COLOURS)}) (\\w+)", text) for text in texts]
        looks = [[(list(COLOURS).index(c), SHAPES.index(s)) for c, s in own] for own in named]
        return torch.stack(list(map(self.codes[1], looks)))


def bag(looks):
    return torch.bincount(
        torch.tensor([n for c, s in looks for n in (c, 8 + s)]), minlength=11
    ).float()


def bound(looks):
    return torch.bincount(torch.tensor([3 * c + s for c, s in looks]), minlength=24).float()


def misaligned(looks):
    """It binds, but lists the shapes in another order than the image side does."""
    return bound([(colour, (shape + 1) % 3) for colour, shape in looks])


@pytest.mark.slow
def test_captions_tell_a_bag_from_binding_and_from_misalignment():
    models = {"bag": Reader(bag), "bound": Reader(bound), "apart": Reader(bound, misaligned)}
    settings = {"caption_objects": [1, 2], "caption_trials": 32, "image_size": 96}
    result = probing.probe(models, tasks=["captions"], **settings)
    found = result.captions.set_index(["backbone", "test", "objects"])["accuracy"].sort_index()
    assert found["bound"].drop("swapped_mapped").eq(1).all()
    assert found["bag", "feature"].eq(1).all() and found["bag", "conjunction", 1] == 1
    assert [found["bag", test, 2] for test in ("conjunction", "swapped", "swapped_mapped")] == [
        0.5
    ] * 3
    assert found["apart", "swapped", 2] < 0.6 and found["apart", "swapped_mapped", 2] > 0.85
    row = result.differences.set_index(["a", "b"]).loc["bag", "bound"]
    assert (row.difference, row.p_holm) == (-0.5, 0)
    with pytest.raises(InputError, match="no text tower"):
        probing.probe(nn.Conv2d(3, 3, 1), tasks=["captions"])


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 10), (0.05, 90, 100)])
def test_equal_models_seldom_differ_and_unequal_ones_do(gain, least, most):
    """Each has twelve equally good layers, so a layer chosen on the test units would show."""
    draws = np.random.RandomState(0)
    alarms = 0
    for _ in range(100):
        difficulty = draws.rand(60)
        rows = [
            {"task": "t", "backbone": name, "units": Units(scores[:20], scores[20:])}
            for name, layers in (("a", 12), ("b", 1))
            for scores in difficulty + gain * (name == "a") + 0.05 * draws.randn(layers, 60)
        ]
        alarms += compare_models(rows, ["a", "b"])[1][0]["p_holm"] <= 0.05
    assert least <= alarms <= most


def test_capacity_is_where_the_auc_falls_below_the_goal():
    assert capacity([1, 0.95, 0.85, 0.95]) == pytest.approx(3.5)
    assert capacity([0.5] * 4) == pytest.approx(1.2) and capacity([0.9] * 4) == np.inf


@pytest.mark.rendered
@pytest.mark.slow
def test_the_command_compares_models_on_patches_and_the_ladder(cli, tiny_vit):
    given = [
        *SMALL_PROBE_FLAGS,
        f"--colours={','.join(COLOURS)}",
        "--patch_images=20",
        "--image_size=48",
    ]
    models = ["--backbone=mvba-full", f"--backbone={tiny_vit}"]
    said = cli("probe", *models, "--tasks=patches,ladder", *given, "--bags=6", "--out=p").ok().out
    assert "On ladder, " in said and "On patches, " in said
    patches = pd.read_csv("p/patches.csv")
    assert patches.loc[patches["backbone"] == "mvba-full", "layer"].tolist() == ["encoder"]
    assert {"distance", "pixels", "mvba-full (untrained)", "mvba-full (cosine)"} < {
        *patches["backbone"]
    }
    assert pd.read_csv("p/differences.csv")["task"].tolist() == ["ladder", "patches"]
    assert "the marked patch" in Path("p/report.html").read_text()
    cli("probe", *models, "--tasks=captions", "--out=p").refused("mvba-full", "no text tower")
