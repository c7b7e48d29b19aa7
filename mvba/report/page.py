"""Renders a template as one self-contained HTML file. All text is escaped."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from datamodules.utils.files import write_file
from mvba.report.pictures import png


def figure_bytes(figure: Figure, kind: str) -> bytes:
    """Renders a figure without a date or random ids, so that the same tables give the same file."""
    buffer = io.BytesIO()
    undated = {"CreationDate" if kind == "pdf" else "Date": None}
    with matplotlib.rc_context({"svg.hashsalt": "mvba", "pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, metadata=undated)
    figure.set_layout_engine("none")  # laying it out takes most of the time, and once is enough
    return buffer.getvalue()


def _data_uri(item: Figure | Image.Image) -> str:
    kind = "svg+xml" if isinstance(item, Figure) else "png"
    content = figure_bytes(item, "svg") if isinstance(item, Figure) else png(item)
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def cell(value: Any) -> str:
    """Returns a value as a table shows it."""
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return ""
    if str(value) in ("True", "False") and not isinstance(value, str):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def write_page(path: Path, template: str, **context: Any) -> None:
    """Fills in the template of this name, and writes it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"uri": _data_uri, "cell": cell}
    page = environment.get_template(f"{template}.html").render(context)
    write_file(path, page.encode(errors="replace"))
