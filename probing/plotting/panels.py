"""The look that all figures share. They are made without pyplot, so they need no display."""

from typing import Any

from matplotlib.figure import Figure


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.7, 2.8)
) -> tuple[Figure, Any]:
    """Returns a figure, and a flat list of `count` axes."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
        axis.set_axisbelow(True)
    return figure, axes


def literal(text: object) -> str:
    """Returns a user's name as matplotlib must get it to show it as it is: no maths, not hidden."""
    return (" " if str(text).startswith("_") else "") + str(text).replace("$", r"\$")
