"""Reads CSV files as people save them, and writes ones that are safe in a spreadsheet."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_text, write_file

MAX_BYTES = 128 * 2**20
MAX_COLUMNS = 1000
FILE_COLUMNS = ("file", "image", "path", "filename", "file_name", "image_filename", "image_path")
_SNIFFED = 200  # rows from which the separator and the number of columns are worked out
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—"}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_COMMENT = re.compile(r"```|sep=|# |// |//[^/]*$")  # but not //host/file
_RULE = re.compile(r"[-=_*:]{3,}")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '])\d{3}(\1\d{3})*")

Row = tuple[int, list[str]]  # a line number and its cells


def column_key(name: str) -> str:
    """Normalises a heading: 'Paper MSE ' and 'paper-mse' are both paper_mse."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


@dataclass
class Table:
    """Cells as text, by column key. Errors name the file, the line and the value."""

    path: Path
    lines: list[int]
    columns: dict[str, list[str]]
    unit: str = "line"
    unnamed: str | None = None  # the column of row numbers that pandas or R wrote without a name
    notes: list[str] = field(default_factory=list)

    def find(self, *names: str) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def need(self, *names: str) -> str:
        column = self.find(*names)
        if column is None:
            raise InputError(
                f"{self.path}: has no column {names[0]!r}, only {', '.join(self.columns)}"
            )
        return column

    def error(self, row: int, column: str, problem: str) -> InputError:
        value = self.columns[column][row][:60]
        where = f"{self.path}, {self.unit} {self.lines[row]}"
        return InputError(f"{where}: {column} {value!r} {problem}")

    def labels(self, column: str) -> list[str]:
        """Class names. 'Red' and 'red.' are one class, and so are 1 and 1.0; `notes` say so."""
        labels = []
        for row, cell in enumerate(self.columns[column]):
            label = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
            if label in _MISSING - {"none"}:
                raise self.error(row, column, "is no label; fill it in or remove the row")
            labels.append(re.sub(r"(?<=\d)\.0+$|\.$", "", label))
        spellings = defaultdict(set)
        for label, cell in zip(labels, self.columns[column], strict=True):
            spellings[label].add(cell)
        if merged := [" and ".join(map(repr, sorted(x))) for x in spellings.values() if len(x) > 1]:
            self.notes.append(
                f"{self.path}: in {column}, these labels are merged into one class each: "
                + "; ".join(merged[:10])
            )
        return labels

    def whole_numbers(self, column: str) -> list[int]:
        cells = [_plain(cell) for cell in self.columns[column]]
        # 1.000 is a thousand beside 999, and one beside 2.000 and 0.000.
        grouping = any(cell.isdecimal() for cell in cells)
        values = []
        for row, cell in enumerate(cells):
            if grouping and _GROUPED.fullmatch(cell):
                cell = re.sub("[,. ']", "", cell)
            is_number = re.fullmatch(r"[+-]?\d{1,18}([.,]\d*)?([eE]\+?0?\d)?", cell)
            if not is_number or (value := Decimal(cell.replace(",", "."))) != int(value):
                raise self.error(row, column, "is not a whole number")
            values.append(int(value))
        return values

    def numbers(self, column: str) -> list[float]:
        """Returns a column as numbers, with NaN for an empty cell.

        The decimal mark is worked out for the whole column.
        """
        cells = [_plain(cell) for cell in self.columns[column]]
        marked = [cell for cell in cells if "," in cell or "." in cell]
        marks = {max(",.", key=cell.rfind) for cell in marked if not _GROUPED.fullmatch(cell)}
        commas = [row for row, cell in enumerate(cells) if "," in cell]
        if commas and len(marks) != 1:
            raise self.error(commas[0], column, "is ambiguous; use '.' for decimals, and no commas")
        decimal, thousands = ",." if marks == {","} else ".,"
        values = []
        for row, cell in enumerate(cells):
            whole, mark, rest = cell.partition(decimal)
            if _GROUPED.fullmatch(whole):
                whole = re.sub(f"[{thousands} ']", "", whole)
            try:
                if thousands in whole or "_" in cell:
                    raise ValueError
                missing = cell.lower() in _MISSING
                values.append(
                    math.nan if missing else float(f"{whole}.{rest}" if mark else whole + rest)
                )
            except ValueError:
                raise self.error(row, column, "is not a number") from None
        return values


def _plain(cell: str) -> str:
    """Returns a cell in ASCII digits, with any minus sign in front."""
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("∞", "inf")
    match = re.fullmatch(r"\((\d.*)\)|(\d.*)-", cell)
    return f"-{match[1] or match[2]}" if match else cell


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Reads a table that is separated by , ; tab or |.

    Titles, notes, units, totals and empty rows are skipped.

    The header is the first whole row with one of the columns that are `expected`.
    """
    text = read_text(path, MAX_BYTES)
    require("\0" not in text, f"{path}: not a CSV file (it holds binary data); export it as CSV")
    try:
        rows = _rows(text)
    except csv.Error as error:
        raise InputError(f"{path}: not a readable CSV file ({error})") from error
    return _as_table(path, rows, expected)


def read_sheet(path: Path, expected: Collection[str] = ()) -> Table:
    """Reads the first sheet of an Excel or OpenDocument file, as its CSV form would be read."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        limit = f"{path}: larger than the limit of {MAX_BYTES / 2**20:.0f} MiB"
        require(path.stat().st_size <= MAX_BYTES, limit)
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
    except (CalamineError, OSError) as error:
        raise InputError(f"{path}: not a readable spreadsheet ({first_line(error)})") from error
    rows = [(line, [str(cell).strip() for cell in row]) for line, row in enumerate(sheet, 1)]
    return _as_table(path, rows, expected)


def _as_table(path: Path, rows: list[Row], expected: Collection[str]) -> Table:
    rows = _content(rows)
    require(len(rows) > 1, f"{path}: has no rows of data below a header")
    header, body = _header_and_body(path, rows, expected)
    while body and _SUMMARY.fullmatch(word := next(filter(None, body[-1][1]))):
        if any(word in cells for _, cells in body[:-1]):  # a class, such as the size 'average'
            break
        body.pop()
    require(body, f"{path}: has no rows of data below a header")
    width = max(len(cells) for _, cells in [*body, (0, header)])
    require(width <= MAX_COLUMNS, f"{path}: over the limit of {MAX_COLUMNS} columns")
    columns = dict[str, list[str]]()
    unnamed = None
    for index in range(width):
        values = [cells[index] if index < len(cells) else "" for _, cells in body]
        name = column_key(header[index]) if index < len(header) else ""
        if index and re.fullmatch(r"unnamed:_0(\.\d+)?", name):  # row numbers from an earlier save
            continue
        name = "" if re.fullmatch(r"unnamed:_0(\.\d+)?", name) else name
        if not any(values):
            continue
        if not name and columns:
            line = body[next(row for row, value in enumerate(values) if value)][0]
            raise InputError(f"{path}, line {line}: cell {index + 1} is under no heading")
        # pandas and R leave their row numbers unnamed.
        if not name:
            name = unnamed = "row" if "index" in map(column_key, header) else "index"
        require(name not in columns, f"{path}: two columns are called {name!r}")
        columns[name] = values
    return Table(path, [line for line, _ in body], columns, unnamed=unnamed)


def _rows(text: str) -> list[Row]:
    """Splits text into rows.

    csv.Sniffer gives up at a title or an empty line, so CleverCSV finds the separator.
    """
    from clevercsv import Detector  # slow to import

    stated = re.match(r'"?sep=(.)', text, re.IGNORECASE)
    sample = "".join(islice(io.StringIO(text[: 2**16], newline=None), _SNIFFED))
    dialect = Detector().detect(sample, delimiters=[stated[1]] if stated else list(",;\t|"))
    separator = getattr(dialect, "delimiter", None) or ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in row]) for row in reader]


def _content(rows: list[Row]) -> list[Row]:
    kept = [index for index, (_, cells) in enumerate(rows) if _is_content(cells)]
    if kept and kept[0] and re.match(r"[+-]?\d", rows[kept[0]][1][0]):
        line, cells = rows[kept[0] - 1]
        if cells and cells[0].startswith("# "):  # numpy.savetxt writes its header as a comment
            return [(line, [cells[0][2:], *cells[1:]]), *(rows[index] for index in kept)]
    return [rows[index] for index in kept]


def _is_content(cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    return bool(filled) and not (_COMMENT.match(filled[0]) or all(map(_RULE.fullmatch, filled)))


def _header_and_body(
    path: Path, rows: list[Row], expected: Collection[str]
) -> tuple[list[str], list[Row]]:
    widths = [max(i + 1 for i, cell in enumerate(cells) if cell) for _, cells in rows[:_SNIFFED]]
    usual_width = Counter(widths[1:]).most_common(1)[0][0]
    whole = [index for index, width in enumerate(widths) if width >= usual_width]
    with_expected = [index for index in whole if {*map(column_key, rows[index][1])} & {*expected}]
    first = (with_expected or whole)[0]
    require(
        any(cell and not _NUMBER.fullmatch(cell) for cell in rows[first][1]),
        f"{path}: its first row must name the columns",
    )

    body = rows[first + 1 :]
    if body and all(re.fullmatch(r"|-|[(\[].*[)\]]", cell) for cell in body[0][1]):
        body = body[1:]
    return rows[first][1], body


def write_table(path: Path, frame: Any) -> None:
    """Writes a DataFrame as CSV.

    Text that a spreadsheet would run as a formula gets a ' in front.
    """

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if risky else value

    text = frame.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")
    write_file(path, text.encode(errors="replace"))


def as_first_written(cell: str) -> str:
    """Removes the ' that `write_table` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
