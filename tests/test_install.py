import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT, TINY


def test_the_wheel_trains_and_evaluates_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    script = (
        "import sys, mvba.cli as cli; assert '/site/mvba/' in cli.__file__\n"
        "assert cli.main(['train', '--config=textured', *sys.argv[1:]]) == 0\n"
        "assert cli.main(['evaluate', 'run']) == 0\n"
        "import mvba; assert mvba.load('mvba-full').image_size == 64"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script, *TINY, "--out=run"], env=environment, check=True)
    assert "textured" in Path("run/evaluation/report.html").read_text()


def test_the_scripts_work_from_a_checkout():
    for name in ("train", "evaluate"):
        done = subprocess.run(
            [sys.executable, ROOT / f"{name}.py", "--help"], capture_output=True, text=True
        )
        assert done.stdout.startswith(f"usage: mvba {name}")
