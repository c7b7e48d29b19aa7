import re

import pytest

from mvba.cli.probe import ProbeConfig
from mvba.config.reading import documented_keys
from mvba.study.options import StudyConfig
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("kind", [StudyConfig, ProbeConfig])
def test_every_stable_key_is_listed_with_its_default(kind):
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    for key, default, _ in documented_keys(kind):
        assert f"| `{key}` | `{default}` |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
