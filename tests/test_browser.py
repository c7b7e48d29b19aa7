import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
MEASURE = """<script>onload = () => document.title = JSON.stringify([
    [...document.images].map(image => image.naturalWidth),
    [...document.images].every(image => image.src.startsWith("data:")),
    document.documentElement.scrollWidth <= innerWidth])</script>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_a_report_shows_all_its_pictures_with_no_other_file(trained, tmp_path):
    page = (trained / "evaluation/report.html").read_text(encoding="utf-8")
    Path("alone.html").write_text(page + MEASURE, encoding="utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "alone.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    widths, embedded, fits = json.loads(re.search("<title>(.*?)</title>", dom.stdout)[1])
    assert len(widths) == 1 + 9 * (4 + 2 * 3) and min(widths) > 0
    assert embedded and fits
