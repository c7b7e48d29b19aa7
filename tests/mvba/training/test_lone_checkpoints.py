"""A checkpoint resumes without its run folder, and a new run can start from its weights."""

import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

import mvba
from tests.support import FIXTURES, ROOT, TINY, TINY_RUN, assert_same_run, read, snapshot

pytestmark = pytest.mark.slow

KEPT = [*TINY, "--trainer.keep_every=3"]


@pytest.fixture
def stored_set():
    return shutil.copytree(FIXTURES / "release_4/set", Path("set"))


def config_of(cli, *options):
    return yaml.safe_load(cli("train", *options, "--print_config").ok().out)


def test_one_saved_file_resumes_on_its_own_list_of_images(cli, stored_set):
    cli("train", *KEPT, "--data.root=set", "--out=whole").ok()
    shutil.copy("whole/checkpoints/step-3.ckpt", "saved.ckpt")
    Path("whole").rename("expected")
    first_image = next(stored_set.rglob("*.png"))
    Image.new("RGB", (16, 16), "red").save(first_image.with_name("added_later.png"))

    cli("train", "--resume=saved.ckpt", "--out=again").ok()
    assert_same_run("again", "expected")
    assert Path("again/manifest.csv").read_text() == Path("expected/manifest.csv").read_text()

    first_image.unlink()
    cli("train", "--resume=saved.ckpt", "--out=no/run").refused("missing", first_image.name)
    assert not Path("no").exists()


def test_an_earlier_checkpoint_goes_on_as_a_new_run_and_leaves_its_source(cli):
    cli("train", *KEPT, "--out=first").ok()
    before = snapshot("first")
    command = ["train", "--resume=first/checkpoints/step-3.ckpt"]
    cli(*command, "--out=first").refused("new folder")
    cli(*command, "--out=no", "--seed=5").refused("seed")
    cli(*command, "--out=second").ok()
    assert "already finished" in cli(*command, "--out=second").ok().out

    assert_same_run("first", "second")
    assert snapshot("first") == before and not Path("no").exists()
    assert read("second/run.json")["wandb_id"] != read("first/run.json")["wandb_id"]


def test_an_extended_run_keeps_its_evaluation_and_the_checkpoint_behind_it(cli, trained):
    shutil.copytree(trained, "run")
    cli("train", "--resume=run", "--trainer.max_steps=8").ok()
    assert read("run/evaluation/meta.json")["step"] == 8
    published = read(trained / "evaluation/summary.json")
    assert read("run/evaluation-step-6/summary.json") == published
    cli("evaluate", "run/checkpoints/step-6.ckpt", "--out=again").ok()
    assert read("again/summary.json") == pytest.approx(published, nan_ok=True)


def test_fine_tuning_takes_the_sources_model_unless_another_is_given(cli, trained):
    source = yaml.safe_load((trained / "config.yaml").read_text())
    from_it = f"--trainer.init_from={trained}"
    config = config_of(cli, from_it)
    assert config["model"] == source["model"] and config["data"]["image_size"] == 16
    assert config["data"]["batch_size"] == 16 and config["trainer"]["max_steps"] == 2000

    config = config_of(cli, from_it, "--model.slots=6", "--data.image_size=32")
    assert config["model"] == source["model"] | {"slots": 6} and config["data"]["image_size"] == 32
    assert (
        config_of(cli, from_it, "--config=paper")["model"]
        == config_of(cli, "--config=paper")["model"]
    )
    assert mvba.MVBAModule({"trainer.init_from": trained}).config.model.slots == 3


def test_a_fine_tuned_run_goes_on_without_its_source(cli, trained, crash_at):
    shutil.copytree(trained, "source")
    command = [*TINY_RUN, "--trainer.init_from=source"]
    crash_at(4, base=command)
    shutil.rmtree("source")
    assert "from step 3" in cli("train", *command, "--out=run").ok().out


def test_a_source_cannot_make_a_fine_tuned_run_import_its_class(cli):
    own = f"--model.architecture={ROOT}/examples/my_model.py:Net"
    assert "Training my_model.Net" in cli("train", *TINY_RUN, own, "--out=source").ok().out
    command = ["train", "--trainer.init_from=source", "--print_config"]
    cli(*command).refused("my_model.py:Net", "--allow_imports")
    assert "my_model.py:Net" in cli(*command, "--allow_imports").ok().out
    cli(*command, own).ok()
