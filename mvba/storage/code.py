"""Tells whether a user's code has changed since a run used it. No code is imported or run."""

import ast
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from datamodules.utils.plugins import ComponentSpec, file_digest, file_of

_SUITE = Path(__file__).parents[2]
_OUR_PACKAGES = [_SUITE / name for name in ("mvba", "datamodules", "probing")]


def describe_sources(specs: Iterable[ComponentSpec]) -> list[dict[str, str]]:
    """What run.json keeps of each class that lies in a file."""
    sources = []
    for spec in specs:
        file = file_of(spec.kind)
        if file is None or "site-packages" in file.parts:
            continue
        home = Path(spec.home or Path.cwd())
        name = spec.kind.__qualname__.partition(".")[0]
        place = os.path.relpath(file, home) if file.is_relative_to(home) else str(file)
        digest = _class_digest(file, name, home)
        sources.append({"title": spec.title, "file": place, "name": name, "digest": digest})
    return sources


def edited_code(info: Mapping[str, Any]) -> dict[str, str]:
    """Takes a run.json. Returns the digest of each class that has changed, by its title."""
    edited = {}
    for source in info.get("sources", []):
        homes = [Path.cwd(), Path(info.get("home", "."))]
        home = next((home for home in homes if (home / source["file"]).is_file()), None)
        if home is not None:
            file = home / source["file"]
            digest = _class_digest(file, source["name"], home)
            if source["digest"] not in (digest, file_digest(file)):
                edited[source["title"]] = digest
    return edited


def _class_digest(file: Path, name: str, home: Path) -> str:
    """Of the statements that a class depends on, and of the user's files that those import.

    So another class can be added to the file, or the rest of a script can change.
    """
    text = file.read_text(errors="replace")
    statements = _needed_for(name, _parsed(text))
    parts = [ast.get_source_segment(text, node) or "" for node in statements]
    parts += [ast.unparse(x) for node in statements for x in getattr(node, "decorator_list", [])]

    imported: dict[Path, None] = {}
    waiting = list(_imported_files(statements, file, home))
    while waiting:
        other = waiting.pop()
        if other not in imported and other != file:
            imported[other] = None
            waiting += _imported_files(_parsed(other.read_text(errors="replace")), other, home)
    parts += map(file_digest, imported)
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]


def _parsed(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text.removeprefix("\ufeff")).body
    except (SyntaxError, ValueError):
        return []


def _needed_for(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that define `name`, and in turn each name that those use."""
    defined = [set(_names_defined_by(node)) for node in statements]
    names = {name, "*"}
    while True:
        needed = [node for node, own in zip(statements, defined, strict=True) if own & names]
        used = {x.id for node in needed for x in ast.walk(node) if isinstance(x, ast.Name)}
        if used <= names:
            return needed
        names |= used


def _names_defined_by(node: ast.AST) -> Iterator[str]:
    """`a.b = 1` and `a[0] = 1` count as defining `a`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from _names_defined_by(child)


def _imported_files(statements: list[ast.stmt], file: Path, home: Path) -> Iterator[Path]:
    """The files beside `file` or below `home` that these statements import."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        folders = [file.parent, home]
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module or ""
            modules = [package, *(f"{package}.{alias.name}" for alias in node.names)]
            folders = [file.absolute().parents[node.level - 1]] if node.level else folders
        else:
            continue

        for folder in folders:
            for path in (folder.joinpath(*module.split(".")) for module in modules):
                found = filter(Path.is_file, [Path(f"{path}.py"), path / "__init__.py"])
                yield from (x for x in found if not any(map(x.is_relative_to, _OUR_PACKAGES)))
