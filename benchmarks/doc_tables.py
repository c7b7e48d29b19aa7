"""Puts a generated table into a page of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def replace_table(page: Path, table: str, name: str = "table") -> None:
    """Replaces the text between the page's comment `name` and the next comment `end`."""
    between = rf"(?s)(?<=<!-- {name} -->\n\n).*?(?=\n\n<!-- end -->)"
    text = re.sub(between, lambda _: table, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
