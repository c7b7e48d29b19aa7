"""What a reader is given, and the record of what became of each file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from datamodules.discovery.files import is_image
from datamodules.discovery.names import matcher, stem
from datamodules.options import NEWEST_RULES, DataOptions
from datamodules.utils.errors import require


@dataclass
class Findings:
    guesses: dict[str, str] = field(default_factory=dict)  # by the option that overrides each
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by file or array
    expected: set[str] = field(default_factory=set)  # the reasons that call for no warning
    metadata: dict[str, str] = field(default_factory=dict)  # what it gave, by file or array
    warnings: dict[str, str] = field(default_factory=dict)  # one of each kind
    has_named_splits: bool = False  # by the data or the options, and not all held out by chance


@dataclass
class Source:
    """A folder, the files below it, and what the user said of them."""

    root: Path
    files: list[str]
    options: DataOptions
    found: Findings = field(default_factory=Findings)

    @property
    def has_newest_rules(self) -> bool:
        """A run that began under older rules must keep the scenes and splits that it had."""
        return self.options.rules >= NEWEST_RULES

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self.files if is_image(name, self.has_newest_rules)]

    @cached_property
    def image_stems(self) -> set[str]:
        return set(map(stem, self.images))

    def chosen(self, option: str, among: Sequence[str]) -> list[str] | None:
        """Those of the files that an option names, or None if it is not set."""
        patterns = getattr(self.options, option)
        if patterns is None:
            return None
        for pattern in patterns:
            require(
                any(map(matcher([self.relative(pattern)]).match, among)),
                f"data.{option}: {pattern} matches no file of that kind below {self.root}",
            )
        return list(filter(matcher(map(self.relative, patterns)).match, among))

    def relative(self, pattern: str) -> str:
        """The path from the root. It may have been given whole, or from the working folder."""
        whole = Path(os.path.abspath(Path(pattern).expanduser()))
        root = os.path.abspath(self.root)
        is_from_root = not Path(pattern).is_absolute() and os.path.exists(self.root / pattern)
        if whole.is_relative_to(root) and not is_from_root:
            return whole.relative_to(root).as_posix()
        return pattern

    def guess(self, option: str, text: str) -> None:
        if getattr(self.options, option) in (None, "auto"):
            self.found.guesses[option] = text

    def leave_out(self, names: Iterable[str], reason: str, is_expected: bool = False) -> None:
        """The user is warned of what is left out, unless that is expected in this layout."""
        for name in names:
            self.found.left_out.setdefault(name, reason)
        if is_expected:
            self.found.expected.add(reason)

    def use_as_metadata(self, names: Iterable[str], purpose: str) -> None:
        self.found.metadata |= dict.fromkeys(names, purpose)

    def warn(self, kind: str, text: str) -> None:
        self.found.warnings.setdefault(kind, text)
