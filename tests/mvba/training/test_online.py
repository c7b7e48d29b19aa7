"""The real wandb client, online, against the stand-in server."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import wandb
from PIL import Image

import mvba
from tests.support import (
    FIXTURES,
    SMALL_PROBE_FLAGS,
    TINY,
    TINY_RUN,
    assert_same_run,
    read,
    wait_for,
)

pytestmark = pytest.mark.slow

UPLOADING = ["--wandb.artifacts=true", "--trainer.checkpoint_minutes=1e-4"]
CALLBACKS = '''
import os, signal, time
from pathlib import Path
from lightning import Callback

class Hold(Callback):
    """Waits at the start of the fifth step, for as long as the file `hold` is there."""

    def on_train_batch_start(self, trainer, *_):
        while trainer.global_step == 4 and os.path.exists("hold"):
            Path("holding").touch()
            time.sleep(0.02)

class Preempt(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3 and not os.path.exists("preempted"):
            Path("preempted").touch()
            os.kill(os.getpid(), signal.SIGTERM)
'''


@pytest.fixture(autouse=True)
def callbacks(own_folders):
    Path("hooks.py").write_text(CALLBACKS)


def id_of(folder):
    return read(f"{folder}/run.json")["wandb_id"]


def address_of(folder):
    return f"wandb://lab/mvba/{id_of(folder)}"


def uploaded_steps(server, run_id):
    steps = []
    for version in server.versions(f"model-{run_id}"):
        Path("fetched.ckpt").write_bytes(server.content(version, "last.ckpt"))
        steps.append(torch.load("fetched.ckpt")["global_step"])
    return steps


def assert_has_every_row(run, folder):
    table = pd.read_csv(f"{folder}/metrics.csv", index_col="step")
    for key in ("train/loss", "val/loss", "val/fg_ari"):
        assert dict(run.values(key)) == pytest.approx(table[key].dropna().to_dict())


def test_a_killed_run_whose_folder_is_lost_goes_on_from_wandb(server, spawn, cli, trained):
    Path("hold").touch()
    process = spawn("train", *TINY, *UPLOADING, "--trainer.callbacks=hooks.py:Hold", "--out=run")
    wait_for(Path("holding").exists, process)
    run_id = id_of("run")
    wait_for(lambda: uploaded_steps(server, run_id) in ([3], [4]), process, pause=0.1)
    os.killpg(process.pid, 9)
    shutil.rmtree("run")
    Path("hold").unlink()

    address = f"wandb://lab/mvba/{run_id}"
    cli("train", "--resume", address).refused("hooks.py:Hold", "--allow_imports")
    assert not Path("runs").exists()
    cli("train", "--resume", address, "--allow_imports").ok()
    assert_same_run(f"runs/{run_id}", trained)
    assert read(f"runs/{run_id}/run.json")["starts"][1]["step"] in (3, 4)
    assert list(server.runs) == [run_id]
    assert_has_every_row(server.runs[run_id], f"runs/{run_id}")
    assert uploaded_steps(server, run_id) == [6]
    assert "already finished" in cli("train", "--resume", address).ok().out


def test_an_address_works_wherever_a_checkpoint_does(server, cli):
    shutil.copytree(FIXTURES / "release_4/set", "set")
    cli("train", *TINY, *UPLOADING, "--data.root=set", "--out=run").ok()
    address = address_of("run")
    (version,) = server.versions(f"model-{id_of('run')}")
    assert sorted(version.files) == ["best.ckpt", "last.ckpt", "manifest.csv"]
    staged = [path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file()]
    assert Path("run/checkpoints/last.ckpt").read_bytes() not in staged

    expected = mvba.load("run").state_dict()
    torch.testing.assert_close(mvba.load(address).state_dict(), expected)
    module = mvba.MVBAModule.load_from_checkpoint(f"{address}:step-6")
    torch.testing.assert_close(module.model.state_dict(), expected)
    cli("evaluate", address, "--out=scores").ok()
    assert read("scores/summary.json") == read("run/evaluation/summary.json")
    Image.new("RGB", (20, 20)).save("photo.png")
    cli("predict", address, "photo.png", "--out=masks").ok()
    off = "--wandb.mode=disabled"
    cli("probe", "--backbone", address, *SMALL_PROBE_FLAGS, "--tasks=objects", off).ok()

    cli("evaluate", "wandb://lab/mvba/other", "--out=no").refused("mvba/other", "no checkpoint")
    cli("train", "--resume=wandb://lab/mvba").refused("wandb://ENTITY/PROJECT/RUN")
    assert not Path("no").exists()


def test_a_fine_tuned_run_records_its_artifact_and_a_version_in_use_is_kept(server, cli):
    stopping = [*TINY, *UPLOADING, "--trainer.callbacks=hooks.py:Preempt", "--out=base"]
    assert cli("train", *stopping).status == 143
    base = id_of("base")
    assert uploaded_steps(server, base) == [3] and server.runs[base].was_preempted
    cli("train", *TINY_RUN, "--trainer.init_from", address_of("base"), "--out=early").ok()
    cli("train", *stopping).ok()
    cli("train", *TINY_RUN, "--trainer.init_from=base", "--out=late").ok()
    cli("train", "--resume=base", "--trainer.max_steps=8").ok()

    assert uploaded_steps(server, base) == [3, 6, 8]
    used = [server.runs[id_of(name)].used for name in ("early", "late")]
    assert used == [[version] for version in server.versions(f"model-{base}")[:2]]
    started_from = server.runs[id_of("early")].config["resolved"]["value"]["started_from"]
    assert started_from["artifact"] == f"wandb://lab/mvba/{base}:v{used[0][0].version}"
    steps = [step for step, _ in server.runs[base].values("train/loss")]
    assert steps == [2, 4, 6, 8], "a stop that saves leaves no step to be logged twice"


def test_no_step_waits_for_an_upload(server, spawn):
    server.storing.clear()
    process = spawn("train", *TINY, *UPLOADING, "--out=run")
    wait_for(Path("run/evaluation/meta.json").exists, process)
    assert not server.versions(f"model-{id_of('run')}")
    server.storing.set()
    assert process.communicate()[1] == "" and process.returncode == 0
    assert uploaded_steps(server, id_of("run")) == [6]
    logs = [text for name, text in server.files.items() if "/logs/" in name]
    assert b"Training full" in b"".join(logs), "the console is captured"


def test_a_server_that_stops_answering_stops_nothing(server, spawn, cli, monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    Path("hold").touch()
    process = spawn("train", *TINY, *UPLOADING, "--trainer.callbacks=hooks.py:Hold", "--out=run")
    wait_for(Path("holding").exists, process)
    server.answering.clear()
    Path("hold").unlink()
    error = process.communicate(timeout=240)[1]
    assert process.returncode == 0 and "wandb sync --include-online" in error, error
    assert read("run/evaluation/meta.json")["step"] == 6 and read("run/run.json")["wandb_open"]

    done = cli("train", "--resume=run", "--trainer.max_steps=8").ok()
    assert "logging offline" in done.err
    server.answering.set()
    command = shlex.split(re.search("Upload this run with: (.*)", done.out)[1])
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    assert list(server.runs) == [id_of("run")]
    assert_has_every_row(server.runs[id_of("run")], "run")
    assert uploaded_steps(server, id_of("run"))[-1] == 8


def test_a_deleted_run_gets_a_new_id_and_leaves_the_users_run_open(server, cli, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "6")  # the client retries a refusal for that long
    cli("train", *TINY, "--out=run").ok()
    deleted = id_of("run")
    server.delete_run(deleted)
    with wandb.init(id="theirs") as theirs:
        assert "was deleted" in cli("train", "--resume=run", "--trainer.max_steps=8").ok().err
        theirs.log({"x": 1})
    assert server.runs["theirs"].summary["x"] == 1 and len(server.runs["theirs"].rows) == 1
    assert id_of("run") != deleted and not list(Path("run/wandb").glob("offline-*"))
    assert_has_every_row(server.runs[id_of("run")], "run")


def test_the_function_of_a_sweep_logs_to_the_run_that_it_has_open(server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    with wandb.init(project="mvba") as theirs:
        folder = mvba.train(config=TINY[1])
        theirs.log({"after": 1})
    assert list(server.runs) == ["trial"] and server.runs["trial"].summary["after"] == 1
    assert_has_every_row(server.runs["trial"], folder)


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_a_sweeps_trial_that_is_queued_again_goes_on(
    server, cli, monkeypatch, trained, keeps_folder
):
    for name, value in {"SWEEP_ID": "s", "RUN_ID": "t", "ENTITY": "lab", "PROJECT": "mvba"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    command = ["train", *TINY, *UPLOADING, "--trainer.callbacks=hooks.py:Preempt"]
    assert cli(*command).status == 143
    if not keeps_folder:
        shutil.rmtree("runs")
    logged = {key: entry["value"] for key, entry in server.runs["t"].config.items()}
    del logged["_wandb"]
    cli(*command, *(f"--{key}={value}" for key, value in logged.items())).ok()  # as an agent does
    assert [start["step"] for start in read("runs/t/run.json")["starts"]] == [0, 3]
    assert_same_run("runs/t", trained)


def test_a_page_shows_the_main_scores_and_hides_the_rest(server, cli):
    cli("train", *TINY, "--out=run").ok()
    run = server.runs[id_of("run")]
    scalars = {key for row in run.rows for key, x in row.items() if isinstance(x, int | float)}
    scalars = {key for key in scalars if not key.startswith("_")}
    hidden = 2  # the number of that option in W&B's protobuf
    shown = {key for key in scalars if hidden not in run.metrics[key].get("6", [])}
    main = {f"{split}/{name}" for split in ("val", "test") for name in ("mse", "fg_ari", "mbo")}
    assert shown == {"train/loss", "val/loss", *main}
    assert {"val/ssim", "train/grad_norm", "lr"} <= scalars
    assert any("val/masks" in row for row in run.rows)


def test_a_run_that_is_scored_on_validation_logs_no_test_score(server, cli):
    cli("train", *TINY, "--trainer.evaluate_on=val", "--out=run").ok()
    run = server.runs[id_of("run")]
    assert "test/" not in json.dumps([list(row) for row in [*run.rows, run.summary]])


def test_a_probe_logs_curves_over_layers(server, cli, tiny_vit):
    cli("probe", "--backbone", tiny_vit, *SMALL_PROBE_FLAGS, "--out=probe").ok()
    (run,) = server.runs.values()
    table = pd.read_csv("probe/pairs.csv").query("variant == 'original'")
    expected = table[table["backbone"] == str(tiny_vit)]["auc"].tolist()
    key = f"binding/{tiny_vit}/auc_original"
    curve = {row["layer"]: row[key] for row in run.rows if key in row}
    assert curve == pytest.approx(dict(enumerate(expected))) and len(curve) > 1
    scalars = [key for row in run.rows for key, x in row.items() if isinstance(x, float)]
    assert all(scalars.count(key) > 1 for key in scalars), "no chart is a single point"
