"""Shifts: synthetic test sets that differ from a model's training scenes in one way."""

from collections.abc import Callable, Sequence
from typing import Any

from datamodules.options import DataOptions
from datamodules.utils.errors import require
from datamodules.vocabulary import COLOURS, parse_colour

Changes = dict[str, Any]
_OTHER_COLOURS = "#8b4513 #008080 #ff80c0 #808000 #000080 #80c0ff #800000 #606060"


def _more_objects(data: DataOptions) -> Changes | str:
    if data.kind == "tetrominoes":
        return {"min_objects": data.max_objects + 1, "max_objects": data.max_objects + 1}
    return {"min_objects": data.max_objects + 1, "max_objects": data.max_objects + 2}


def _unseen_colours(data: DataOptions) -> Changes | str:
    if data.any_colour:
        return "training was on any colours"
    seen = set(map(parse_colour, data.colours))
    unseen = [c for c in [*_OTHER_COLOURS.split(), *COLOURS] if parse_colour(c) not in seen]
    if not unseen:
        return "every colour was trained on"
    return {"colours": unseen[:8], "held_out": []}


def _unseen_combinations(data: DataOptions) -> Changes | str:
    is_possible = data.held_out and data.kind != "tetrominoes"
    return {"draw_held_out": True} if is_possible else "training had no data.held_out"


def _textures(data: DataOptions) -> Changes | str:
    return {"kind": "textured"} if data.kind == "simple" else f"training was on {data.kind} scenes"


# Each returns the `data` keys that it sets, or else says why it does not apply.
SHIFTS: dict[str, Callable[[DataOptions], Changes | str]] = {
    "more_objects": _more_objects,
    "unseen_colours": _unseen_colours,
    "unseen_combinations": _unseen_combinations,
    "textures": _textures,
}


def shifted(names: Sequence[str], data: DataOptions, option: str) -> dict[str, Changes]:
    """Returns the `data` keys that each shift sets. `all` stands for those that apply."""
    require(
        not names or data.is_synthetic,
        f"{option}: shifts are of synthetic scenes, not of stored ones",
    )
    wanted = [name for given in names for name in (SHIFTS if given == "all" else [given])]
    shifts = {}
    for name in wanted:
        require(name in SHIFTS, f"{option}: {name!r} is not all or one of {', '.join(SHIFTS)}")
        changes = SHIFTS[name](data)
        if isinstance(changes, str):
            require(name not in names, f"{option}: {name} does not apply, since {changes}")
        else:
            shifts[name] = {f"data.{key}": value for key, value in changes.items()}
    return shifts
