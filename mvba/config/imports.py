"""Keeps a stored config, which may be someone else's, from running code."""

from collections.abc import Sequence

from datamodules.utils.errors import require
from mvba.config.architectures import custom_classes
from mvba.config.options import Config, merged
from mvba.config.reading import build, with_absolute_paths
from mvba.dotted import Settings


def imported_classes(config: Config) -> list[str]:
    """Returns every class that training with this config imports by its name.

    Lightning's own callbacks count too, since their arguments can name any function.
    """
    callbacks = [entry["class_path"] for entry in config.trainer.callbacks]
    dataset = filter(None, [config.data.dataset.class_path])
    return [*custom_classes(config.model), *callbacks, *dataset]


def require_trusted(config: Config, source: object, asked: Sequence[Settings]) -> None:
    """Raises if `config` has a class from `source` that no layer of `asked` names too."""
    of_a_run = {key: x for key, x in merged(*asked).items() if not key.startswith("study.")}
    named = imported_classes(with_absolute_paths(build(of_a_run)))
    for class_path in imported_classes(config):
        require(
            class_path in named,
            f"{source}: it needs {class_path} to be imported; if you trust that code, pass "
            "--allow_imports (allow_imports=True in Python)",
        )
