"""Tables as LaTeX, for the booktabs package. All text is escaped."""

import re

import pandas as pd

from mvba.report.page import cell

_ESCAPES = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
_ESCAPES |= {"±": r"$\pm$", "α": r"$\alpha$"}


def escape(value: object) -> str:
    text = cell(value).translate(str.maketrans(_ESCAPES))
    return re.sub(r"^-(?=\d)", "$-$", text)


def to_latex(table: pd.DataFrame) -> str:
    head, *rows = (
        " & ".join(map(escape, row)) + r" \\"
        for row in [table.columns, *table.itertuples(index=False)]
    )
    start = r"\begin{tabular}{l" + "r" * (table.shape[1] - 1) + "}"
    lines = [start, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
