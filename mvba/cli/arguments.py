"""Argument parsing that the commands share."""

import argparse
import itertools
import textwrap
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from datamodules.utils.errors import InputError, require
from mvba.config.architectures import ARCHITECTURES
from mvba.config.files import read_settings
from mvba.config.model_options import DEFAULT_ARCHITECTURE
from mvba.config.options import ARCHITECTURE, Config, WandbOptions, merged
from mvba.config.reading import (
    DocumentedKey,
    build,
    checked,
    documented_arguments,
    documented_keys,
    key_types,
    require_known,
)
from mvba.dotted import Settings

_ALL_HELP = (("--help", "all"), ("-h", "all"))
_WIDTH = 100
_MEANING_COLUMN = 32
_MAIN_KEYS = (
    *("seed", ARCHITECTURE, "model.variant", "model.slots", "postprocess"),
    *("data.root", "data.image_size", "data.batch_size", "optimizer.lr", "trainer.max_steps"),
    *("wandb.mode", "wandb.project", "study.arms", "study.metric", "tasks", "layers"),
)
_OPERANDS = {
    "evaluate": "[MODEL] ",
    "predict": "MODEL IMAGE|FOLDER... ",
    "compare": "INPUT... ",
    "runs": "[DIR] ",
}
_EXAMPLES = {
    "train": [
        "--model.architecture mine.py:Net --data.root DIR --out runs/mine",
        "--resume wandb://ENTITY/PROJECT/RUN",
    ],
    "evaluate": ["runs/mine --config textured", "mine.py:Net --weights net.pt --out runs/scores"],
    "predict": [
        "mvba-photos photo.jpg --out runs/masks",
        "mvba-photos clip.gif --video --out runs/clip",
    ],
    "study": ["--study.arms baseline,full --seeds 5 --out runs/study", "--out runs/study --status"],
    "compare": [
        "runs/a runs/b --out runs/compared",
        "theirs.csv --metric fg_ari --out runs/compared",
    ],
    "runs": ["", "runs/study"],
    "probe": ["--backbone facebook/dinov2-small", "--backbone runs/mine --tasks pairs,properties"],
    "data": [
        "--data.root DIR --out runs/data",
        "--config textured --export scenes --out runs/data",
    ],
}


def path(text: str) -> Path:
    """Converts an option to a path, in which ~ is the home folder."""
    return Path(text).expanduser()


def listed(text: str) -> list[str]:
    """Splits an option at its commas."""
    return [part.strip() for part in text.split(",") if part.strip()]


def wandb_options(settings: Settings) -> WandbOptions:
    """Returns the options of a command that logs to W&B only when it is given some `wandb` key."""
    given = {key: value for key, value in settings.items() if key.startswith("wandb.")}
    options: WandbOptions = build(given or {"wandb.mode": "disabled"}).wandb
    return options


def _slots(text: str) -> int:
    if not (text.isdecimal() and 2 <= int(text) <= 128):
        raise argparse.ArgumentTypeError("must be from 2 to 128")
    return int(text)


class Parser(argparse.ArgumentParser):
    """A command's own options, plus the keys of a config class under `prefix`, if it has one."""

    def __init__(
        self,
        command: str,
        description: str | None,
        keys: type | None = None,
        prefix: str | tuple[str, ...] = "",
    ) -> None:
        super().__init__(
            f"mvba {command}",
            usage=f"%(prog)s {_OPERANDS.get(command, '')}[options]",
            description=description,
            formatter_class=partial(
                argparse.HelpFormatter, width=_WIDTH, max_help_position=_MEANING_COLUMN
            ),
            allow_abbrev=False,
        )
        self.examples = [f"  mvba {command} {example}".rstrip() for example in _EXAMPLES[command]]
        self.keys = keys
        self.prefix = prefix

    @property
    def _trains(self) -> bool:
        return self.keys is not None and ARCHITECTURE in key_types(self.keys) and not self.prefix

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def format_help(self) -> str:
        """Returns one screen of help, with the keys that most people need."""
        lines = [super().format_help()]
        keys = self._documented_keys() if self.keys else []
        main_keys = [
            (key.removesuffix(".class_path"), default, about)
            for key, default, about in keys
            if key in _MAIN_KEYS and (self._trains or not key.startswith("model."))
        ]
        if main_keys:
            lines += [*_listing("the main config keys", main_keys), ""]
        lines += ["examples:", *self.examples]
        if keys:
            lines += ["", f"`{self.prog} --help all` lists every key."]
        return "\n".join(lines) + "\n"

    def print_all_help(self, architecture: str | None) -> NoReturn:
        lines = [super().format_help(), *_listing("config keys", self._documented_keys())]
        if architecture in ARCHITECTURES:
            arguments = documented_arguments(architecture)
            lines += ["", *_listing(f"arguments of the model {architecture}", arguments)]
        print("\n".join(lines))
        self.exit()

    def _documented_keys(self) -> list[DocumentedKey]:
        assert self.keys is not None
        return [row for row in documented_keys(self.keys) if row[0].startswith(self.prefix)]

    def add_config(self) -> None:
        self.add_argument(
            "--config",
            action="append",
            default=[],
            metavar="NAME|FILE",
            help="a shipped config or a YAML file; repeat it to combine several",
        )

    def add_model_source(self, is_optional: bool = False) -> None:
        about = (
            "a run folder, checkpoint or wandb://ENTITY/PROJECT/RUN; a shipped model, such as "
            "mvba-full or mvba-photos; a "
            "baseline, such as colour_regions; or a class of your own, as in mine.py:Net"
        )
        self.add_argument("model", nargs="?" if is_optional else None, metavar="MODEL", help=about)
        self.add_weights("the weights of a class that MODEL names")
        self.add_config()
        self.add_argument("--device", default="auto", help="auto, cpu, cuda or mps")
        about = "use this many slots in place of the model's own"
        self.add_argument("--model.slots", dest="slots", type=_slots, metavar="K", help=about)
        self.add_allow_imports()

    def add_weights(self, about: str) -> None:
        self.add_argument("--weights", type=path, metavar="FILE", help=about)
        about = "which model of a training checkpoint to take, such as teacher, student or ema"
        self.add_argument("--weights_key", "--weights-key", metavar="KEY", help=about)

    def add_allow_imports(self) -> None:
        self.add_argument(
            "--allow_imports",
            "--allow-imports",
            action="store_true",
            help="import the classes of your own that the checkpoint names",
        )

    def parse(self, argv: list[str]) -> tuple[argparse.Namespace, Settings]:
        """Returns the command's own options, and the config keys that were given."""
        own_options = {name for action in self._actions for name in action.option_strings}
        wants_all_help = any(pair in _ALL_HELP for pair in itertools.pairwise(argv))
        if wants_all_help and self.keys:
            self.print_all_help(self._named_architecture(argv))

        own_words = []
        keys_and_values = []
        words = iter(argv)
        for word in words:
            name, has_value, value = word.partition("=")
            if self.keys is None or not word.startswith("--") or name in own_options:
                own_words.append(word)
                continue
            key = name[2:].replace("-", "_")
            if not has_value:
                value = next(words, "--")
                if value.startswith("--"):
                    require_known(key, kind=self.keys)
                    raise InputError(f"{name} needs a value")
            keys_and_values.append((key, value))
        arguments = self.parse_args(own_words)
        settings = checked(keys_and_values, kind=self.keys or Config)
        for key in settings:
            require(key.startswith(self.prefix), f"{self.prog} does not take --{key}")
        return arguments, settings

    def _named_architecture(self, argv: list[str]) -> str | None:
        """Returns the model that a command which trains would build."""
        if self.keys is None or not self._trains:
            return None
        given, settings = self.parse([word for word in argv if word not in ("--help", "-h", "all")])
        layers = merged(read_settings(given.config, self.keys), settings)
        return str(layers.get(ARCHITECTURE, DEFAULT_ARCHITECTURE))


def _listing(title: str, keys: Iterable[DocumentedKey]) -> list[str]:
    lines = [f"{title}, with their defaults:"]
    for key, default, about in keys:
        option = f"  --{key} {default}"
        if not about:
            lines.append(option)
            continue

        first_indent = f"{option}  ".ljust(_MEANING_COLUMN)
        later_indent = " " * _MEANING_COLUMN
        if len(first_indent) > _WIDTH / 2:
            lines.append(option)
            first_indent = later_indent
        lines.append(
            textwrap.fill(
                about, _WIDTH, initial_indent=first_indent, subsequent_indent=later_indent
            )
        )
    return lines
