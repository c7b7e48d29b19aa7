import errno
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

import mvba
from tests.support import FIXTURES, TINY, assert_same_run, read, snapshot, wait_for

pytestmark = pytest.mark.slow


def starts(run="run"):
    return [start["step"] for start in read(f"{run}/run.json")["starts"]]


def saved_step():
    path = Path("run/checkpoints/last.ckpt")
    return torch.load(path)["global_step"] if path.exists() else 0


def test_real_kills_and_signals_end_in_the_same_run(cli, spawn, monkeypatch):
    options = [*TINY, "--trainer.max_steps=80", "--trainer.checkpoint_every=2"]
    options += ["--trainer.validate_every=40", "--data.train_scenes=null"]
    saved = [0]

    def assert_saved(status, error, number):
        saved.append(saved_step())
        assert status == 128 + number, error
        assert f"Saved step {saved[-1]}. Go on with: mvba train --resume run" in error

    # A kill in the middle of a save.
    process = spawn("train", *options, "--out=run")
    wait_for(saved_step, process, pause=0.02)
    cli("train", "--resume", "run").refused("another process")
    wait_for(lambda: any(Path("run/checkpoints").glob(".*.partial")), process, pause=0)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    saved.append(saved_step())

    # A scheduler's signal reaches the loader's workers too.
    process = spawn("train", *options, "--out=run", "--data.workers=2")
    wait_for(lambda: saved_step() > saved[-1], process, pause=0.02)
    os.killpg(process.pid, signal.SIGTERM)
    error = process.communicate()[1]
    assert_saved(process.returncode, error, signal.SIGTERM)

    # The other signals are raised in this process, which saves two starts.
    for number in (signal.SIGUSR1, signal.SIGINT):
        with monkeypatch.context() as patch:
            patch.setattr(
                mvba.MVBAModule, "on_after_backward", lambda _, n=number: signal.raise_signal(n)
            )
            stopped = cli("train", "--resume=run", "--data.workers=0")
        assert_saved(stopped.status, stopped.err, number)

    cli("train", "--resume", "run").ok()
    cli("train", *options, "--out", "unbroken").ok()
    assert_same_run("run", "unbroken")
    assert starts() == saved == sorted(set(saved))
    assert pd.read_csv("run/metrics.csv")["step"].tolist() == list(range(2, 81, 2))
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.parametrize(
    "options",
    [
        ["--trainer.accumulate=2"],
        ["--model.attention=paper", "--model.attention.init_args.dropout=0.3"],
        ["--data.root=export/scenes"],
        ["--trainer.probe_every=6"],
        [
            "--model.enhancement",
            f"{FIXTURES.parents[1]}/examples/my_stages.py:Saturating",
            "--model.enhancement.init_args.half=2",
        ],
    ],
    ids=["accumulation", "noise", "stored", "probed", "own stage"],
)
def test_resume_is_exact(options, cli, crash_at):
    cli("data", *TINY, "--export", "scenes", "--out", "export").ok()
    crash_at(5, *options)
    shutil.move("run", "moved")
    cli("train", "--resume", "moved", "--data.workers=1").ok()
    cli("train", *TINY, *options, "--out", "unbroken").ok()
    assert_same_run("moved", "unbroken")
    assert starts("moved") == [0, 3]


@pytest.mark.parametrize(
    ("step", "start"), [(1, 0), (6, 6)], ids=["no checkpoint", "no evaluation"]
)
def test_the_same_command_continues_and_then_changes_nothing(step, start, cli, crash_at, trained):
    crash_at(step)
    cli("train", *TINY, "--out", "run").ok()
    assert_same_run("run", trained)
    assert starts() == [0, start]
    before = snapshot("run")
    assert "already finished" in cli("train", *TINY, "--out", "run").ok().out
    assert snapshot("run") == before


def test_checkpoints_are_also_written_by_time(crash_at):
    crash_at(2, "--trainer.checkpoint_minutes=1e-9")
    assert saved_step() == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:999], lambda b: b[:-9000] + bytes(2000) + b[-7000:]]
)
def test_a_damaged_last_checkpoint_falls_back(damage, cli, crash_at, trained):
    crash_at(6)
    last = Path("run/checkpoints/last.ckpt")
    last.write_bytes(damage(last.read_bytes()))
    cli("evaluate", "run").refused("last.ckpt", "damaged")
    assert "previous.ckpt (step 3)" in cli("train", "--resume", "run").ok().err
    assert_same_run("run", trained)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_the_checkpoints_whole(code, cli, crash_at, trained, monkeypatch):
    crash_at(4)
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    write = Path.write_bytes

    def failing(path, content):
        if "last.ckpt" in path.name:
            write(path, content[:100])
            raise OSError(code, os.strerror(code))
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", failing)
        cli("train", "--resume", "run").refused("last.ckpt", os.strerror(code))
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before
    cli("train", "--resume", "run").ok()
    assert_same_run("run", trained)


def test_another_experiment_is_refused_and_nothing_is_touched(cli, crash_at):
    crash_at(4)
    before = snapshot("run")
    cli("train", "--resume", "run", "--optimizer.lr=0.1").refused("optimizer.lr", "0.004", "0.1")
    cli("train", *TINY, "--out", "run", "--seed=1").refused("seed was 0 and is now 1")
    cli("train", "--resume", "run", "--trainer.max_steps=5").refused("trainer.max_steps")
    assert snapshot("run") == before


def test_changed_stored_data_is_refused_and_moved_data_is_not(cli, crash_at):
    cli("data", *TINY, "--export", "scenes", "--out", "export").ok()
    crash_at(4, "--data.root=export/scenes")
    shutil.copytree("export/scenes", "elsewhere")
    for kind in ("images", "masks"):
        Path(f"export/scenes/train/{kind}/000003.png").unlink()
    cli("train", "--resume", "run").refused("does not hold the scenes")
    cli("train", "--resume", "run", "--data.root=elsewhere").ok()


def test_a_run_can_be_extended_and_can_seed_another(cli, trained):
    shutil.copytree(trained, "run")
    cli("train", "--resume", "run", "--trainer.max_steps=10").ok()
    assert read("run/evaluation/meta.json")["step"] == 10 and starts() == [0, 6]
    still = ["--optimizer.lr=1e-30", "--model.variant=spatial", "--seed=5"]
    out = cli("train", *TINY, *still, "--trainer.init_from=run", "--out", "new").ok().out
    assert "except readout" in out
    assert torch.equal(mvba.load("new").decoder.slot.weight, mvba.load("run").decoder.slot.weight)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(cli):
    Path("idea.py").write_text(
        "import torch\nclass Late(torch.nn.Module):\n    calls = 0\n"
        "    def forward(self, x, alpha):\n        self.calls += self.training\n"
        "        return x * alpha * (float('nan') if self.calls > 4 else 1)\n"
    )
    outcome = cli("train", *TINY, "--model.enhancement=idea.py:Late", "--out", "run")
    outcome.refused("not finite at step 5", "last.ckpt")
    assert saved_step() == 3
    assert all(p.isfinite().all() for p in mvba.load("run", allow_imports=True).parameters())
    with pytest.raises(mvba.InputError, match="allow_imports"):
        mvba.load("run")


def test_a_run_folder_of_each_format_version_opens(cli):
    shutil.copytree(FIXTURES / "run_v1", "run")
    cli("evaluate", "run", "--out", "again").ok()
    assert read("again/summary.json") == pytest.approx(
        read("run/evaluation/summary.json"), rel=1e-3, abs=1e-3
    )
    cli("compare", "run", "again", "--out", "both").ok()
    cli("train", "--resume", "run", "--trainer.max_steps=8").ok()
    assert starts() == [0, 6]


def test_newer_formats_are_refused(cli, trained):
    shutil.copytree(trained, "run")
    last = "run/checkpoints/last.ckpt"
    torch.save(torch.load(last) | {"format_version": 99}, last)
    cli("evaluate", "run").refused("last.ckpt", "99", "newer")
    for name in ("evaluation/meta.json", "run.json"):
        Path("run", name).write_text('{"format_version": 99}')
        cli("train", "--resume", "run").refused(name, "newer")
