"""Foils and dots, on synthetic stand-ins and on the published files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn

import probing
from benchmarks.planted.items import write_dots, write_foils
from benchmarks.planted.models import Tokens, Towers, looks_in
from benchmarks.planted.seeing import objects_in
from datamodules import InputError
from datamodules.readers.published_tests import read_dots, read_foils
from tests.support import SHARED

HERE = Path()


class Describer(nn.Module):
    """Each object that a caption names falsely makes it less likely."""

    def score(self, images, prompts, answers):
        scenes = [{seen[:2] for seen in objects_in(image)} for image in images]
        return [[-len(set(looks_in(text)) - scene) for text in answers] for scene in scenes]


class Blind(nn.Module):
    def score(self, images, prompts, answers):
        return [[-float(text.index("circle")) for text in answers]] * len(images)


def test_the_text_alone_earns_a_perfect_score_and_no_verdict():
    models = {"sees": Describer(), "blind": Blind()}
    result = probing.probe(models, tasks=["foils"], items=write_foils(HERE, 0), image_size=64)
    table = result.foils.set_index("backbone")
    assert table["accuracy"].tolist() == [1, 1]
    assert table["blind"].tolist() == [pytest.approx(0.5, abs=0.1), 1]
    assert table["binds"].tolist() == [True, False]


@pytest.mark.rendered
def test_sugarcrepes_files_through_the_command(cli):
    Path("photos").mkdir()
    items = pd.read_csv(write_foils(Path("photos"), 0, images=12))
    Path("photos/0.png").unlink()
    items.columns = ["filename", "caption", "negative_caption"]
    other_words = items.assign(negative_caption="a red triangle")
    Path("crepe").mkdir()
    for part, rows in {"swap_att": items, "replace_obj": other_words}.items():
        Path(f"crepe/{part}.json").write_text(json.dumps(rows.to_dict("index")))
    Path("mine.py").write_text(
        "from benchmarks.planted.models import Towers\n"
        "class Net(Towers):\n"
        "    def __init__(self): super().__init__(True, 0)\n"
    )
    options = "--tasks=foils", "--items=crepe", "--images=photos", "--image_size=64"
    done = cli("probe", "--backbone=mine.py:Net", *options, "--out=out").ok()
    assert "4 items are left out, since their images are absent" in done.out
    table = pd.read_csv("out/foils.csv", index_col="part")
    assert table[["items", "missing"]].to_numpy().tolist() == [[22, 2]] * 2
    assert table["binding_items"].to_dict() == {"replace_obj": 0, "swap_att": 22}
    assert not table.loc["replace_obj", "binds"]
    assert (table["ci_low"] < table["accuracy"]).all()


def test_foils_from_a_spreadsheet_read_like_clean_ones():
    clean = read_foils(write_foils(HERE, 0, images=3), None)
    text = Path("foils.csv").read_text().replace(",", ";")
    saved = "My foils\r\n\r\n" + text.replace("image;caption;foil", "Image;Caption;Foil")
    Path("foils.csv").write_text(saved, encoding="utf-8-sig")
    assert read_foils(Path("foils.csv"), None) == clean


@pytest.mark.parametrize(
    ("task", "text", "cause"),
    [
        ("foils", "image,caption\n0.png,a", "foil"),
        ("foils", "image,caption,foil\n0.png,a,b\n0.png,a,", "is empty"),
        ("foils", "image,caption,foil\ngone.png,a,b", "gone.png"),
        ("dots", "image,first_dot_xy,second_dot_xy,same,rt\n0.png,1 2,3 99,1,5", "outside"),
        ("dots", "image,first_dot_xy,second_dot_xy,same,rt\n0.png,1 2,3,1,5", "two numbers"),
        ("dots", "image,first_dot_xy,second_dot_xy,same,rt\n0.png,1 2,3 4,1,5", "on two"),
    ],
)
def test_bad_items_are_refused(task, text, cause):
    Image.new("RGB", (8, 8)).save("0.png")
    Path("items.csv").write_text(text)
    with pytest.raises(InputError, match=cause) as refusal:
        probing.probe(Towers(True, 0), tasks=[task], items="items.csv")
    assert "items.csv" in str(refusal.value)


@pytest.mark.slow
def test_dots_equal_scikit_learn_and_scipy():
    path = write_dots(HERE, 0, images=12)
    table = probing.probe(Tokens(True, 0), tasks=["dots"], items=path).dots.set_index("layer")

    trials = pd.read_csv(path, converters=dict.fromkeys([1, 2], json.loads))
    cosines = []
    for image, *dots in trials.iloc[:, :3].to_numpy():
        pixels = torch.from_numpy(np.array(Image.open(image))).permute(2, 0, 1).contiguous() / 255
        tokens = Tokens(True, 0)(pixels[None])[0]
        first, second = (tokens[:, y // 14, x // 14] for x, y in dots)
        cosines.append(float(torch.cosine_similarity(first, second, 0)))
    assert table.loc["tokens", "auc"] == pytest.approx(roc_auc_score(trials["same"], cosines))
    expected = -stats.spearmanr(cosines, trials["rt"]).statistic
    assert table.loc["tokens", "rt_correlation"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_dots_on_a_slot_models_masks():
    class Bars(nn.Module):
        def forward(self, images):
            masks = torch.eye(4).repeat_interleave(56, 1)[None, :, None]
            return {"masks": masks.expand(len(images), -1, 224, -1)}

    table = probing.probe(Bars(), tasks=["dots"], items=write_dots(HERE, 0)).dots
    masks = table.set_index("layer").loc["masks"]
    assert masks["auc"] == 1 and masks["binds"]


@pytest.mark.skipif(not (SHARED / "data/two_dots.xls").exists(), reason="needs two_dots.xls")
def test_the_published_dots():
    sheet = SHARED / "data/two_dots.xls"
    published = pd.read_excel(sheet, engine="calamine")
    for name in published["img_name"].unique()[1:]:
        Image.new("RGB", (8, 8)).save(name)
    trials = read_dots(sheet, HERE)
    assert (len(trials.times), trials.missing) == (1016, 4)
    assert trials.is_same.mean() == 0.5
