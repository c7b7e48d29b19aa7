"""Tables as LaTeX, for the booktabs package. All text is escaped."""

import re
import unicodedata

import pandas as pd

from mvba.report.page import cell

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_MATH = {"<": "<", ">": ">", "|": "|", "−": "-", "±": r"\pm", "↑": r"\uparrow", "↓": r"\downarrow"}
_MATH |= {"≥": r"\geq", "≤": r"\leq", "≈": r"\approx", "≠": r"\neq", "∞": r"\infty", "·": r"\cdot"}
_MATH |= {"×": r"\times", "→": r"\rightarrow", "←": r"\leftarrow", "√": r"\surd"}
_SIGNS = {sign: f"${command}$" for sign, command in _MATH.items()}
_SIGNS |= {"[": "{[}", "]": "{]}", "*": "{*}"}  # these would join the \\ before them
_SIGNS |= {"–": "--", "—": "---"}
# Latin letters whose accents pdflatex's default font encoding has.
_SETTABLE = re.compile(r"[\x00-\x7fÀ-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĚěŁłŃńŇňŐőŒœŘřŚśŞşŠšŰűŹ-ž]")


def _settable(text: str) -> str:
    """Spells out what pandas' escaping leaves, and pdflatex could not set."""

    def spelled(sign: str) -> str:
        if sign in _SIGNS:
            return _SIGNS[sign]
        if sign in _GREEK:
            name = unicodedata.name(sign).split()[-1].lower().replace("lamda", "lambda")
            return f"$\\{name.title() if sign.isupper() else name}$"
        return sign if _SETTABLE.match(sign) else f"U+{ord(sign):04X}"

    return "".join(map(spelled, text))


def escaped(text: str) -> str:
    """Returns text as LaTeX that prints it unchanged."""
    table = pd.DataFrame([[" ".join(text.split())]])
    styler = table.style.format(escape="latex").hide().hide(axis=1)
    row = str(styler.to_latex()).splitlines()[1]
    return _settable(row.removesuffix(r" \\"))


def to_latex(table: pd.DataFrame) -> str:
    """Returns a table as LaTeX."""
    cells = table.map(cell).replace([r"^-(?=\d)", r"\s+"], ["−", " "], regex=True)
    styler = cells.style.format(escape="latex").format_index(escape="latex", axis=1).hide()
    columns = "l" + "r" * (table.shape[1] - 1)
    return _settable(str(styler.to_latex(column_format=columns, hrules=True)))
