"""Argument parsing that the commands share."""

import argparse
import itertools
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from datamodules.utils.errors import InputError, require
from mvba.config.files import read_settings
from mvba.config.options import ARCHITECTURE, Config, Settings, WandbOptions, merged
from mvba.config.reading import (
    DocumentedKey,
    build,
    checked,
    documented_arguments,
    documented_keys,
    key_types,
    require_known,
)
from mvba.models.build import ARCHITECTURES, argument_parser
from mvba.models.options import DEFAULT_ARCHITECTURE

_ALL_HELP = (("--help", "all"), ("-h", "all"))
_MEANING_COLUMN = 32
_MAIN_KEYS = (
    *("seed", ARCHITECTURE, "model.variant", "model.slots", "postprocess"),
    *("data.root", "data.image_size", "data.batch_size", "optimizer.lr", "trainer.max_steps"),
    *("wandb.mode", "wandb.project", "study.arms", "study.metric", "tasks", "layers"),
)


def path(text: str) -> Path:
    return Path(text).expanduser()


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def wandb_options(settings: Settings) -> WandbOptions:
    """The options of a command that logs to W&B only when it is given some `wandb` key."""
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
        super().__init__(f"mvba {command}", description=description, allow_abbrev=False)
        self.keys = keys
        self.prefix = prefix

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def format_help(self) -> str:
        """One screen, with the keys that most people need."""
        text = super().format_help()
        if self.keys is None:
            return text
        main_keys = [row for row in self._documented_keys() if row[0] in _MAIN_KEYS]
        last_line = f"`{self.prog} --help all` lists every key.\n"
        return "\n".join([text, *_listing("the main config keys", main_keys), "", last_line])

    def print_all_help(self, architecture: str | None) -> NoReturn:
        lines = [super().format_help(), *_listing("config keys", self._documented_keys())]
        if architecture in ARCHITECTURES:
            arguments = documented_arguments(argument_parser(architecture), "experimental.")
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
            "a run folder or checkpoint; a shipped model, such as mvba-full or mvba-photos; a "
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
        """The model that a command which trains would build."""
        if not (self.keys and ARCHITECTURE in key_types(self.keys) and self.prefix == ""):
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
        lines.append(
            textwrap.fill(about, 100, initial_indent=first_indent, subsequent_indent=later_indent)
        )
    return lines
