import math
from pathlib import Path

import pandas as pd
import pytest

from datamodules import InputError
from datamodules.utils.tables import read_table, write_table

SCORES = "index,mse\n0,0.5\n1,-1.25\n2,1500.5\n"
LABELS = "colour,shape\n" + "red,circle\nblue,square\n" * 4


def table(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return read_table(Path("t.csv"), ["mse", "colour", "x"])


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        "\ufeff" + SCORES.replace("\n", "\r\n"),
        SCORES.replace("\n", "\r"),
        SCORES.replace(",", "\t"),
        "sep=;\n" + SCORES.replace(",", ";"),
        "Index; MSE \n0;0,5\n1;-1,25\n2;1.500,5\n",
        'index,mse\n0.0,"0.5"\n1.0,(1.25)\n2.0,"1,500.5"\n',
        "Scores of March\n\n" + SCORES + "\n,\n",
        "Author,me\nRows,3\n\n" + SCORES,
        "# exported\n" + SCORES.replace("\n1,", "\n\n1,") + "Total,1499.75\n",
        SCORES.replace("mse\n", "mse\n(no.),(px)\n"),
        SCORES.replace("\n", ",\n").replace("-", "−"),
        SCORES.replace("index", ""),
        "# index,mse\n0.0e+00,5.0e-01\n1.0e+00,-1.25e+00\n2.0e+00,1.5005e+03\n",
    ],
)
def test_numbers_read_alike_however_they_were_saved(text):
    found = table(text)
    assert found.whole_numbers("index") == [0, 1, 2]
    assert found.numbers("mse") == [0.5, -1.25, 1500.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("top", ["", "Étiquettes\n", "Source,lab\nDate,2024-01-02\n\n"])
def test_labels_read_alike_however_they_were_saved(top, encoding):
    found = table(top + LABELS.replace("red,", " Red ,", 1), encoding)
    assert found.labels("colour") == ["red", "blue"] * 4


def test_a_class_called_average_is_no_summary_row():
    assert table(LABELS.replace("blue", "average")).labels("colour") == ["red", "average"] * 4


def test_missing_and_infinite_values():
    first, second, third = table("i,x\n0,\n1,N/A\n2,inf\n").numbers("x")
    assert math.isnan(first) and math.isnan(second) and third == math.inf


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i;x\n0;1,234\n1;2,500\n", "line 2: x '1,234' is ambiguous"),
        ("i;x\n0;1,5\n1;2.5\n", "ambiguous"),
        ("i,x\n0,1\n1,#DIV/0!\n", "line 3: x '#DIV/0!' is not a number"),
        ("i,x\n0,1\n1,0,5\n2,3\n", "line 3: cell 3 is under no heading"),
        ("x,X\n0,1\n", "two columns"),
        ("0,1\n2,3\n", "must name the columns"),
        ("i,x\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_what_is_unclear_is_named(text, message):
    with pytest.raises(InputError, match=message):
        table(text).numbers("x")


def test_text_is_not_written_as_a_formula():
    write_table(Path("t.csv"), pd.DataFrame({"name": ["=1+1", "plain"], "value": [-1.5, 2]}))
    assert Path("t.csv").read_text() == "name,value\n'=1+1,-1.5\nplain,2.0\n"


def test_a_semicolon_inside_a_label_is_no_separator():
    found = table("shape,paint\n" + "circle,red; matte\nsquare,blue; shiny\n" * 6)
    assert found.labels("paint") == ["red; matte", "blue; shiny"] * 6


def test_text_in_no_documented_encoding_is_refused():
    with pytest.raises(InputError, match="save it as UTF-8"):
        table("色,形\n赤,、\n", "shift_jis")


def test_a_path_on_a_network_share_is_no_comment():
    found = table("// made by a script\nfile,x\na.png,1\n//host/share/b.png,2\n")
    assert found.columns["file"] == ["a.png", "//host/share/b.png"]
