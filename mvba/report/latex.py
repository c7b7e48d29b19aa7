"""Tables as LaTeX, for the booktabs package. All text is escaped."""

import pandas as pd

from mvba.report.page import cell

# What pandas leaves: [ and * would join the \\ before them, and OT1 fonts lack the rest.
_REST = {"[": "{[}", "]": "{]}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$"}
_REST |= {"±": r"$\pm$", "α": r"$\alpha$", "−": "$-$"}


def to_latex(table: pd.DataFrame) -> str:
    cells = table.map(cell).replace([r"^-(?=\d)", r"\s+"], ["−", " "], regex=True)
    styler = cells.style.format(escape="latex").format_index(escape="latex", axis=1).hide()
    text = styler.to_latex(column_format="l" + "r" * (table.shape[1] - 1), hrules=True)
    return str(text).translate(str.maketrans(_REST))
