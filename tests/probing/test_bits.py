"""Bits recover what was planted, and the scorecard and the stored results hold them."""

import json
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import probing
from benchmarks.planted.models import Cells, Sometimes, Vectors
from datamodules import Canvas
from datamodules.synthetic.assignments import assignment_scenes
from probing.heads import PatchProbe
from probing.measures.bits import READOUTS, LinearReadout, Scenes, shares_of_bits
from probing.measures.properties import PropertyProbe
from probing.report import answers
from tests.support import read

SMALL = {"image_size": 64, "bit_scenes": 120, "bit_steps": 40, "cache": None}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def planted_code(split, count, right):
    """Returns scenes whose code shows the true assignment, or else one of the five others."""
    scenes = assignment_scenes(Canvas(), "filled", split, count)
    random = np.random.default_rng(count)
    shown = (scenes.true + (random.random(count) > right) * random.integers(1, 6, count)) % 6
    code = scenes.candidates[np.arange(count), shown].reshape(count, -1)
    code = (code - 1 / 8) / np.float32(7**0.5 / 8)  # standardised, as the task does
    return Scenes(*map(torch.from_numpy, (code, scenes.candidates, scenes.true)))


@pytest.mark.slow
def test_a_known_information_is_recovered_within_five_points():
    sizes = {"train": 1600, "val": 320, "test": 3000}
    splits = [planted_code(*split, Sometimes.RIGHT) for split in sizes.items()]
    share = shares_of_bits(LinearReadout, *splits, steps=600, seed=0).test.mean()
    assert share == pytest.approx(Sometimes.share_of_bits(3), abs=0.05)


def test_every_head_is_a_lightning_module_and_a_readout_trains_under_a_trainer():
    heads = [PatchProbe, PropertyProbe, *READOUTS.values()]
    assert all(issubclass(head, lightning.LightningModule) for head in heads)
    loader = DataLoader(TensorDataset(*planted_code("train", 200, right=1)), 50)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=10, **QUIET)
    trainer.fit(LinearReadout(24, 8, 3), loader, loader)
    assert trainer.callback_metrics["val/loss"] < 0.3


@pytest.mark.slow
def test_a_map_needs_attention_and_the_report_says_when_texture_suffices():
    result = probing.probe(Cells(True, 0), tasks=["bits"], stimuli=["filled", "cored"], **SMALL)
    table = result.bits.set_index(["layer", "stimuli", "readout"]).sort_index()
    assert table.loc[("cells", "cored"), "binds"].to_dict() == {
        "attention": True,
        "linear": False,
        "quadratic": False,
    }
    assert table.loc[("local", "filled"), "binds"].all()
    assert not table.loc[("local", "cored"), "binds"].any()
    assert table["bits"].tolist() == pytest.approx((np.log2(6) * table["share"]).tolist())
    assert "2 × 2" not in answers(result)[1]


@pytest.mark.slow
def test_a_ranking_gives_unlike_models_one_readout():
    settings = {"variants": ["original"], "bags": 36, "layouts": 4, "pair_steps": 60}
    models = {"cells": Cells(True, 0), "vectors": Vectors(True, 0)}
    result = probing.probe(models, tasks=["pairs"], image_size=64, **settings)
    assert result.pairs.set_index("layer").loc["cells", "auc"] > 0.9
    assert "A count of 2 × 2 pixel blocks does as well" in answers(result)[0]


@pytest.mark.slow
def test_the_monitor_logs_bits():
    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(3, 4, 8, 8))

        def training_step(self, images):
            return self.net(images).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    settings = SMALL | {"tasks": ["bits"], "stimuli": ["filled"], "bit_steps": 2}
    monitor = probing.BindingMonitor(1, lambda module: module.net, **settings)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=[monitor], **QUIET)
    trainer.fit(Learner(), DataLoader(torch.rand(2, 3, 8, 8)))
    assert monitor.history["binding/0/bits_share_filled_attention"].index.tolist() == [0, 1]


@pytest.mark.rendered
@pytest.mark.slow
def test_the_scorecard_is_fixed_and_its_result_reads_back(cli, tiny_vit, monkeypatch):
    command = "probe", "--config=scorecard", f"--backbone={tiny_vit}", "--out=card"
    cli(*command, "--bit_scenes=20").refused("bit_scenes", "fixes it at 1600")

    small = {"bit_scenes": 20, "bit_steps": 2, "image_size": 64}
    for name, value in small.items():
        monkeypatch.setattr(f"probing.scorecard.SETTINGS.{name}", value)
    cli(*command, *(f"--{name}={value}" for name, value in small.items())).ok()
    card = read("card/scorecard.json")
    assert (card["version"], card["model"], len(card["scores"])) == (1, str(tiny_vit), 6)

    result = probing.load("card")
    pd.testing.assert_frame_equal(result.bits, pd.read_csv("card/bits.csv"))
    own = result.bits[result.bits["chosen"] & (result.bits["backbone"] == str(tiny_vit))]
    chosen = [score["share"] for score in card["scores"] if score["chosen"]]
    assert chosen == own["share"].round(4).tolist()
    assert probing.plot({"stored": result}).axes and result.pairs.empty
    assert Path("card/figures/bits_column.pdf").stat().st_size


def test_names_that_look_like_numbers_or_formulas_read_back_as_text():
    Path("out").mkdir()
    Path("out/probe.json").write_text(json.dumps({"format_version": 1, "notes": ["a note"]}))
    Path("out/layers.csv").write_text("backbone,layer,score\n'=mine,0,0.5\n")
    result = probing.load("out")
    assert result.layers.to_numpy().tolist() == [["=mine", "0", 0.5]] and result.notes == ["a note"]
