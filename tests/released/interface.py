"""Checks today's interface against the interface.json of a release."""

import importlib
import inspect
import re

import pytest

# The docs show these classes' attributes or keys, and never the order of their arguments.
FREE_SIGNATURES = ("Decomposition", "Enhancer", "Rendering", "DataOptions", "StoredData")


def assert_takes_its_arguments(name, before):
    package, _, last = name.rpartition(".")
    module = importlib.import_module(package)
    assert last in module.__all__ and callable(getattr(module, last))
    if before is None or last in FREE_SIGNATURES:
        return

    now = dict(inspect.signature(getattr(module, last)).parameters)
    order = list(now)
    for place, (argument, kind, default) in enumerate(text.split(":", 2) for text in before):
        found = now.pop(argument)
        assert found.kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or order[place] == argument
        assert default == "required" or found.default is not found.empty
        assert default in ("required", "...", repr(found.default))
    assert all(p.default is not p.empty or "VAR" in p.kind.name for p in now.values())


def assert_lists_its_flags(command, before, cli, capsys):
    """The `experimental` keys now belong to each model, so the help has only one model's.

    A run's manifest has taken the place of `data.rules`.
    """
    with pytest.raises(SystemExit):
        cli(command, "--help", "all")
    listed = set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out))
    assert {x for x in before if not x.startswith(("--experimental.", "--data.rules"))} <= listed
