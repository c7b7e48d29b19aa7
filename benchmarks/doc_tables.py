"""Puts a generated table into a page of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"(?<=<!-- table -->\n\n).*(?=\n\n<!-- end -->)", re.DOTALL)


def replace_table(page: Path, table: str) -> None:
    """Replaces the text between the page's comments `table` and `end`."""
    text = _TABLE.sub(lambda _: table, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
