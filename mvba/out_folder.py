"""Writes a command's results into a folder, and never replaces a file that it did not write.

A hidden file there has a digest of each file that the command wrote. Results are made in a draft
folder, and take the place of the earlier ones only when all are whole.
"""

import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_json, write_json
from mvba.migrate.results import is_without_digests

Digests = dict[str, list[str]]
"""By the file's name. While results are being replaced, a file may have either of two."""


@dataclass(frozen=True)
class Results:
    """One command's kind of results.

    Args:
        patterns: Its files. Any other file that matches is in the way, since it would be replaced
            or pass for a result.
        last: The file that vouches for the others. It is removed first, and comes back last.
    """

    kind: str
    patterns: tuple[str, ...]
    last: str = "report.html"

    def check(self, out: Path, inputs: Iterable[Path | None] = ()) -> None:
        """Refuses, before any work, a folder that cannot take these results."""
        require_writable(out)
        present = self._present(out)
        targets = {(out / name).resolve() for name in present}
        for source in filter(None, inputs):
            require(source.resolve() not in targets, f"--out: the results would replace {source}")
        if not self._is_older(out):
            self._require_ours(out, present)

    @contextmanager
    def writing(self, out: Path, keeps: Callable[[str], bool] | None = None) -> Iterator[Path]:
        """Yields the draft folder to write to. Call it with `out` locked.

        `keeps` says which of the earlier files stay, if they are not replaced. By default none do.
        """
        draft = out / f".{self.kind}.partial"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            yield draft
            self._move_in(draft, out, keeps)
        except OSError as error:
            raise InputError(f"{out}: cannot write there ({first_line(error)})") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _move_in(self, draft: Path, out: Path, keeps: Callable[[str], bool] | None) -> None:
        files = (path for path in draft.rglob("*") if path.is_file())
        new = {path.relative_to(draft).as_posix(): [_digest(path)] for path in files}
        old = self._digests(out)
        kept = {name: digests for name, digests in old.items() if keeps and keeps(name)}
        stale = {*old, *([] if keeps else self._present(out))} - new.keys() - kept.keys()
        displaced = sorted(name for name in {*new, *stale} if os.path.lexists(out / name))
        if self._is_older(out):
            _set_aside(out, displaced)
        else:
            self._require_ours(out, displaced)

        either = {name: [*old.get(name, []), *new.get(name, [])] for name in old | new}
        write_json(self._digest_file(out), either)
        for name in [self.last] * (self.last in new) + sorted(stale):
            (out / name).unlink(missing_ok=True)
        for name in sorted(new, key=lambda name: name == self.last):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft / name, out / name)
        write_json(self._digest_file(out), kept | new)

    def _present(self, out: Path) -> list[str]:
        paths = (path for pattern in self.patterns for path in out.glob(pattern))
        return sorted({path.relative_to(out).as_posix() for path in paths})

    def _require_ours(self, out: Path, names: list[str]) -> None:
        digests = self._digests(out)
        for name in names:
            path = out / name
            if not (path.is_file() and _digest(path) in digests.get(name, [])):
                cause = "was edited" if name in digests else "is no result of this command"
                advice = "move it, or choose another folder"
                raise InputError(f"--out: {path} {cause}, and would be replaced; {advice}")

    def _digest_file(self, out: Path) -> Path:
        return out / f".{self.kind}.json"

    def _digests(self, out: Path) -> Digests:
        """Returns the digests of the files that we wrote.

        A name that leads out of the folder cannot be one that we wrote.
        """
        file = self._digest_file(out)
        digests = read_json(file, limit=2**30) if file.exists() else {}
        return {
            x: own for x, own in digests.items() if ".." not in Path(x).parts and not Path(x).anchor
        }

    def _is_older(self, out: Path) -> bool:
        return not self._digest_file(out).exists() and is_without_digests(self.kind, out)


def require_writable(out: Path) -> None:
    """Raises if `--out` cannot be created or written to."""
    nearest = next(place for place in (out, *out.absolute().parents) if place.exists())
    require(nearest.is_dir(), f"--out: {nearest} is a file, not a folder")
    require(os.access(nearest, os.W_OK), f"--out: cannot write to {nearest}")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _set_aside(out: Path, names: list[str]) -> None:
    """Moves older results into a folder of their own.

    Without digests, they cannot be told from a user's files of the same names.
    """
    places = (out / f"earlier-results-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(out / name, aside / name)


EVALUATION = Results(
    "evaluation",
    (
        *("meta.json", "summary.json", "report.html", "examples.npz", "per_image.csv"),
        *("per_clip.csv", "floors.csv", "floors_raw.csv", "history.csv", "shifts.csv"),
        "left_out.csv",
    ),
    last="meta.json",
)
COMPARISON = Results(
    "comparison",
    (
        *("comparisons.csv", "summary.csv", "seeds.csv", "cost.csv", "cells.csv", "shifts.csv"),
        *("baselines.csv", "results.md", "report.html", "latex/table1.tex", "latex/results.tex"),
        *("latex/contrasts.tex", "latex/by_image_*.tex", "search.csv", "synergy.csv"),
    ),
)
PUBLISHED = Results("published", ("published.csv", "published_loss.csv"))
DATA = Results(
    "data",
    (
        *("manifest.csv", "summary.csv", "guesses.csv", "left_out.csv", "files.csv"),
        *("contact_sheet.png", "report.html"),
    ),
)
PREDICTION = Results("prediction", ("files.csv", "report.html"))
