"""The Lightning logger of a run: metrics.csv is the record, and W&B gets a copy."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger

from datamodules.utils.errors import InputError, first_line
from datamodules.utils.files import write_file
from mvba.loggers.wandb_run import WandbRun


class RunLogger(Logger):
    """Keeps one row for each logged step.

    The rows travel in every checkpoint, and a resume writes the file anew from them. So steps that
    are run twice are listed once. `log_image` and `log_table` are as on a WandbLogger.
    On ranks other than 0, `path` and `wandb_run` are None. `clock` gives the step, since the one
    that Lightning passes lags by one.
    """

    name = "callbacks"  # the folder below the run's into which a user's ModelCheckpoint writes
    version = ""

    def __init__(
        self, path: Path | None, wandb_run: WandbRun | None, clock: Callable[[], int]
    ) -> None:
        self.path = path
        self.wandb_run = wandb_run
        self.rows: list[dict[str, float]] = []
        self._columns = {"step": None}
        self._written = 0
        self.clock = clock

    def restore(self, rows: list[dict[str, float]]) -> None:
        """Takes the rows of the checkpoint that a run goes on from."""
        self.rows = rows

    def end_training(self, sends_test_scores: bool) -> None:
        """Completes metrics.csv. What is logged later goes to W&B alone, if anywhere."""
        self.write()
        self.path = None
        self.wandb_run = self.wandb_run if sends_test_scores else None

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing: the settings are in config.yaml, and W&B was started with them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = self.clock()
        values = {key: float(value) for key, value in metrics.items() if key != "epoch"}
        if not values:
            return
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        elif self._written == len(self.rows):  # the file has this row already
            self._written = 0
            self._columns = {"step": None}
        self.rows[-1] |= values
        if self.wandb_run:
            self.wandb_run.log(values, step)

    def log_image(
        self, key: str, images: list[Any], step: int | None = None, **options: list[Any]
    ) -> None:
        def make(wandb: Any) -> list[Any]:
            return [
                wandb.Image(image, **{name: values[index] for name, values in options.items()})
                for index, image in enumerate(images)
            ]

        if self.wandb_run:
            self.wandb_run.log_made(key, make, step or 0)

    def log_histogram(self, key: str, values: Any, step: int) -> None:
        """Logs a histogram to W&B.

        The bins are ours, since W&B finds none for values that are nearly alike.
        """
        if self.wandb_run:
            counts = np.histogram(np.asarray(values, np.float64), 60)
            self.wandb_run.log_made(key, lambda wandb: wandb.Histogram(np_histogram=counts), step)

    def log_table(self, key: str, dataframe: Any, step: int | None = None) -> None:
        if self.wandb_run:
            self.wandb_run.log_table(key, dataframe, step or 0)

    def write(self) -> None:
        """Brings metrics.csv up to date."""
        fresh = self.rows[self._written :]
        if self.path is None or not fresh:
            return
        columns = self._columns | {key: None for row in fresh for key in row}
        if columns != self._columns:
            self._columns = columns
            write_file(self.path, self._lines([{key: key for key in columns}, *self.rows]))
        else:
            try:
                with self.path.open("a", newline="", encoding="utf-8") as file:
                    file.write(self._lines(fresh))
            except OSError as error:
                raise InputError(f"{self.path}: cannot write it ({first_line(error)})") from error
        self._written = len(self.rows)

    def _lines(self, rows: Iterable[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, list(self._columns), lineterminator="\n").writerows(rows)
        return text.getvalue()
