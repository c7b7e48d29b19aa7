"""Runs cells as `mvba train` processes, so that one's failure leaves the others alone."""

import math
import os
import signal
import sys
import time
from dataclasses import replace
from subprocess import DEVNULL, Popen
from typing import NamedTuple

from datamodules.utils.cores import usable_cores
from datamodules.utils.files import write_file
from mvba.config.architectures import custom_classes
from mvba.config.options import Config
from mvba.config.reading import to_yaml
from mvba.console import say
from mvba.import_fallback import ROOT
from mvba.runtime.signals import Diverged, Stopped, handling_stops
from mvba.storage.folder import FolderBusy
from mvba.study.design import Cell
from mvba.study.folder import BAD_ENDINGS, StudyFolder

GPU_BYTES_PER_CELL = 4 * 2**30
_MOST_CELLS_PER_GPU = 4
_SMALL_CELL = 16 * 8 * 64**2  # scenes x slots x pixels in a step


class _Running(NamedTuple):
    cell: Cell
    process: Popen[bytes]


def run_cells(
    folder: StudyFolder, cells: list[Cell], jobs: int | None, deadline: float = math.inf
) -> None:
    """Runs the cells that are not finished, and waits for any that another process holds.

    A signal makes all cells save and stop, and so does the `deadline`, by `time.monotonic`.
    """
    waiting = [cell for cell in cells if folder.status(cell)[0] != "finished"]
    may_use_gpu = any(cell.config.trainer.accelerator in ("auto", "cuda") for cell in waiting)
    gpus = _gpus() if may_use_gpu and jobs != 1 and len(waiting) > 1 else {}
    jobs = jobs or side_by_side([cell.config for cell in waiting], list(gpus.values()))
    running: dict[int, _Running] = {}  # by the number of the job, which decides the GPU
    announced: set[int] = set()
    signals: list[int] = []

    def stop(number: int) -> None:
        signals.append(number)
        for job in running.values():
            job.process.terminate()

    def start_if_free(cell: Cell) -> None:
        status, details = folder.status(cell)
        if status == "running":
            if cell.number not in announced:
                announced.add(cell.number)
                say(f"Cell {cell.number} waits: {details}")
            return
        waiting.remove(cell)
        if status != "finished":
            job = min(set(range(jobs)) - running.keys())
            running[job] = _Running(cell, _start(folder, cell, jobs, job, list(gpus)))
            if signals:  # it came while the process started
                running[job].process.terminate()

    with handling_stops(stop):
        while running or (waiting and not signals):
            if time.monotonic() > deadline and not signals:
                stop(signal.SIGALRM)
            for cell in list(waiting):
                if not signals and len(running) < jobs:
                    start_if_free(cell)
            time.sleep(0.1 if running else 1)
            for job, (cell, process) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[job]
                if process.returncode == FolderBusy.exit_status:  # it lost a race for its folder
                    waiting.append(cell)
                elif not signals:
                    _record_ending(folder, cell, process.returncode)
    if signals:
        raise Stopped(signals[0])


def side_by_side(configs: list[Config], memories: list[int]) -> int:
    """Returns how many cells to run at once on GPUs with these many bytes.

    A small cell leaves its GPU idle while it starts and writes its report, so up to four share one.
    What a larger cell needs is unknown.
    """
    if not memories:
        return 1
    per_gpu = 1
    if all(map(is_small, configs)):
        per_gpu = max(1, min(_MOST_CELLS_PER_GPU, min(memories) // GPU_BYTES_PER_CELL))
    devices = max(config.trainer.devices for config in configs)
    return max(1, min(len(configs), usable_cores(), per_gpu * len(memories) // devices))


def is_small(config: Config) -> bool:
    """Returns whether a cell is known to fit in `GPU_BYTES_PER_CELL`."""
    model = config.model
    if model.backbone or custom_classes(model) or not model.slots or config.trainer.devices > 1:
        return False
    return config.data.batch_size * model.slots * config.data.image_size**2 <= _SMALL_CELL


def _gpus() -> dict[str, int]:
    """Returns each GPU's memory, by its name in CUDA_VISIBLE_DEVICES."""
    import torch  # slow to import

    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return {
        named[index] if named[0] else str(index): torch.cuda.get_device_properties(
            index
        ).total_memory
        for index in range(torch.cuda.device_count())
    }


def _start(folder: StudyFolder, cell: Cell, jobs: int, job: int, gpus: list[str]) -> Popen[bytes]:
    config = cell.config
    if folder.run(cell).exists():  # it goes on as it began, and the report scores it again
        config = replace(config, postprocess=folder.run(cell).config().postprocess)
    environment = dict(os.environ)
    for name in ("WANDB_RUN_ID", "WANDB_NAME"):  # or all cells would be one W&B run
        environment.pop(name, None)
    # So that the cell runs this very code, installed or not.
    places = [str(ROOT), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, places))
    trainer = config.trainer
    if jobs > 1 and not trainer.threads:
        trainer = replace(trainer, threads=max(1, usable_cores() // jobs))
    if gpus:
        first = job * trainer.devices
        own = [gpus[number % len(gpus)] for number in range(first, first + trainer.devices)]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own))
    group = wandb_group(folder, config.wandb.group)
    wandb = replace(config.wandb, group=group, name=cell.name, arm=cell.title)
    write_file(folder.log(cell, "yaml"), to_yaml(replace(config, trainer=trainer, wandb=wandb)))
    for ending in BAD_ENDINGS:
        folder.log(cell, ending).unlink(missing_ok=True)
    command = [sys.executable, "-m", "mvba", "train", "--config", str(folder.log(cell, "yaml"))]
    say(f"Cell {cell.number} ({cell.name}) starts; its log is {folder.log(cell)}")
    with folder.log(cell).open("ab") as log:
        return Popen(
            [*command, f"--out={folder.run(cell).path}"],
            env=environment,
            stdin=DEVNULL,
            stdout=log,
            stderr=log,
        )


def wandb_group(folder: StudyFolder, given: str | None) -> str:
    """Returns the W&B group of a study's runs, which is by default its folder's name."""
    return given or os.environ.get("WANDB_RUN_GROUP") or folder.path.resolve().name


def _record_ending(folder: StudyFolder, cell: Cell, status: int) -> None:
    if status:
        lines = folder.log(cell).read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
        cause = f"killed by signal {-status}"
        if lines and status > 0:
            cause = lines[-1].removeprefix("error: ")
        ending = "diverged" if status == Diverged.exit_status else "failed"
        write_file(folder.log(cell, ending), cause)
    say(f"Cell {cell.number} ({cell.name}) {': '.join(filter(None, folder.status(cell)))}")
