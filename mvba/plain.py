"""Makes values plain, so that a config file and a checkpoint can hold them."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def without_numpy(value: Any) -> Any:
    """Returns the value with Python's numbers in place of NumPy's, at any depth."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value


def as_yaml_value(value: Any) -> Any:
    """Returns the value as YAML would give it back. It raises TypeError if YAML cannot hold it."""
    value = without_numpy(value)
    if isinstance(value, Mapping):
        return {as_yaml_value(key): as_yaml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_yaml_value, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{type(value).__name__} is no plain value")
