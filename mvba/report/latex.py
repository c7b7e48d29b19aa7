"""Tables as LaTeX, for the booktabs package. All text is escaped."""

import pandas as pd

from mvba.report.page import cell

# What pandas leaves: [ and * would join the \\ before them, and OT1 fonts lack the rest.
_REST = {"[": "{[}", "]": "{]}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$"}
_REST |= {"±": r"$\pm$", "α": r"$\alpha$", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$"}


def escaped(text: str) -> str:
    lines = (
        pd.DataFrame([[" ".join(text.split())]]).style.format(escape="latex").hide().hide(axis=1)
    )
    return (
        str(lines.to_latex()).splitlines()[1].removesuffix(r" \\").translate(str.maketrans(_REST))
    )


def to_latex(table: pd.DataFrame) -> str:
    cells = table.map(cell).replace([r"^-(?=\d)", r"\s+"], ["−", " "], regex=True)
    styler = cells.style.format(escape="latex").format_index(escape="latex", axis=1).hide()
    text = styler.to_latex(column_format="l" + "r" * (table.shape[1] - 1), hrules=True)
    return str(text).translate(str.maketrans(_REST))
