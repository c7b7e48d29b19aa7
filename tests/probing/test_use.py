"""Interventions, and the tasks that ask what a model uses."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from scipy import stats
from torch import nn

import probing
from datamodules import InputError
from probing.backbones import open_backbone
from probing.measures.units import mean_with_interval
from probing.report import answers
from tests.probing import planted
from tests.probing.planted import Pointing, TwoLayers, Unbound

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
VIT |= {"intermediate_size": 32, "image_size": 32}


def test_an_edit_reaches_the_later_layers_and_is_gone_after_an_error():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3))
    before = net(IMAGES)
    with pytest.raises(KeyError), probing.intervene(net, {"0": lambda x: 2 * x}):
        edited = net(IMAGES)
        raise KeyError
    torch.testing.assert_close(edited, net[1](2 * net[0](IMAGES)))
    assert net(IMAGES).equal(before)
    with pytest.raises(InputError, match="no 'missing'"), probing.intervene(net, {"missing": abs}):
        pass


@pytest.mark.parametrize("kind", ["transformers", "timm"])
def test_a_layer_is_edited_under_the_name_that_a_probe_gives_it(kind):
    if kind == "timm":
        model = timm.create_model("test_resnet", zero_init_last=False).eval()
    else:
        model = transformers.ViTModel(transformers.ViTConfig(**VIT)).eval()
    backbone = open_backbone(model)
    before = backbone.embed(IMAGES, "mean")
    first, second, third = list(before)[:3]
    with probing.intervene(model, {second: lambda x: x.flip(0)}):
        after = backbone.embed(IMAGES, "mean")
    assert after[first].equal(before[first])
    torch.testing.assert_close(after[third], before[third].flip(0))


@pytest.mark.parametrize("needs_them", [True, False])
@pytest.mark.slow
def test_erasure_harms_just_the_network_that_needs_its_conjunctions(needs_them):
    settings = {"tasks": ["erasure"], "image_size": 80, "erasure_scenes": 80, "cache": None}
    result = probing.probe(TwoLayers(detour=not needs_them), **settings)
    table = result.erasure.set_index("removed")
    assert set(table["layer"]) == {"first"}
    assert (table["binding_directions"] == (8 - 1) * (3 - 1)).all()
    assert (table.loc[["none", "random", "principal"], "accuracy"] >= 0.95).all()
    accuracy = table.loc["binding", "accuracy"]
    assert accuracy <= 0.6 if needs_them else accuracy == 1
    energies = table.loc[["binding", "random", "principal"], "energy"]
    assert energies.tolist() == pytest.approx([energies.iloc[0]] * 3) and energies.iloc[0] > 0
    assert table.loc["binding", "needed"] == needs_them
    assert ("TwoLayers needs its binding directions" in answers(result)[0]) == needs_them


def test_questions_tell_a_model_that_binds_from_one_that_does_not():
    settings = {"tasks": ["questions"], "image_size": 200, "question_objects": [2, 6]}
    settings["question_trials"] = 16
    result = probing.probe({"bound": Pointing(), "bag": Unbound()}, **settings, cache=None)
    table = result.questions.set_index(["backbone", "test", "objects"]).sort_index()
    assert (table.loc["bound", "accuracy"] == 1).all() and (
        table.loc["bound", "ci_low"] < 0.9
    ).all()
    assert (table.loc["bag", "search"]["accuracy"] == 0.5).all()
    assert (table.loc["bag", "count"]["accuracy"] == 1).all()
    colour = table.loc["bag", "colour"]
    assert (colour["misbound"] == 1).all()
    assert colour["misbound_chance"][2] == pytest.approx(1 / 7)
    assert result.ranking["backbone"][0] == "bound"


@pytest.mark.rendered
@pytest.mark.slow
def test_the_planted_pointer_is_found_through_the_command_and_not_sought_twice(cli, monkeypatch):
    shutil.copy(planted.__file__, "mine.py")
    options = ["--backbone=mine.py:Pointing", "--tasks=interchange,questions", "--image_size=200"]
    options += ["--question_trials=2", "--interchange_trials=8", "--cache_key=first"]
    assert "asked about at pointer" in cli("probe", *options, "--out=out").ok().out
    table = pd.read_csv("out/interchange.csv", index_col="layer")
    winners = table[["base", "pointer", "source"]].idxmax(axis=1).to_dict()
    assert winners == {"seen": "base", "asked": "base", "pointer": "pointer", "answer": "source"}
    assert table["pointer"]["pointer"] == 1
    assert Path("out/figures/interchange.pdf").exists()

    monkeypatch.setattr("probing.backbones.answerers.Answerer.score", None)
    cli("probe", *options, "--out=again").ok()
    assert Path("again/questions.csv").read_text() == Path("out/questions.csv").read_text()


def test_a_model_that_gives_nan_or_no_answers_is_refused():
    class Overflowing(Pointing):
        def score(self, images, prompts, answers):
            return torch.full((len(images), len(answers)), torch.nan)

    for model, cause in ((Overflowing(), "NaN"), (nn.Conv2d(3, 4, 3), "answers no questions")):
        with pytest.raises(InputError, match=cause):
            probing.probe(model, tasks=["questions"], cache=None)


@pytest.mark.parametrize("hits", [0, 7, 12])
def test_the_interval_of_hits_is_wilsons(hits):
    expected = stats.binomtest(hits, 12).proportion_ci(method="wilson")
    assert mean_with_interval(1.0 * (np.arange(12) < hits))[1:] == pytest.approx(expected)
