"""Keeps the names of a stored study's cells, where a key on its axes has since been renamed."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from mvba.dotted import Settings

VARIANTS = (  # as they were in versions 1 and 2
    *("baseline", "spatial_fixed", "feature_fixed", "full_fixed"),
    *("spatial", "feature", "full"),
)
_FLOAT_ARGUMENTS = {
    *("alpha", "alpha_min", "dropout", "locality", "edge_share", "segment_cost", "blur_cost"),
    *("contrast_cost", "feature_dropout", "join_above", "place_weight", "guide_weight"),
    "teacher_cost",
}


def axes_as_arms(settings: Settings) -> Settings:
    """Returns the `study` keys that make each arm at each point an arm of its own."""
    arms = settings["study.arms"]
    arms = arms if isinstance(arms, Mapping) else dict.fromkeys(arms)
    axes = settings["study.axes"]
    typed_axes = [[_as_typed(settings, key, value) for value in axes[key]] for key in axes]
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*typed_axes)]

    named_arms = {}
    for point, (name, own) in itertools.product(points, arms.items()):
        variant = {"model.variant": name} if name in VARIANTS else {}
        named_arms[name + _name_suffix(settings, point)] = variant | dict(own or {}) | point

    contrasts = settings["study.contrasts"]
    if contrasts is None and len(arms) > 1:
        first, *others = arms
        usual = [
            f"{a}:full" for a in ("full_fixed", "feature", "spatial") if {a, "full"} <= {*arms}
        ]
        contrasts = usual or [f"{first}:{other}" for other in others]
    if contrasts and all({*pair.split(":")} <= {*arms} for pair in contrasts):
        ends = [_name_suffix(settings, point) for point in points]
        contrasts = [pair.replace(":", f"{end}:") + end for end in ends for pair in contrasts]
    return {"study.arms": named_arms, "study.axes": {}, "study.contrasts": contrasts}


def _as_typed(settings: Settings, key: str, value: Any) -> Any:
    """Returns a value as an arm's name showed it, where 1 was 1.0 if its key took a float."""
    takes_float = type(settings.get(key)) is float
    takes_float |= key.removeprefix("experimental.") in _FLOAT_ARGUMENTS
    return float(value) if takes_float and isinstance(value, int | str) else value


def _name_suffix(settings: Settings, point: Settings) -> str:
    """Returns what a point on the axes added to the name of an arm."""
    suffix = ""
    for key, value in point.items():
        owner, is_argument, argument = key.partition(".init_args.")
        if is_argument:
            key, value = f"{owner}.init_args", {argument: value}
        elif f"{key}.class_path" in settings:
            key += ".class_path"
        suffix += f",{key}={value if isinstance(value, str) else json.dumps(value)}"
    return suffix
