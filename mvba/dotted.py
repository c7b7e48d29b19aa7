"""Turns nested mappings into dotted keys, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

Settings = dict[str, Any]
"""Dotted keys and their values: one layer of a config."""

_WITH_USERS_KEYS = ("init_args", "study.arms", "study.axes", "study.search")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys and their values. A mapping whose keys are the user's stays one value."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.lower().endswith(_WITH_USERS_KEYS):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def nested(settings: Settings) -> dict[str, Any]:
    """Turns dotted keys into nested dicts, as the inverse of `flatten`."""
    root: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = root
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return root
