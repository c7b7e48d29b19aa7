"""The real wandb client, offline. test_online.py has it online."""

import json
import os
import re
import shlex
import shutil
import signal
import struct
from pathlib import Path

import pandas as pd
import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import ROOT, TINY, read, wait_for

pytestmark = pytest.mark.slow


def records(path):
    """A .wandb file is a 7-byte header and a LevelDB log, in blocks of 32 KiB."""
    data = path.read_bytes()
    at = 7
    pending = b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def logged(folder):
    found = [
        r for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb")) for r in records(path)
    ]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in found
        if r.HasField("history")
    ]
    return [r.run for r in found if r.HasField("run")], rows, found


def summary(found):
    items = [item for record in found for item in record.summary.update]
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def assert_has_every_row(folder):
    sent = {
        (row["trainer/global_step"], key): x for row in logged(folder)[1] for key, x in row.items()
    }
    for (step, key), value in (
        pd.read_csv(f"{folder}/metrics.csv", index_col="step").stack().dropna().items()
    ):
        assert sent[step, key] == pytest.approx(value)


def descendants(process):
    children = Path(f"/proc/{process}/task").glob("*/children")
    found = [int(child) for file in children for child in file.read_text().split()]
    return found + [each for child in found for each in descendants(child)]


@pytest.fixture
def train(spawn, tmp_path):
    """A process with a home of its own, so that it finds no key."""

    def start(*arguments, **variables):
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("WANDB_MODE", "XDG_", "NETRC"))
        }
        environment |= {"HOME": str(tmp_path), "NO_PROXY": "127.0.0.1", **variables}
        return spawn("train", *arguments, env=environment)

    return start


def finish(process):
    error = process.communicate(timeout=240)[1]
    assert process.returncode == 0, error
    return error


@pytest.mark.rendered
def test_without_a_key_one_offline_run_spans_resumes(train, cli, offline, monkeypatch):
    named = [
        "--wandb.group=g",
        "--wandb.tags=x,y",
        "--wandb.artifacts=true",
        "--trainer.probe_every=6",
    ]
    finish(train(*TINY, *named, "--out", "run", WANDB_PROJECT="mine", WANDB_ENTITY="lab"))
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    cli("train", "--resume=run", "--trainer.max_steps=8").ok()
    offline.teardown()
    runs, rows, found = logged("run")
    assert len(list(Path("run/wandb").glob("offline-*"))) == 2
    assert {
        (r.run_id, r.project, r.entity, r.run_group, r.display_name, *r.tags) for r in runs
    } == {(read("run/run.json")["wandb_id"], "mine", "lab", "g", "run", "x", "y")}
    config = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert config["model"]["variant"] == "full"
    losses = {row["trainer/global_step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert losses == pytest.approx(
        pd.read_csv("run/metrics.csv", index_col="step")["train/loss"].dropna().to_dict()
    )
    wanted = {
        "val/scenes",
        "val/fg_ari",
        "test/paper_mse",
        "test/scores",
        "test/report",
        "test/worst_scenes",
        "val/masks",
        "val/alpha_what",
        "train/grad_norm",
        "binding/what/auc_original",
        "binding/curves",
    }
    assert wanted <= {key for row in rows for key in row}
    assert runs[-1].resume
    assert {run.job_type for run in runs} == {"train"}
    assert config["resolved"]["precision"] == "32-true" and config["resolved"]["parameters"] > 1000
    assert summary(found)["best/val/loss"] == pd.read_csv("run/metrics.csv")["val/loss"].min()
    pictures = list(Path("run/wandb").glob("offline-*/files/media/images/mask/**/*.png"))
    assert len(pictures) >= 8  # found and true, of four scenes
    assert "last.ckpt" in [entry.path for r in found for entry in r.artifact.manifest.contents]


def test_a_study_logs_its_cells_in_one_group_and_its_table(cli, offline, monkeypatch, forked_cells):
    arms = ["--study.arms=baseline,full", "--seeds=1", "--jobs=2"]
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    cli("study", *TINY, *arms, "--out=s").ok()
    offline.teardown()
    runs = [
        logged(folder)[0][0] for folder in ("s", "s/cells/baseline-seed0", "s/cells/full-seed0")
    ]
    assert {run.run_group for run in runs} == {"s"}
    assert len({run.run_id for run in runs}) == 3
    assert any("study/comparisons" in row for row in logged("s")[1])


def test_the_sweep_files_command_is_one_that_train_takes(cli):
    sweep = yaml.safe_load((ROOT / "examples/sweep.yaml").read_text())
    values = {key: p.get("min") or p["values"][0] for key, p in sweep["parameters"].items()}
    line = " ".join(sweep["command"]).replace(
        "${args}", " ".join(f"--{k}={v}" for k, v in values.items())
    )
    cli(*shlex.split(re.sub(r".* -m mvba", "", line)), *TINY).ok()
    assert sweep["metric"]["name"] in pd.read_csv("runs/baseline-seed0/metrics.csv")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds W&B's process in /proc")
def test_no_kill_loses_a_row_and_a_signal_to_the_job_is_a_quiet_preemption(train, tmp_path):
    Path("home").write_text("")  # nothing can be written below it, not even by root
    variables = {"HOME": str(tmp_path / "home" / "me"), "MPLCONFIGDIR": str(tmp_path)}
    options = [*TINY, "--trainer.max_steps=120", "--trainer.validate_every=60", "--out=run"]
    last = Path("run/checkpoints/last.ckpt")
    saved = 0
    for number in (signal.SIGKILL, signal.SIGTERM):
        process = train(*options, **variables)
        wait_for(lambda since=saved: last.exists() and last.stat().st_mtime_ns > since, process)
        for each in [*descendants(process.pid), process.pid]:
            os.kill(each, number)
        error = process.communicate()[1]
        saved = last.stat().st_mtime_ns
    assert process.returncode == 143 and error.count("\n") == 1 and "Saved step" in error, error
    assert any(record.HasField("preempting") for record in logged("run")[2])
    assert_has_every_row("run")
    assert "W&B" not in finish(train(*options, **variables))
    assert_has_every_row("run")
    assert any("test/scores" in row for row in logged("run")[1])


@pytest.fixture
def offline(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    yield wandb
    wandb.teardown()


def test_a_copy_goes_on_as_a_run_of_its_own(cli, trained, offline):
    shutil.copytree(trained, "a"), shutil.copytree(trained, "b")
    assert "is a copy" in cli("train", "--resume=a", "--trainer.max_steps=8").ok().out
    cli("train", "--resume=b", "--fork").ok()
    for _ in range(2):  # as a requeued job does
        cli("train", "--resume=a", "--fork", "--out=c", "--trainer.max_steps=10").ok()
    offline.teardown()
    ids = [read(f"{folder}/run.json")["wandb_id"] for folder in (trained, "a", "b", "c")]
    assert len(set(ids)) == 4 and {run.run_id for run in logged("c")[0]} == {ids[3]}
    assert_has_every_row("c")
    Path("c").rename("moved")
    cli("train", "--resume=moved", "--trainer.max_steps=12").ok()
    assert read("moved/run.json")["wandb_id"] == ids[3]


def test_evaluate_and_compare_log_when_asked_and_a_failed_item_is_dropped_alone(
    cli, trained, offline, monkeypatch
):
    cli("evaluate", trained, "--out=quiet").ok()
    assert not Path("quiet/wandb").exists()
    monkeypatch.setattr(offline.Table, "__init__", lambda *_, **__: 1 / 0)
    assert "test/scores" in cli("evaluate", trained, "--out=e", "--wandb.project=p").ok().err
    cli("compare", "e", "quiet", "--out=c", "--wandb.mode=offline").ok()
    offline.teardown()  # its process writes the files meanwhile
    runs, rows, found = logged("e")
    assert runs[0].job_type == "evaluate" and any("test/report" in row for row in rows)
    assert summary(found)["test/mse"] == pytest.approx(read("e/summary.json")["mse"])
    assert logged("c")[0][0].job_type == "compare" and "study/report" in logged("c")[1][0]
