"""The study folder: its config, the numbers of its cells, and how far each has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.support.errors import InputError, require, require_known_version
from datamodules.support.files import read_json, read_text, write_file, write_json
from mvba.config.effects import experiment_changes
from mvba.config.options import KEPT_KEYS, Settings, as_stored
from mvba.config.reading import read_settings, to_yaml
from mvba.run.folder import RunFolder, is_locked, lock_holder
from mvba.run.tracking import random_id
from mvba.study.design import Cell
from mvba.study.options import Plan, StudyConfig

STUDY_VERSION = 1


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "study.yaml"

    def exists(self) -> bool:
        return (self.path / "study.json").is_file() and self.config_file.is_file()

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / "cells" / cell.name)

    def log(self, cell: Cell, kind: str = "log") -> Path:
        """`log` is its output, `yaml` its config, and `failed` says why its last try failed."""
        return self.path / "logs" / f"{cell.name}.{kind}"

    def info(self) -> dict[str, Any]:
        if not (self.path / "study.json").exists():
            for name in ("run.json", "study.yaml", "comparisons.csv", "report.html"):
                require(
                    not (self.path / name).exists(),
                    f"--out: {self.path} is not a study's folder, and holds a {name}",
                )
            return {"cells": [], "wandb_id": random_id(), "analysis": None, "replanned": False}
        info = read_json(self.path / "study.json")
        require_known_version(info.get("format_version"), STUDY_VERSION, self.path / "study.json")
        return info

    def kept_settings(self) -> Settings:
        """What this study began with, where a default has changed since."""
        if not self.exists():
            return {}
        stored = read_settings(self.config_file, StudyConfig)
        stored = as_stored({"data.rules": 1} | stored)  # an arm may have a data.root of its own
        return {key: stored[key] for key in KEPT_KEYS}

    def number(self, cells: list[Cell]) -> list[str]:
        """A cell keeps its number for ever; new ones follow. Returns all names, by number."""
        names = list(dict.fromkeys([*self.info()["cells"], *(cell.name for cell in cells)]))
        numbers = {name: number for number, name in enumerate(names)}
        for cell in cells:
            cell.number = numbers[cell.name]
        return names

    def write(self, config: StudyConfig, cells: list[Cell], plan: Plan) -> None:
        """Call it with the folder locked."""
        info = self.info()
        analysis = [plan.metric, [list(pair) for pair in plan.contrasts], plan.margin]
        if info["analysis"] not in (None, analysis):
            info["replanned"] |= any(self.run(cell).finished() for cell in cells)
        info |= {"format_version": STUDY_VERSION, "cells": self.number(cells), "analysis": analysis}
        write_json(self.path / "study.json", info)
        write_file(self.config_file, to_yaml(config))

    def status(self, cell: Cell) -> tuple[str, str]:
        """new, running, cut off, finished, failed, diverged or changed; and the details."""
        run = self.run(cell)
        try:
            if run.exists() and (changes := experiment_changes(run.config(), cell.config)):
                return "changed", "; ".join(changes.values())
            if run.finished():
                return "finished", ""
        except InputError as error:
            return "failed", str(error)
        if is_locked(run.path):
            return "running", lock_holder(run.path)
        if self.log(cell, "failed").exists():
            cause = read_text(self.log(cell, "failed"), 2**20)
            return "diverged" if "training diverged" in cause else "failed", cause
        return "cut off" if run.exists() else "new", ""

    def require_unchanged(self, cells: list[Cell]) -> None:
        changed = [(cell, s[1]) for cell in cells if (s := self.status(cell))[0] == "changed"]
        if changed:
            raise InputError(
                f"{self.run(changed[0][0]).path} has another config ({len(changed)} cells do): "
                f"{changed[0][1]}; rename the arm, use another --out, or delete those cells"
            )
        seen: dict[str, object] = {}
        for cell in cells:
            data, run = cell.config.data, self.run(cell)
            if data.root and run.exists() and run.config().data.root != data.root:
                key = repr(data)
                seen[key] = seen.get(key) or _opened(cell)
                require(
                    run.holds(seen[key]),
                    f"data.root: {data.root} does not hold the scenes that {run.path} began with",
                )


def _opened(cell: Cell) -> object:
    from datamodules.readers import open_data  # rarely needed

    return open_data(Path(str(cell.config.data.root)), cell.config.data)
