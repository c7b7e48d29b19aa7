import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from mvba.building.build import build_predictor
from mvba.config.files import read_settings
from mvba.config.reading import build, checked
from mvba.study.design import expand
from mvba.study.options import StudyConfig
from tests.support import FIXTURES, ROOT, TINY, read, snapshot, wait_for

STUDY = [*TINY, "--study.arms=full,baseline", "--seeds=2", "--trainer.max_steps=20"]


@pytest.mark.slow
def test_a_killed_study_gives_the_tables_of_an_unbroken_one(cli, spawn, cells_in_process):
    process = spawn("study", *STUDY, "--out", "s")
    wait_for(Path("s/cells/full-seed0/checkpoints/last.ckpt").exists, process)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert "1 cut off" in cli("study", "--out", "s", "--status").ok().out
    cli("study", "--out", "s", "--report_only").refused("3 of 4 cells did not finish")
    first = snapshot("s/cells/baseline-seed0")
    cli("study", "--out", "s", "--cell=3").ok()
    cli("study", *STUDY, "--out", "s", "--jobs=2").ok()
    assert snapshot("s/cells/baseline-seed0") == first
    assert read("s/cells/full-seed0/run.json")["starts"][1]["step"] > 0

    # The same four runs, trained one by one and given to `compare`.
    runs = [(variant, seed) for variant in ("baseline", "full") for seed in (0, 1)]
    for variant, seed in runs:
        options = ["--trainer.max_steps=20", "--model.variant", variant, "--seed", seed]
        cli("train", *TINY, *options, "--out", f"{variant}{seed}").ok()
    cli("compare", *(f"{variant}{seed}" for variant, seed in runs[::-1]), "--out", "c").ok()
    for name in ("comparisons.csv", "summary.csv", "seeds.csv", "latex/table1.tex"):
        assert Path("s", name).read_text() == Path("c", name).read_text()
    row = pd.read_csv("s/comparisons.csv").iloc[0]
    assert (row.unit, row.metric, row.a, row.b, row.n, row.planned) == (
        "seed",
        "paper_mse",
        "baseline",
        "full",
        2,
        True,
    )
    means = [read(f"full{seed}/evaluation/summary.json")["paper_mse"] for seed in (0, 1)]
    assert row.mean_b == pytest.approx(sum(means) / 2)
    floors = pd.read_csv("full0/evaluation/floors.csv", index_col=0)
    rows = pd.read_csv("s/comparisons.csv").query("unit == 'seed'").set_index("metric")
    assert rows.mean_b["miou"] < floors["colour components"]["miou"]  # after so few steps
    assert rows.limit["miou"] == "floor" and "floor" not in str(rows.limit["conjunction_error"])
    assert {path.stem for path in Path("s/figures").glob("*.pdf")} == {
        "forest",
        "scene",
        "curves",
        "alpha",
        "column_curves",
        "column_scenes",
    }

    before = snapshot("s")
    cli("study", "--out", "s", "--optimizer.lr=0.1").refused(
        "optimizer.lr was 0.004 and is now 0.1"
    )
    grown = cli("study", "--out", "s", "--study.arms=baseline,spatial,full", "--dry_run").ok().out
    assert [line.split()[:4] for line in grown.splitlines()[4:6]] == [
        ["3", "full", "1", "finished"],
        ["4", "spatial", "0", "new"],
    ]
    assert snapshot("s") == before
    assert "changed after" in cli("study", "--out", "s", "--study.metric=l1").ok().out
    assert "2 cells of earlier plans" in cli("study", "--out", "s", "--seeds=1").ok().out


@pytest.mark.rendered
@pytest.mark.slow
def test_a_diverged_cell_stops_no_other_and_shows(cli, forked_cells):
    Path("arms.yaml").write_text(
        "study:\n  seeds: 1\n  arms:\n    '=<b>hot</b>': {optimizer.lr: 1e+30}\n"
        f"    mine: {{model: {{enhancement: '{ROOT}/examples/my_stages.py:Saturating'}}}}\n"
    )
    cli("study", *TINY, "--config=arms.yaml", "--out", "s", "--jobs=2").refused(
        "1 of 2", "diverged"
    )
    assert pd.read_csv("s/cells.csv")[["arm", "status"]].values.tolist() == [
        ["'=<b>hot</b>", "diverged"],
        ["mine", "finished"],
    ]
    assert "=&lt;b&gt;hot" in Path("s/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slot_rivals", "slots_or_synchrony", "paper_claims"])
def test_each_arm_of_a_shipped_study_builds_its_model(name):
    cells, plan = expand(build(read_settings(name, StudyConfig), kind=StudyConfig))
    for cell in cells[: len(plan.arms)]:
        side = cell.config.data.image_size
        masks = build_predictor(cell.config).decompose(torch.rand(1, 3, side, side)).masks
        assert masks.shape[2:] == (side, side)


def test_axes_multiply_arms_and_contrasts():
    study = {
        "arms": {"full": None, "plain": {"config": "fast_without_priors"}},
        "axes": {"model.slots": [3, 4]},
    }
    cells, plan = expand(
        build(checked({"seed": 100, "study": study}, kind=StudyConfig), kind=StudyConfig)
    )
    assert len({cell.name for cell in cells}) == 20
    assert {cell.config.seed for cell in cells} == set(range(100, 105))
    assert (cells[3].config.model.slots, cells[3].config.model.attention.class_path) == (4, "plain")
    assert plan.contrasts == [(f"full,model.slots={k}", f"plain,model.slots={k}") for k in (3, 4)]


@pytest.mark.parametrize(
    ("option", "word"),
    [
        ("--study.arms=ful", "ful"),
        ("--study.contrasts=full:nothing", "full:nothing"),
        ("--study.metric=msee", "msee"),
        ("--model.variant=full", "no effect"),
        ('--study.axes={"model.slotz": [3]}', "model.slots"),
        ("--seeds=9000", "limit"),
        ("--cell=99", "no cell 99"),
        ("--status", "no study"),
    ],
)
def test_a_mistake_is_named(option, word, cli):
    cli("study", "--out", "s", option).refused(word)
    assert not Path("s").exists()


@pytest.mark.slow
def test_a_study_folder_of_each_format_version_opens(cli):
    shutil.copytree(FIXTURES / "study_v1", "s")
    shutil.copytree(FIXTURES / "run_v1", "s/cells/full-seed0")
    assert "starts" not in cli("study", "--out", "s").ok().out
    assert pd.read_csv("s/cells.csv")["status"].tolist() == ["finished"]


def fake_slurm(monkeypatch, **scripts):
    Path("bin").mkdir()
    for name, body in {"mvba": f'exec {sys.executable} -m mvba "$@"', **scripts}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


@pytest.mark.slow
def test_the_array_script_submits_the_cells_and_a_dependent_report(monkeypatch):
    fake_slurm(monkeypatch, sbatch='{ echo "$@"; cat; } >> calls; echo 42')
    subprocess.run(["bash", ROOT / "examples/submit_study.sh", "my study", *STUDY], check=True)
    calls = Path("calls").read_text()
    assert "--array=0,1,2,3 " in calls and "--dependency=afterany:42" in calls
    assert r"--out my\ study" in calls and '--cell "$SLURM_ARRAY_TASK_ID"' in calls
    assert "--signal=USR1@120" in calls
    for name, body in {"srun": "exit $STATUS", "scontrol": 'echo "$@" >> requeued'}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    script = calls.split("#!/bin/bash")[1].partition("--job-name")[0]
    for status in (0, 1, 138):
        variables = os.environ | {"STATUS": str(status), "SLURM_ARRAY_JOB_ID": "7"}
        variables["SLURM_ARRAY_TASK_ID"] = str(status)
        assert subprocess.run(["bash", "-c", script], env=variables).returncode == status
    assert Path("requeued").read_text() == "requeue 7_138\n"


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (0, False), (1, False)])
@pytest.mark.slow
def test_the_job_script_requeues_only_after_the_warning_signal(status, requeued, cli, monkeypatch):
    fake_slurm(monkeypatch, srun=f'echo "$@" > command; exit {status}', scontrol="touch requeued")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    done = subprocess.run(["bash", ROOT / "examples/train.sbatch", "run", "--seed=7"])
    assert done.returncode == status and Path("requeued").exists() == requeued
    program, *arguments = Path("command").read_text().split()
    assert program == "mvba" and "num_nodes: 2" in cli(*arguments, "--print_config").ok().out
