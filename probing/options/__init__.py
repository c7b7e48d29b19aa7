"""The table of probing tasks, and their options, which are checked before torch is imported."""

from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from datamodules.utils.errors import require
from datamodules.vocabulary import STIMULI
from probing.options.bits import BitOptions
from probing.options.captions import CaptionOptions
from probing.options.common import CommonOptions, Files
from probing.options.erasure import ErasureOptions
from probing.options.foils import FoilOptions
from probing.options.interchange import InterchangeOptions
from probing.options.objects import ObjectOptions
from probing.options.pairs import PairOptions
from probing.options.patches import PatchOptions
from probing.options.properties import PropertyOptions
from probing.options.questions import QuestionOptions

__all__ = ["TASKS", "Files", "ProbeOptions", "options_and_files"]

TASKS = {
    "bits": "probing.tasks.bits:BitTask",
    "pairs": "probing.tasks.pairs:PairTask",
    "ladder": "probing.tasks.ladder:LadderTask",
    "patches": "probing.tasks.patches:PatchTask",
    "captions": "probing.tasks.captions:CaptionTask",
    "properties": "probing.tasks.properties:PropertyTask",
    "erasure": "probing.tasks.erasure:ErasureTask",
    "questions": "probing.tasks.questions:QuestionTask",
    "interchange": "probing.tasks.interchange:InterchangeTask",
    "foils": "probing.tasks.foils:FoilTask",
    "dots": "probing.tasks.dots:DotTask",
    "objects": "probing.tasks.objects:ObjectTask",
}
"""Each task's class, in the order of the report. `objects` says least, so it comes last."""


@dataclass
class ProbeOptions(  # a dataclass lists the fields of its last base first
    FoilOptions,
    InterchangeOptions,
    QuestionOptions,
    ErasureOptions,
    PropertyOptions,
    CaptionOptions,
    PatchOptions,
    BitOptions,
    PairOptions,
    ObjectOptions,
    CommonOptions,
):
    """The options of all tasks together."""

    def __post_init__(self) -> None:
        hints = get_type_hints(ProbeOptions)
        for option in fields(ProbeOptions):
            value = getattr(self, option.name)
            _require_type(option.name, value, hints[option.name])
            if bounds := option.metadata.get("range"):
                _require_within(option.name, value, *bounds)
        require(0 < self.l2 < float("inf"), "l2 must be above 0")
        require(self.layers != [], "layers cannot be empty")
        require(self.tasks and {*self.tasks} <= {*TASKS}, f"tasks: name some of {', '.join(TASKS)}")
        require(
            self.stimuli is None or (self.stimuli and {*self.stimuli} <= {*STIMULI}),
            f"stimuli: name some of {', '.join(STIMULI)}",
        )
        require(
            self.stimuli is None or {"pairs", "ladder", "bits"} & {*self.tasks},
            "stimuli needs the task pairs, ladder or bits",
        )
        require(self.concepts is None or len(self.concepts) > 1, "concepts: name two or more")
        counts = "objects", "caption_objects", "question_objects"
        for name in ("layers", "concepts", "variants", "tasks", "stimuli", *counts):
            values = getattr(self, name) or []
            require(len(set(values)) == len(values), f"{name}: list each one once")


# The help and the docs read each option's meaning from this class's docstring.
ProbeOptions.__doc__ = "The options of all tasks together.\n\n    Args:" + "".join(
    str(base.__doc__).partition("Args:")[2].rstrip() for base in ProbeOptions.__bases__
)


def options_and_files(settings: dict[str, Any]) -> tuple[ProbeOptions, Files]:
    """Splits the keyword arguments of `probe` into checked options and the user's files."""
    paths = {name: settings[name] for name in Files._fields if settings.get(name) is not None}
    others = {name: value for name, value in settings.items() if name not in Files._fields}
    unknown = others.keys() - {option.name for option in fields(ProbeOptions)}
    require(not unknown, f"unknown option {', '.join(sorted(unknown))}")
    files = Files(**{name: Path(path).expanduser() for name, path in paths.items()})
    return ProbeOptions(**others), files


def _require_within(name: str, value: int | list[int], low: int, high: int) -> None:
    values = value if isinstance(value, list | tuple) else [value]
    are_within = values and all(low <= each <= high for each in values)
    require(are_within, f"{name} must be from {low} to {high:,}")


def _require_type(name: str, value: Any, hint: Any) -> None:
    """Refuses a value of another type. A call from Python may give anything."""
    if hint is int:
        require(isinstance(value, Integral), f"{name}: {value!r} is not a whole number")
    elif hint is float:
        require(isinstance(value, Real), f"{name}: {value!r} is not a number")
    elif hint is bool:
        require(value in (True, False), f"{name}: {value!r} is not true or false")
    elif get_origin(hint) is Literal:
        choices = get_args(hint)
        require(value in choices, f"{name}: {value!r} is not one of {', '.join(choices)}")
    elif hint in (list[int], list[str]) or (hint == list[str] | None and value is not None):
        require(isinstance(value, list | tuple), f"{name} must be a list")
        for item in value if hint == list[int] else ():
            _require_type(name, item, int)
