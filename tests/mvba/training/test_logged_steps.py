"""Only the steps that get a row are logged, unless a user's callback may read the others."""

import pandas as pd
import pytest
from lightning import Callback

import mvba
from tests.support import LEVEL, TINY

pytestmark = pytest.mark.slow


class LossReader(Callback):
    def on_train_batch_end(self, trainer, *_):
        print("read", float(trainer.callback_metrics["train/loss"]))


def rows(run):
    return pd.read_csv(f"{run}/metrics.csv").drop(columns="train/images_per_second")


@pytest.mark.parametrize("passes", [1, 2])
def test_the_rows_are_the_same_either_way(cli, passes, monkeypatch):
    train = ["train", *TINY, *LEVEL, "--trainer.log_every=3", f"--trainer.accumulate={passes}"]
    reader = f"--trainer.callbacks=[{__file__}:LossReader]"
    out = cli(*train, "--trainer.max_steps=8", reader, "--out=read").ok().out
    assert len({line for line in out.splitlines() if line.startswith("read ")}) == 8 * passes

    logged_steps = set()
    log = mvba.MVBAModule.log

    def counted(module, name, *args, **options):
        if name == "train/loss":
            logged_steps.add(module.global_step + 1)
        log(module, name, *args, **options)

    monkeypatch.setattr(mvba.MVBAModule, "log", counted)
    cli(*train, "--trainer.max_steps=8", "--out=plain").ok()
    assert logged_steps == {3, 6, 8}
    pd.testing.assert_frame_equal(rows("plain"), rows("read"))

    cli(*train, "--trainer.max_steps=4", "--out=resumed").ok()
    cli("train", "--resume=resumed", "--trainer.max_steps=8").ok()
    last_rates = [rows(run).set_index("step").loc[[6, 8], "lr"] for run in ("resumed", "read")]
    pd.testing.assert_series_equal(*last_rates)
