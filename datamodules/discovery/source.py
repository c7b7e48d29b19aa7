"""What a reader is given, and the record of what became of each file."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from datamodules.discovery.files import is_image
from datamodules.discovery.names import matcher, stem
from datamodules.options import DataOptions
from datamodules.utils.errors import InputError, require


class Doubt(InputError):
    """A reader is unsure, and a wrong guess would change a number."""


@dataclass
class Findings:
    """Records what a reader guessed, left out and warned of."""

    guesses: dict[str, str] = field(default_factory=dict)  # by the option that overrides each
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by file or array
    expected: set[str] = field(default_factory=set)  # the reasons that call for no warning
    metadata: dict[str, str] = field(default_factory=dict)  # what it gave, by file or array
    warnings: dict[str, str] = field(default_factory=dict)  # one of each kind
    doubts: dict[str, str] = field(
        default_factory=dict
    )  # of a draft, by the option that would settle each
    has_named_splits: bool = False  # by the data or the options, and not all held out by chance

    def forget_stated_splits(self, stated: Collection[str]) -> None:
        """Drops the guesses about splits that were stated.

        A split that a manifest or a Dataset gives is no guess, unless it became the test set.
        """
        for split in stated:
            if split != "val" or "test" in stated:
                self.guesses.pop(split, None)


@dataclass
class Source:
    """A folder, the files below it, and what the user said of them.

    Args:
        is_draft: Doubts are collected and not raised, so that a manifest of the best guesses can
            be written for the user to correct.
        settled: The options whose matter is not in doubt, though they are not set. A manifest
            settles which files are images and which are masks.
    """

    root: Path
    files: list[str]
    options: DataOptions
    is_draft: bool = False
    settled: set[str] = field(default_factory=set)
    found: Findings = field(default_factory=Findings)

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files))

    @cached_property
    def image_stems(self) -> set[str]:
        return set(map(stem, self.images))

    def chosen(self, option: str, among: Sequence[str]) -> list[str] | None:
        """Returns the files that an option names, or None if it is not set."""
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
        """Returns the path from the root.

        It may have been given whole, or from the working folder.
        """
        whole = Path(os.path.abspath(Path(pattern).expanduser()))
        root = os.path.abspath(self.root)
        is_from_root = not Path(pattern).is_absolute() and os.path.exists(self.root / pattern)
        if whole.is_relative_to(root) and not is_from_root:
            return whole.relative_to(root).as_posix()
        return pattern

    def guess(self, option: str, text: str) -> None:
        if not self._is_stated(option):
            self.found.guesses[option] = text

    def doubt(self, option: str, text: str) -> None:
        """Stops, unless the user has settled the matter. Then it is a warning.

        `text` says what is unclear, and how `option` settles it.
        """
        if self._is_stated(option) or option in self.settled:
            self.warn(f"doubt of {option}", text)
        elif self.is_draft:
            self.found.doubts.setdefault(option, text)
        else:
            raise Doubt(text + self._manifest_advice(option))

    def _is_stated(self, option: str) -> bool:
        return getattr(self.options, option) not in (None, "auto")

    def _manifest_advice(self, option: str) -> str:
        if option == "masks_on":  # a manifest has no such column
            return ""
        return (
            f". Or write a manifest with `mvba data --data.root {self.options.root} --out DIR`, "
            "correct DIR/manifest.csv, and pass that file as data.root"
        )

    def leave_out(self, names: Iterable[str], reason: str, is_expected: bool = False) -> None:
        """Records that these files are left out.

        The user is warned of what is left out, unless that is expected in this layout.
        """
        for name in names:
            self.found.left_out.setdefault(name, reason)
        if is_expected:
            self.found.expected.add(reason)

    def use_as_metadata(self, names: Iterable[str], purpose: str) -> None:
        self.found.metadata |= dict.fromkeys(names, purpose)

    def warn(self, kind: str, text: str) -> None:
        self.found.warnings.setdefault(kind, text)
