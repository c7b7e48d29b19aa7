"""MVBAModule, SceneDataModule and the callbacks under a plain Trainer."""

import json
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader, TensorDataset

import mvba
import probing
from datamodules import DataOptions, SceneDataModule
from tests.support import FIXTURES, SMALL_PROBE, TINY, read

pytestmark = pytest.mark.filterwarnings("ignore")
CONFIG = str(FIXTURES / "tiny.yaml")


def scenes(**options):
    sizes = {"train_scenes": 20, "val_scenes": 4, "test_scenes": 7, "batch_size": 4}
    return SceneDataModule(DataOptions(**{"image_size": 16, **sizes, **options}))


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"accelerator": "cpu", "enable_checkpointing": saves, **quiet, **options}
    return L.Trainer(callbacks=list(callbacks), **options)


def metrics():
    return mvba.ReconstructionMetrics(), mvba.SegmentationMetrics()


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def watching(seen):
    return LambdaCallback(
        on_train_batch_start=lambda t, m, batch, at: seen.append(batch.position.tolist())
    )


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {"max_epochs": 2}])
@pytest.mark.slow
def test_a_plain_trainer_gives_the_weights_of_the_command(limit):
    module = mvba.MVBAModule(config=CONFIG)
    trainer(**limit).fit(module, scenes())
    assert_same_weights(module.model, mvba.load(mvba.train({"trainer.max_steps": 10}, CONFIG)))


@pytest.mark.slow
def test_fit_test_predict_and_load(cli):
    module = mvba.MVBAModule({"model.variant": "spatial"}, CONFIG)
    data = scenes(seed=3)
    best = ModelCheckpoint(monitor="val/fg_ari")
    monitor = probing.BindingMonitor(4, **SMALL_PROBE)
    own = trainer(
        *metrics(), best, monitor, max_epochs=2, logger=CSVLogger("."), log_every_n_steps=1
    )
    own.fit(module, data)
    logged = pd.read_csv(Path(own.log_dir, "metrics.csv"))
    assert {"train/loss", "val/loss", "val/mse", "val/psnr", "val/ssim", "val/l1"} < set(logged)
    assert logged.dropna(subset="binding/readout/auc_original")["step"].tolist() == [0, 4, 8, 10]
    assert "model.variant: spatial" in Path(own.log_dir, "hparams.yaml").read_text()

    (found,) = own.test(module, data, ckpt_path="best", verbose=False)
    cli("evaluate", best.best_model_path, "--out=e").ok()
    summary = read("e/summary.json")
    assert {key: found[f"test/{key}"] for key in summary} == pytest.approx(summary, abs=1e-5)

    (out,) = own.predict(module, data)
    batch = data.batch("test", range(7))
    assert torch.equal(out.masks, mvba.load(best.best_model_path).decompose(batch.images).masks)
    pairs = zip(batch.masks.flatten(1), out.masks.argmax(1).flatten(1), strict=True)
    assert found["test/ari"] == pytest.approx(np.mean([adjusted_rand_score(*p) for p in pairs]))
    assert_same_weights(mvba.MVBAModule.load_from_checkpoint(best.best_model_path), module)
    assert mvba.MVBAModule(**module.hparams).hparams == module.hparams


@pytest.mark.slow
def test_early_stopping_sees_the_metrics():
    own = trainer(*metrics(), EarlyStopping("val/ssim", 10, 1, mode="max"), max_epochs=9)
    own.fit(mvba.MVBAModule(config=CONFIG), scenes())
    assert own.current_epoch == 2


@pytest.mark.parametrize("options", [{}, {"train_scenes": 18, "workers": 1}])
@pytest.mark.slow
def test_each_epoch_has_every_scene_in_a_new_order(options):
    seen = []
    data = scenes(**options)
    trainer(watching(seen), max_epochs=2).fit(mvba.MVBAModule(config=CONFIG), data)
    first = np.concatenate(seen[:5]).tolist()
    second = np.concatenate(seen[5:]).tolist()
    assert sorted(first) == sorted(second) == list(range(data.options.train_scenes))
    assert first != second
    loader = scenes(**options).train_dataloader()
    assert [[at for b in loader for at in b.position.tolist()] for _ in "12"] == [first, second]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
@pytest.mark.slow
def test_lightnings_own_resume_is_exact(saving, workers):
    whole = mvba.MVBAModule(config=CONFIG)
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, **saving)
    trainer(saver, max_epochs=3).fit(whole, scenes())
    for step in (5, 7) if saving else (5,):
        module = mvba.MVBAModule(config=CONFIG)
        trainer(max_epochs=3).fit(module, scenes(workers=workers), ckpt_path=f"step={step}.ckpt")
        assert_same_weights(module, whole)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "limit_train_batches": 3},
        {"max_epochs": 3, "limit_train_batches": 0.7, "val_check_interval": 2},
        {"max_epochs": 3, "limit_train_batches": 5, "accumulate_grad_batches": 2},
        {"max_steps": 9, "reload_dataloaders_every_n_epochs": 1},
        {"max_steps": 13, "val_check_interval": 6},
        {"max_steps": 13, "val_check_interval": 6, "check_val_every_n_epoch": None},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_resume_from_any_checkpoint_is_exact_under_any_trainer(options):
    savers = [
        ModelCheckpoint("saved", "step-{step}", save_top_k=-1, every_n_train_steps=2),
        ModelCheckpoint("saved", "val-{step}", save_top_k=-1, save_on_train_epoch_end=False),
        # Lightning takes no two alike, and `mode` does nothing where all checkpoints are kept.
        ModelCheckpoint(
            "saved", "epoch-{step}", save_top_k=-1, save_on_train_epoch_end=True, mode="max"
        ),
    ]
    whole = mvba.MVBAModule(config=CONFIG)
    trainer(*savers, num_sanity_val_steps=0, **options).fit(whole, scenes())
    for path in sorted(Path("saved").iterdir()):
        resumed = mvba.MVBAModule(config=CONFIG)
        trainer(num_sanity_val_steps=0, **options).fit(resumed, scenes(), ckpt_path=path)
        assert_same_weights(resumed, whole)


@pytest.mark.slow
def test_a_resume_inside_an_accumulated_step_says_that_it_is_not_exact(capsys):
    options = {"max_steps": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    saver = ModelCheckpoint(".", "inside", save_on_train_epoch_end=False)
    trainer(saver, **options).fit(mvba.MVBAModule(config=CONFIG), scenes())
    trainer(**options).fit(mvba.MVBAModule(config=CONFIG), scenes(), ckpt_path="inside.ckpt")
    assert "not exact" in capsys.readouterr().err


def rates_of(module, *callbacks, **options):
    rates = []

    def keep(_trainer, _module, optimizer):
        rates.append(optimizer.param_groups[0]["lr"])

    watch = LambdaCallback(on_before_optimizer_step=keep)
    trainer(watch, *callbacks, **options).fit(module, scenes())
    return rates


@pytest.mark.slow
def test_a_rate_from_a_scheduler_is_used():
    class Halving(mvba.MVBAModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    assert rates_of(Halving(config=CONFIG), max_steps=3) == pytest.approx([4e-3, 2e-3, 1e-3])
    averaging = StochasticWeightAveraging(0.0123, swa_epoch_start=2, annealing_epochs=1)
    rates = rates_of(mvba.MVBAModule(config=CONFIG), averaging, max_epochs=3)
    assert rates[10:] == pytest.approx([0.0123] * 5)


@pytest.mark.slow
def test_a_rate_that_a_callback_sets_once_stays():
    def set_rate(own_trainer, *_):
        if own_trainer.global_step == 1:
            own_trainer.optimizers[0].param_groups[0]["lr"] = 0.0123

    setter = LambdaCallback(on_train_batch_start=set_rate)
    rates = rates_of(mvba.MVBAModule(config=CONFIG), setter, max_steps=4)
    assert rates == [2e-3, 0.0123, 0.0123, 0.0123]


@pytest.mark.parametrize(("first", "expected"), [(0, [4e-3, 2e-3, 1e-3]), (2, [4e-3, 4e-3, 2e-3])])
@pytest.mark.slow
def test_the_rate_halves_with_its_half_life(first, expected):
    optimizer = {"half_life": 2, "half_life_from": first, "decay": 0, "warmup_steps": 0}
    rates = rates_of(mvba.MVBAModule({"optimizer": optimizer}, CONFIG), max_steps=5)
    assert rates[::2] == pytest.approx(expected)


@pytest.mark.slow
def test_a_checkpoint_with_automatic_masks_has_the_score_it_was_kept_for():
    images = scenes().batch("test", range(6)).images
    still = {"optimizer.lr": 1e-9}
    by_attention = mvba.MVBAModule(still | {"model.masks": "attention"}, CONFIG)(images)
    truth = 1 + by_attention.masks.argmax(1)
    loader = DataLoader(TensorDataset(images, truth), 3)
    best = ModelCheckpoint(".", monitor="val/fg_ari", mode="max")
    module = mvba.MVBAModule(still | {"model.masks": "auto"}, CONFIG)
    trainer(mvba.SegmentationMetrics(), best, max_epochs=1).fit(module, loader, loader)
    assert best.best_model_score > 0.99
    assert mvba.load(best.best_model_path).masks_from == "attention"


@pytest.mark.slow
def test_a_run_folders_checkpoint_counts_on_from_its_step(trained):
    """This fails when Lightning changes the entry that `checkpoint.loop_progress` writes."""
    validated = []
    watch = LambdaCallback(on_validation_end=lambda t, m: validated.append(t.global_step))
    by_steps = {"val_check_interval": 8, "check_val_every_n_epoch": None, "num_sanity_val_steps": 0}
    logging = {"logger": CSVLogger("."), "log_every_n_steps": 5}
    own = trainer(watch, max_steps=12, accumulate_grad_batches=2, **by_steps, **logging)
    own.fit(mvba.MVBAModule(config=CONFIG), scenes(), ckpt_path=trained / "checkpoints/last.ckpt")
    assert validated == [8, 12]
    logged = pd.read_csv(Path(own.log_dir, "metrics.csv")).dropna(subset="train/loss")
    assert logged["step"].tolist() == [9]


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True},
        {"max_epochs": 2, "overfit_batches": 1},
        {"max_steps": 9, "val_check_interval": 7},
        {"max_steps": 3, "precision": "bf16-mixed", "accumulate_grad_batches": 3},
        {"max_steps": 3, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        {"max_steps": 3, "barebones": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_trainers_of_other_kinds(options):
    module = mvba.MVBAModule(config=CONFIG)
    before = module.model.decoder.slot.weight.clone()
    trainer(*metrics(), **options).fit(module, scenes())
    assert 0 < (module.model.decoder.slot.weight - before).abs().max() < 1


@pytest.mark.parametrize("form", ["tuple", "mapping", "labels"])
@pytest.mark.slow
def test_a_loader_of_your_own(form, cli):
    batch = scenes().batch("test", range(7))
    items = {
        "tuple": TensorDataset(batch.images, batch.masks),
        "mapping": [
            {"image": x, "mask": y} for x, y in zip(batch.images, batch.masks, strict=True)
        ],
        "labels": TensorDataset(batch.images, torch.arange(7)),
    }[form]
    module = mvba.MVBAModule(config=CONFIG)
    own = trainer(*metrics(), max_epochs=1)
    own.fit(module, DataLoader(items, 3))
    own.save_checkpoint("own.ckpt")
    (found,), (usual,) = (
        own.test(module, x, verbose=False) for x in (DataLoader(items, 3), scenes())
    )
    assert found == pytest.approx({key: usual[key] for key in found}, abs=1e-5)
    assert ("test/fg_ari" in found) == (form != "labels")
    cli("evaluate", "own.ckpt", "--out=e").refused("--data.root")
    with pytest.raises(mvba.InputError, match="do not normalise"):
        own.test(module, DataLoader(batch.images * 4 - 2, 3))


def test_the_callbacks_score_a_module_of_your_own():
    class Oracle(L.LightningModule):
        def test_step(self, batch, batch_idx):
            masks = torch.nn.functional.one_hot(batch.masks.long()).permute(0, 3, 1, 2)
            return {"reconstruction": batch.images - 0.1, "masks": masks}

    (found,) = trainer(*metrics()).test(Oracle(), scenes(), verbose=False)
    assert [found[f"test/{k}"] for k in ("l1", "psnr", "miou")] == pytest.approx([0.1, 20, 1])


@pytest.mark.slow
def test_a_diverged_model_gets_no_good_mean():
    module = mvba.MVBAModule(config=CONFIG)
    module.model.decoder.colour.bias.data[0] = torch.nan
    (found,) = trainer(*metrics()).test(module, scenes(), verbose=False)
    assert np.isnan([found["test/mse"], found["test/loss"]]).all()


def test_seed_everything_gives_the_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert mvba.MVBAModule().config.seed == 7 and mvba.MVBAModule({"seed": 0}).config.seed == 0


@pytest.mark.slow
def test_a_subclass_loads_with_its_own_arguments():
    class Mine(mvba.MVBAModule):
        def __init__(self, settings=None, config=CONFIG, extra=1):
            super().__init__(settings, config)
            self.save_hyperparameters("extra")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Mine(extra=5)
    own = trainer(max_steps=2)
    own.fit(module, scenes())
    own.save_checkpoint("mine.ckpt")
    again = Mine.load_from_checkpoint("mine.ckpt")
    assert again.hparams.extra == 5 and own.optimizers[0].param_groups[0]["lr"] == 0.01
    assert_same_weights(again, module)


def test_a_released_checkpoint_loads_as_a_module():
    assert_same_weights(
        mvba.MVBAModule.load_from_checkpoint("mvba-full").model, mvba.load("mvba-full")
    )


@pytest.mark.slow
def test_two_processes_score_each_image_once(cli):
    """Validation has fewer batches than ranks, and the test an odd number."""
    Path("fit.py").write_text(f"""
import json, lightning as L, mvba
from datamodules import DataOptions, SceneDataModule
module = mvba.MVBAModule({{"data.image_size": 64}}, {CONFIG!r})
data = SceneDataModule(DataOptions(train_scenes=11, val_scenes=3, test_scenes=45, batch_size=4))
metrics = [mvba.ReconstructionMetrics(), mvba.SegmentationMetrics()]
trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=2, callbacks=metrics, logger=False)
trainer.fit(module, data)
trainer.save_checkpoint("two.ckpt")
found = trainer.test(module, data)[0] | trainer.validate(module, data)[0]
found["predicted"] = sum(len(out.masks) for out in trainer.predict(module, data))
json.dump(found, open(f"rank{{trainer.global_rank}}.json", "w"))
""")
    done = subprocess.run([sys.executable, "fit.py"], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first.pop("predicted") + second.pop("predicted") == 45 and first == second
    cli("evaluate", "two.ckpt", "--out=e").ok()
    summary = read("e/summary.json")
    assert {key: first[f"test/{key}"] for key in summary} == pytest.approx(summary, abs=1e-5)
    module = mvba.MVBAModule.load_from_checkpoint("two.ckpt")
    data = scenes(image_size=64, val_scenes=3)
    (alone,) = trainer(*metrics()).validate(module, data, verbose=False)
    assert {key: first[key] for key in alone} == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
def test_train_as_a_function_is_the_command(trained, cli):
    threads = torch.get_num_threads()
    folder = mvba.train({"trainer": {"threads": threads + 1}, "wandb.tags": ("a",)}, CONFIG, "run")
    assert folder == Path("run") and torch.get_num_threads() == threads
    assert read("run/evaluation/summary.json") == pytest.approx(
        read(trained / "evaluation/summary.json"), abs=1e-3
    )
    assert "already finished" in cli("train", *TINY, "--out=run").ok().out
    mvba.train({"trainer.max_steps": 8}, resume="run")
    assert read("run/evaluation/meta.json")["step"] == 8
    with pytest.raises(mvba.InputError, match=r"did you mean model\.slots"):
        mvba.train({"slots": 3})
