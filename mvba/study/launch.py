"""Runs cells as `mvba train` processes, so that one's failure leaves the others alone."""

import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

from datamodules.support.cores import usable_cores
from datamodules.support.files import write_file
from mvba.config.options import Config
from mvba.config.reading import to_yaml
from mvba.console import say
from mvba.run.folder import lock_holder
from mvba.siblings import ROOT
from mvba.signals import Stopped, handling_stops
from mvba.study.checks import without_idle_stages
from mvba.study.design import Cell
from mvba.study.folder import StudyFolder


def run_cells(
    folder: StudyFolder, cells: list[Cell], jobs: int | None, minutes: float = math.inf
) -> None:
    """A cell that another process holds is waited for. A signal makes all cells save and stop,
    and so does the end of the `minutes`.
    """
    waiting = [cell for cell in cells if folder.status(cell)[0] != "finished"]
    running: dict[int, tuple[Cell, subprocess.Popen[bytes]]] = {}
    on_gpu = any(cell.config.trainer.accelerator in ("auto", "cuda") for cell in waiting)
    gpus = _gpus() if on_gpu and jobs != 1 and len(waiting) > 1 else {}
    jobs = jobs or side_by_side([cell.config for cell in waiting], list(gpus.values()))
    signals, deadline = list[int](), time.monotonic() + 60 * minutes

    awaited: set[int] = set()

    def stop(number: int) -> None:
        signals.append(number)
        for _, process in running.values():
            process.terminate()

    with handling_stops(stop):
        while running or (waiting and not signals):
            if time.monotonic() > deadline and not signals:
                stop(signal.SIGALRM)
            for cell in list(waiting):
                if signals or len(running) == jobs:
                    break
                if (state := folder.status(cell)[0]) == "running":
                    if cell.number not in awaited:
                        awaited.add(cell.number)
                        say(f"Cell {cell.number} waits: {lock_holder(folder.run(cell).path)}")
                    continue
                waiting.remove(cell)
                if state != "finished":
                    slot = min(set(range(jobs)) - running.keys())
                    running[slot] = cell, _start(folder, cell, jobs, slot, list(gpus))
                    if signals:  # it came while the process started
                        running[slot][1].terminate()
            time.sleep(0.1 if running else 1)
            for slot, (cell, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    if not signals and not _ended(folder, cell, process.returncode):
                        waiting.append(cell)
    if signals:
        raise Stopped(signals[0])


def side_by_side(configs: list[Config], memories: list[int]) -> int:
    """How many cells to run at once on GPUs with these many bytes.

    A small cell needs under 1 GB besides CUDA's own, and leaves its GPU idle while it starts and
    writes its report, so up to four share one. What a larger cell needs is unknown.
    """
    if not memories:
        return 1
    is_small = all(
        c.data.batch_size * c.model.slots * c.data.image_size**2 <= 16 * 8 * 64**2
        and not (c.model.backbone or c.model.own_stages())
        and c.trainer.devices == 1
        for c in configs
    )
    each = max(1, min(4, min(memories) // (4 * 2**30))) if is_small else 1
    devices = max(c.trainer.devices for c in configs)
    return max(1, min(len(configs), usable_cores(), each * len(memories) // devices))


def _gpus() -> dict[str, int]:
    """Each one's name in CUDA_VISIBLE_DEVICES, and its memory."""
    import torch  # slow to import

    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return {
        named[at] if named[0] else str(at): torch.cuda.get_device_properties(at).total_memory
        for at in range(torch.cuda.device_count())
    }


def _start(
    folder: StudyFolder, cell: Cell, jobs: int, slot: int, gpus: list[str]
) -> subprocess.Popen[bytes]:
    config, environment = without_idle_stages(cell.config), dict(os.environ)
    for name in ("WANDB_RUN_ID", "WANDB_NAME"):  # or all cells would be one W&B run
        environment.pop(name, None)
    # So that the cell runs this very code, installed or not.
    places = [str(ROOT), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, places))
    trainer = config.trainer
    if jobs > 1 and not trainer.threads:
        trainer = replace(trainer, threads=max(1, usable_cores() // jobs))
    if gpus:
        own = [gpus[(slot * trainer.devices + at) % len(gpus)] for at in range(trainer.devices)]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own))
    wandb = replace(config.wandb, group=wandb_group(folder, config.wandb.group), name=cell.name)
    write_file(folder.log(cell, "yaml"), to_yaml(replace(config, trainer=trainer, wandb=wandb)))
    folder.log(cell, "failed").unlink(missing_ok=True)
    command = [sys.executable, "-m", "mvba", "train", "--config", str(folder.log(cell, "yaml"))]
    say(f"Cell {cell.number} ({cell.name}) starts; its log is {folder.log(cell)}")
    with folder.log(cell).open("ab") as log:
        return subprocess.Popen(
            [*command, f"--out={folder.run(cell).path}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def wandb_group(folder: StudyFolder, given: str | None) -> str:
    return given or os.environ.get("WANDB_RUN_GROUP") or folder.path.resolve().name


def _ended(folder: StudyFolder, cell: Cell, status: int) -> bool:
    """Records how the cell ended. False if it only lost a race for its folder."""
    if status:
        lines = folder.log(cell).read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
        cause = (
            lines[-1].removeprefix("error: ")
            if lines and status > 0
            else f"killed by signal {-status}"
        )
        if "another process" in cause:
            return False
        write_file(folder.log(cell, "failed"), cause)
    say(f"Cell {cell.number} ({cell.name}) {': '.join(filter(None, folder.status(cell)))}")
    return True
