"""A user's optimiser, scheduler, callbacks and arguments act as they should, or are refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import mvba
from mvba.config.resolving import resolve
from tests.support import TINY_RUN

pytestmark = pytest.mark.slow
SOURCE = """
import lightning
import numpy
import torch
from torch import nn
from torch.optim import lr_scheduler

class Net(lightning.LightningModule):
    def __init__(self, scale_at=None):
        super().__init__()
        self.scale_at = scale_at or {}
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1))

    def forward(self, images):
        logits, pixels = self.layers(images).split([2, 3], 1)
        return {"masks": logits.softmax(1), "reconstruction": pixels.sigmoid()}

    def loss(self, images, step):
        error = (self(images)["reconstruction"] - images).square().mean()
        return self.scale_at.get(int(step), 1) * error

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), 0.5)
        return [sgd], [SCHEDULE]

class ByEpoch(lightning.Callback):
    def on_train_epoch_end(self, *_):
        pass
"""
RUN = [*TINY_RUN, "--model.architecture=net.py:Net", "--trainer.max_steps=8", "--out=run"]
RUN += ["--trainer.log_every=1", "--trainer.validate_every=2"]
CONSTANT = "lr_scheduler.ConstantLR(sgd, 1.0)"


def write_net(scheduler=CONSTANT, keys=""):
    entry = f"dict(scheduler={scheduler}, interval='step', {keys})"
    Path("net.py").write_text(SOURCE.replace("SCHEDULE", entry))


def logged(key):
    return pd.read_csv("run/metrics.csv", index_col="step")[key].dropna()


def test_a_learning_rate_from_numpy_is_saved_as_a_plain_number(cli):
    write_net("lr_scheduler.LambdaLR(sgd, lambda step: numpy.exp(-step) if step > 2 else 1.0)")
    cli("train", *RUN).ok()
    state = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert state["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5 * np.exp(-8)


def test_one_cycle_is_as_long_as_the_run(cli):
    steps = "total_steps=self.trainer.estimated_stepping_batches"
    write_net(f"lr_scheduler.OneCycleLR(sgd, 0.5, {steps})")
    cli("train", *RUN).ok()
    assert logged("lr").max() > 0.4 and logged("lr")[8] < 0.05


def test_a_plateau_counts_its_frequency_in_steps(cli):
    scheduler = "lr_scheduler.ReduceLROnPlateau(sgd, 'max', 0.5, patience=0, threshold=99)"
    write_net(scheduler, "monitor='val/loss', frequency=2")
    cli("train", *RUN).ok()
    assert logged("lr").nunique() > 1 and set(logged("lr")) <= {0.5, 0.25, 0.125, 0.0625}


def test_an_argument_keeps_its_integer_keys(cli):
    write_net()
    cli("train", *RUN, "--model.architecture.init_args.scale_at={3: 0}").ok()
    assert (logged("train/loss") == 0).sum() == 1


def test_what_cannot_act_is_refused_before_training(cli):
    write_net()
    cli("train", *RUN, "--optimizer.lr=0.1").refused("optimizer.lr", "optimiser of its own")
    said = cli("train", *RUN, "--trainer.callbacks=net.py:ByEpoch")
    assert said.status == 1 and "ByEpoch acts by epochs" in said.err
    assert not Path("run").exists()


def test_weights_load_whichever_part_was_compiled(cli):
    write_net()
    cli("train", *RUN).ok()
    weights = mvba.load("run", allow_imports=True).model.net.state_dict()
    torch.save({x.replace("layers.", "layers._orig_mod."): y for x, y in weights.items()}, "w.pt")
    cli("evaluate", "net.py:Net", "--weights=w.pt", *TINY_RUN, "--out=scores").ok()
    again, before = (pd.read_csv(f"{x}/per_image.csv")["mse"] for x in ("scores", "run/evaluation"))
    pd.testing.assert_series_equal(again, before)


def test_synchrony_has_a_cluster_for_each_object_and_one_more():
    config = resolve({"model.architecture.class_path": "synchrony"})
    assert config.model.slots == config.data.max_objects + 1
