"""A table of results that can go into a paper as it is, as LaTeX and as Markdown."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from mvba.report.latex import escaped
from mvba.report.score_names import heading


def decimals(spreads: pd.Series, means: pd.Series) -> int:
    """Returns how many decimals a column needs for its typical spread to show two significant
    digits.

    Without a spread, its largest mean shows three.
    """
    spreads = spreads[spreads > 0]
    size, digits = (spreads.median(), 2) if len(spreads) else (means.abs().max(), 3)
    return min(6, max(0, digits - 1 - math.floor(math.log10(size)))) if 0 < size < math.inf else 2


@dataclass
class PaperTable:
    """Formats the arms' and the baselines' scores for a paper."""

    means: pd.DataFrame  # arms, then baselines x metrics
    spreads: pd.DataFrame  # arms x metrics
    marked: Collection[tuple[str, str]]  # the (arm, metric)s that differ significantly
    lower_is_better: Collection[str]
    caption: str

    def _rows(self, bold: str, mark: str) -> list[list[str]]:
        columns = []
        for metric, means in self.means.items():
            places = decimals(self.spreads[metric], means)
            shown = means.round(places)
            best = shown.min() if metric in self.lower_is_better else shown.max()
            cells = []
            for name, value in shown.items():
                text = "–" if math.isnan(value) else f"{value:z.{places}f}".replace("-", "−")
                text = bold.replace("@", text) if value == best else text
                spread = self.spreads[metric].get(name, math.nan)
                if not math.isnan(spread):
                    text += f" ± {spread:.{places}f}"
                cells.append(text + mark if (name, metric) in self.marked else text)
            columns.append(cells)
        return [list(row) for row in zip(*columns, strict=True)]

    def _headings(self) -> list[str]:
        arrows = ["↓" if metric in self.lower_is_better else "↑" for metric in self.means]
        return [f"{heading(m)} {arrow}" for m, arrow in zip(self.means, arrows, strict=True)]

    def latex(self) -> str:
        """Returns the table as LaTeX, which needs the booktabs package."""
        signs = str.maketrans({"±": r"$\pm$", "−": "$-$", "–": "--"})
        rows = [[x.translate(signs) for x in row] for row in self._rows(r"\textbf{@}", r"$^*$")]
        table = pd.DataFrame(
            rows, list(map(escaped, self.means.index)), list(map(escaped, self._headings()))
        )
        text = table.style.to_latex(
            column_format="l" * (1 + table.shape[1]),
            hrules=True,
            position_float="centering",
            caption=escaped(self.caption),
            label="tab:results",
        )
        lines = str(text).splitlines()
        baselines = len(self.means) - len(self.spreads)
        if baselines:
            lines.insert(lines.index(r"\bottomrule") - baselines, r"\midrule")
        start = next(
            index for index, line in enumerate(lines) if line.startswith(r"\begin{tabular}")
        )
        lines.insert(start, r"\smallskip\small\setlength{\tabcolsep}{4pt}")
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        def plain(text: str) -> str:
            return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", " ".join(text.split()))

        head = ["", *map(plain, self._headings())]
        rows = zip(self.means.index, self._rows("**@**", r"\*"), strict=True)
        lines = [head, ["---"] * len(head), *([plain(name), *row] for name, row in rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{plain(self.caption)}\n"
