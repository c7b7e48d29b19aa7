"""Writes a generated table as Markdown, and puts it into a page of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    """Returns a Markdown table of these cells, which are Markdown already."""
    header, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    rule = "|---" * len(headings) + "|"
    return "\n".join([header, rule, *body])


def replace_table(page: Path, table: str, name: str = "table") -> None:
    """Replaces the text between the page's comment `name` and the next comment `end`."""
    between = rf"(?s)(?<=<!-- {name} -->\n\n).*?(?=\n\n<!-- end -->)"
    text = re.sub(between, lambda _: table, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
