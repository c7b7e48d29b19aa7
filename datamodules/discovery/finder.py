"""Finds the files that an annotation file or a list names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence

from datamodules.discovery.names import MASK_WORDS, folder_of, is_plain, named_split, words
from datamodules.sample import Split
from datamodules.utils.errors import InputError, require


class Finder:
    """An exact path always wins. Else a name may lack its first folders or differ in letter case,
    or all names may start with the folders of another machine. It never takes another folder's.
    """

    def __init__(self, files: Iterable[str], root: object) -> None:
        self.files = set(files)
        self.root = root
        self._by_end = defaultdict(list)
        for name in sorted(self.files):
            parts = name.lower().split("/")
            for first in range(len(parts)):
                self._by_end["/".join(parts[first:])].append(name)

    def find_all(self, given: Sequence[str], listing: str, split: Split | None) -> list[str]:
        """Returns the files for the names in `listing`, which is a path from the root."""
        wanted = [posixpath.normpath(name.replace("\\", "/")).split("/") for name in given]
        foreign = posixpath.commonprefix([parts[:-1] for parts in wanted] or [[]])  # type: ignore[arg-type]
        dropped = next(
            (
                count
                for count in range(len(foreign) + 1)
                if any(self._options("/".join(p[count:]), listing, count > 0) for p in wanted[:20])
            ),
            0,
        )
        return [
            self._one(
                name, self._options("/".join(parts[dropped:]), listing, dropped > 0), listing, split
            )
            for name, parts in zip(given, wanted, strict=True)
        ]

    def _options(self, path: str, listing: str, was_cut: bool) -> list[str]:
        home = folder_of(listing)
        for base in (home, f"{home}/images", ""):
            if (exact := posixpath.normpath(f"{base}/{path}".lstrip("/"))) in self.files:
                return [exact]
        matches = self._by_end.get(path.lower(), [])
        if was_cut:  # camB/1.png may be images/1.png, but not camA/1.png
            matches = [
                n for n in matches if all(map(is_plain, n.split("/")[: -path.count("/") - 1]))
            ]
        return matches

    def _one(self, name: str, matches: list[str], listing: str, split: Split | None) -> str:
        if len(matches) > 1:
            matches = [n for n in matches if named_split(n.split("/")[:-1]) == split] or matches
            matches = [n for n in matches if not MASK_WORDS & set(words(folder_of(n)))] or matches
        if not matches:
            raise InputError(f"{self.root}/{listing}: names {name}, which is not under {self.root}")
        require(
            len(matches) == 1,
            f"{self.root}/{listing}: {name} could be {' or '.join(matches[:2])}; set data.images",
        )
        return matches[0]
