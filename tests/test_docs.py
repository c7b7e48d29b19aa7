"""The docs' keys and links are real, and their commands run."""

import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from mvba.cli.probe import ProbeConfig
from mvba.config.files import SHIPPED
from mvba.config.model_options import STAGES
from mvba.config.reading import documented_keys
from mvba.study.options import StudyConfig
from tests.support import ROOT, SMALL_PROBE_FLAGS, TINY, TINY_RUN, InProcess, read

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


@pytest.mark.parametrize("kind", [StudyConfig, ProbeConfig])
def test_every_stable_key_is_listed_with_its_default(kind):
    stages = [f"model.{name}" for name in STAGES]
    for key, default, about in documented_keys(kind):
        if (stage := key.rpartition(".")[0]) in stages:
            assert f"`{stage}`" in text_of("docs/python.md")
        else:
            assert f"| `{key}` | `{default}` | {about} |" in text_of("docs/config.md")


def test_every_shipped_config_is_listed():
    for file in SHIPPED.glob("*.yaml"):
        assert f"`{file.stem}`" in text_of("docs/config.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(file).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_code_names_only_pages_that_exist():
    for folder in ("mvba", "probing", "datamodules", "benchmarks", "examples", "configs"):
        for file in [*ROOT.glob(f"{folder}/**/*.py"), *ROOT.glob(f"{folder}/*.yaml")]:
            for page in re.findall(r"docs/\w+\.md", text_of(file)):
                assert (ROOT / page).exists(), (file, page)


@pytest.mark.slow
def test_the_readmes_commands_run(cli, tiny_vit, cells_in_process):
    """At a small size, and with models that need no network. `.ci/run` does the installing."""
    main_job, _, further = blocks("README.md", "bash")
    script = ROOT / main_job.split()[-1]
    subprocess.run([sys.executable, script, *TINY], check=True)
    assert Path("runs/full-seed0/evaluation/report.html").exists()

    Image.open(ROOT / "docs/result.png").convert("RGB").save("photo.jpg")
    further = further.replace("mvba-photos", "mvba-full")
    further = further.replace("facebook/dinov2-small", str(tiny_vit))
    smaller = {"predict": [], "probe": SMALL_PROBE_FLAGS, "study": [*TINY, "--seeds=1"]}
    for line in further.splitlines():
        _, command, *options = shlex.split(line, comments=True)
        cli(command, *options, *smaller[command]).ok()
        assert Path(options[-1], "report.html").exists()


@pytest.mark.slow
def test_the_tutorial_runs_from_a_wheel_outside_the_checkout(tmp_path, server):
    """Its `mvba` is a script that makes each run small."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    small = {
        "--config textured": TINY,
        "--config mine.yaml": [*TINY_RUN, "--seeds=1", "--wandb.mode=disabled"],
    }
    Path("site/run.py").write_text(
        "import sys, mvba.cli as cli, mvba.study.launch as launch\n"
        f"{inspect.getsource(InProcess)}\n"
        "launch.Popen = InProcess\n"
        "assert '/site/mvba/' in cli.__file__\n"
        f"small = {small}\n"
        "sys.exit(cli.main(sys.argv[1:] + small.get(' '.join(sys.argv[2:4]), [])))"
    )
    Path("bin").mkdir()
    Path("bin/mvba").write_text(f'#!/bin/sh\nexec {sys.executable} {tmp_path}/site/run.py "$@"')
    Path("bin/mvba").chmod(0o755)
    Path("mine.py").write_text(*blocks("docs/tutorial.md", "python"))
    Path("mine.yaml").write_text(*blocks("docs/tutorial.md", "yaml"))

    script = "".join(blocks("docs/tutorial.md", "bash")).replace("sleep 1", "sleep 0.02")
    script = "ENTITY=lab\n" + script.replace("max_steps 2200", "max_steps 8")
    environment = os.environ | {
        "PYTHONPATH": "",
        "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    done = subprocess.run(
        ["bash", "-ec", script], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    steps = [start["step"] for start in read("runs/first/run.json")["starts"]]
    assert steps[0] == 0 < steps[1] and steps[-1] == 6
    assert read("runs/first/evaluation/meta.json")["step"] == 8
    assert Path("runs/study/search.csv").exists()
    assert "textured" in Path("runs/first/evaluation/report.html").read_text()
    assert "| mine |" in done.stdout and Path("runs/study/latex/results.tex").exists()
    assert {"full.ckpt", "photos.ckpt"} < {x.name for x in Path("site/mvba/weights").iterdir()}


def test_the_script_for_evaluating_works_from_a_checkout():
    command = [sys.executable, ROOT / "evaluate.py", "--help"]
    assert subprocess.check_output(command, text=True).startswith("usage: mvba evaluate")


@pytest.mark.parametrize("package", ["mvba", "mvba.models", "probing", "datamodules"])
def test_the_api_reference_has_every_public_name(package):
    names = set(importlib.import_module(package).__all__) - {"InputError"}
    assert names <= set(re.findall(rf"^::: {package}\.(\w+)$", text_of("docs/api.md"), re.M))
