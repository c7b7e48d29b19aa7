"""A user's torch Dataset, in train, study and evaluate."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from datamodules import DataOptions, SceneDataModule
from tests.fixtures.own_datasets import Boxes
from tests.support import FIXTURES, TINY, assert_same_run, read

NOISY = "--data.dataset=mine.py:Boxes", "--data.dataset.init_args.noise=0.5"


@pytest.fixture(autouse=True)
def own_file(own_folders):
    shutil.copy(FIXTURES / "own_datasets.py", "mine.py")


def test_scenes_are_its_items():
    batch = SceneDataModule(DataOptions(dataset=Boxes, image_size=16)).batch("test", range(3))
    items = [Boxes("test")[index] for index in range(3)]
    assert batch.images.equal(torch.stack([item["image"] for item in items]))
    assert batch.masks.long().equal(torch.stack([item["mask"] for item in items]))


def test_random_transforms_vary_and_leave_the_global_generators_alone():
    dataset = {"class_path": "mine.py:Boxes", "init_args": {"noise": 0.5}}
    data = SceneDataModule(DataOptions(dataset=dataset, image_size=16, batch_size=8))
    loader = data.train_dataloader()
    before = torch.get_rng_state()
    shades = torch.cat([batch.pixels.amax((1, 2, 3)) for _ in range(2) for batch in loader])
    assert len(shades.unique()) > 12 and torch.get_rng_state().equal(before)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_resume_is_exact(workers, cli, crash_at, monkeypatch):
    cli("train", *TINY, *NOISY, "--out=whole").ok()
    crash_at(3, *NOISY)
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        cli("train", "--resume=../run", f"--data.workers={workers}").ok()
    assert_same_run("whole", "run")


@pytest.mark.slow
def test_a_checkpoint_alone_imports_no_dataset(cli):
    cli("train", *TINY, *NOISY, "--out=run").ok()
    before = read("run/evaluation/summary.json")
    cli("evaluate", "run").refused("mine.py:Boxes", "--allow_imports")
    assert "run/evaluation/report" in cli("evaluate", "run", "--allow_imports").ok().out
    assert read("run/evaluation/summary.json") == before

    Path("mine.py").write_text(Path("mine.py").read_text().replace("10:14", "9:14"))
    cli("train", "--resume=run").refused("mine.py:Boxes", "changed")
    cli("train", "--resume=run", "--trainer.max_steps=9").refused("began with")


@pytest.mark.slow
def test_a_study_and_a_baseline_take_one(cli, cells_in_process):
    cli("study", *TINY, *NOISY, "--study.arms=baseline,full", "--seeds=1", "--out=study").ok()
    assert len(pd.read_csv("study/cells/full-seed0/evaluation/per_image.csv")) == 3
    cli("evaluate", "colour_regions", *NOISY, "--data.image_size=16", "--out=scores").ok()
    assert read("scores/summary.json")["mbo"] == 1


@pytest.mark.slow
def test_clips_are_trained_on_and_tracked_whole(cli):
    clips = "--data.dataset=mine.py:Clips"
    cli("train", *TINY, clips).refused("gives clips", "data.frames")
    cli("train", *TINY, clips, "--data.frames=2", "--model.carry=true", "--out=run").ok()
    cli("evaluate", "colour_regions", clips, "--video", "--data.image_size=16", "--out=o").ok()
    assert read("o/meta.json")["images"] == 3 and read("o/summary.json")["video_mbo"] == 1


@pytest.mark.slow
def test_class_labels_are_no_masks(cli):
    cli("train", *TINY, "--data.dataset=mine.py:WithClassLabels", "--out=run").ok()
    assert "fg_ari" not in read("run/evaluation/summary.json")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Normalised", "do not normalise"),
        ("Layers", "whole numbers of shape (16, 16)"),
        ("Broken", "item 5 of train: KeyError"),
        ("Unseeded", "a generator of its own"),
        ("OneSplit", "no test image is left"),
        ("WithoutSplit", "takes split="),
        ("SIZES", "not a subclass of torch's Dataset"),
    ],
)
def test_a_bad_dataset_is_refused_before_training(name, words, cli):
    said = cli("train", *TINY, f"--data.dataset=mine.py:{name}", "--out=run")
    assert said.status == 1 and words in said.err.splitlines()[-1]
    assert f"mine.py:{name}" in said.err and not Path("run").exists()


def test_options_of_files_are_refused(cli):
    cli("train", *NOISY, "--data.root=set").refused("data.root", "data.dataset")
    cli("train", *NOISY, "--data.crowds=object").refused("data.crowds", "no effect")
