"""The study folder: its config, the numbers of its cells, and how far each has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.utils.errors import InputError, require, require_known_version
from datamodules.utils.files import read_json, read_text, write_json
from mvba.config.effects import training_changes
from mvba.config.files import read_configs
from mvba.config.options import settings_of
from mvba.config.reading import build
from mvba.dotted import Settings
from mvba.loggers.wandb_run import random_id
from mvba.migrate.configs import as_stored, kept_settings
from mvba.migrate.results import upgraded_info
from mvba.storage.code import edited_code
from mvba.storage.folder import RunFolder, is_locked, lock_holder, write_config
from mvba.study.design import Cell
from mvba.study.options import Plan, StudyConfig

STUDY_VERSION = 3
BAD_ENDINGS = ("failed", "diverged")


@dataclass(frozen=True)
class StudyFolder:
    """Names, reads and writes the files of one study."""

    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "study.yaml"

    def exists(self) -> bool:
        return (self.path / "study.json").is_file() and self.config_file.is_file()

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / "cells" / cell.name)

    def log(self, cell: Cell, kind: str = "log") -> Path:
        """Returns a file of a cell: `log` is its output and `yaml` its config.

        `failed` or `diverged` says why it ended.
        """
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
        return upgraded_info(info)

    def config(self) -> StudyConfig:
        files = read_configs(self.config_file, StudyConfig, upgrade=as_stored)
        config: StudyConfig = build(*(file.settings for file in files), kind=StudyConfig)
        return config

    def kept_settings(self) -> Settings:
        """Returns what this study began with, where a default has changed since."""
        return kept_settings(settings_of(self.config()), self.info()) if self.exists() else {}

    def number(self, cells: list[Cell]) -> list[str]:
        """Numbers the cells, and returns all names by number.

        A cell keeps its number for ever, and new ones follow.
        """
        names = list(dict.fromkeys([*self.info()["cells"], *(cell.name for cell in cells)]))
        numbers = {name: number for number, name in enumerate(names)}
        for cell in cells:
            cell.number = numbers[cell.name]
        return names

    def write(self, config: StudyConfig, cells: list[Cell], plan: Plan) -> None:
        """Saves the study's config and plan. Call it with the folder locked."""
        info = self.info()
        analysis = [plan.metric, [list(pair) for pair in plan.contrasts], plan.margin]
        if info["analysis"] not in (None, analysis):
            info["replanned"] |= any(self.run(cell).finished("test") for cell in cells)
        info.setdefault("first_format_version", STUDY_VERSION)
        info |= {"format_version": STUDY_VERSION, "cells": self.number(cells), "analysis": analysis}
        write_json(self.path / "study.json", info)
        write_config(self.config_file, config)

    def status(self, cell: Cell) -> tuple[str, str]:
        """Returns new, running, cut off, finished, failed, diverged or changed, and the details."""
        run = self.run(cell)
        try:
            if run.exists() and (changes := training_changes(run.config(), cell.config)):
                return "changed", "; ".join(changes.values())
            is_finished = run.finished(cell.config.trainer.evaluate_on)
            if is_finished and (edited := edited_code(run.info())):
                return "changed", f"the code of {', '.join(edited)} has changed since it finished"
            if is_finished:
                return "finished", ""
        except InputError as error:
            return "failed", str(error)
        if is_locked(run.path):
            return "running", lock_holder(run.path)
        for ending in BAD_ENDINGS:
            if self.log(cell, ending).exists():
                return ending, read_text(self.log(cell, ending), 2**20)
        return "cut off" if run.exists() else "new", ""

    def require_unchanged(self, cells: list[Cell]) -> None:
        statuses = [(cell, *self.status(cell)) for cell in cells]
        changed = [(cell, details) for cell, status, details in statuses if status == "changed"]
        if changed:
            cell, details = changed[0]
            raise InputError(
                f"{self.run(cell).path} has another config or code ({len(changed)} cells do): "
                f"{details}; rename the arm, use another --out, or delete those cells"
            )
        self._require_same_data(cells)

    def _require_same_data(self, cells: list[Cell]) -> None:
        """Raises unless the data is still what the cells began with. It may have moved."""
        checked = set()
        for cell in cells:
            data = cell.config.data
            run = self.run(cell)
            if data.is_synthetic or not run.exists():
                continue
            is_removed = (
                data.root and run.config().data.root == data.root and not Path(data.root).exists()
            )
            if (
                not is_removed
                and (key := (repr(data), run.info()["data_fingerprint"])) not in checked
            ):
                from mvba.storage.run_data import require_kept_data  # rarely needed

                require_kept_data(run, data, run.path)
                checked.add(key)
