"""Train arms x seeds, evaluate and compare them. Run it again to go on, or to add arms or seeds."""

import math
import shlex
import signal
import sys
from argparse import Namespace
from dataclasses import replace

import pandas as pd

from datamodules.utils.errors import InputError, require
from mvba.cli.arguments import Parser, path
from mvba.config.files import read_configs, read_settings
from mvba.config.reading import build, with_absolute_paths
from mvba.config.resolving import refuse
from mvba.console import say
from mvba.folder import locked
from mvba.loggers.wandb_run import WandbRun
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.signals import Stopped
from mvba.study.checks import try_custom_classes, unused_in_study
from mvba.study.design import Cell, arm_overrides, expand
from mvba.study.folder import StudyFolder
from mvba.study.launch import run_cells, wandb_group
from mvba.study.options import Plan, StudyConfig
from mvba.study.published import PaperResults, read_published, save_beside
from mvba.study.scores import read_scores, require_same_images

_PATIENCE = 600  # seconds; array jobs that start together take turns at the folder


def _parse(argv: list[str]) -> tuple[Namespace, StudyFolder, StudyConfig, list[Cell], Plan]:
    parser = Parser("study", __doc__, StudyConfig)
    parser.add_config()
    parser.add_argument("--out", type=path, default="runs/study", metavar="DIR", help="runs/study")
    parser.add_argument("--seeds", type=int, metavar="N", help="short for --study.seeds")
    about = "cells run side by side (default: 1 on a CPU, up to 4 on each GPU)"
    parser.add_argument("--jobs", type=int, metavar="N", help=about)
    about = "save and stop after this long; the same command goes on"
    parser.add_argument("--minutes", type=float, default=math.inf, metavar="M", help=about)
    about = "the folder of the paper's scores and losses, to set beside ours"
    parser.add_argument("--published", type=path, metavar="DIR", help=about)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--cell", type=int, metavar="N", help="run this cell alone, with no report")
    for name, about in (
        ("dry_run", "list the cells and write nothing"),
        ("status", "show how far each cell of an existing study is"),
        ("report_only", "compare the cells that are finished, and train nothing"),
    ):
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        mode.add_argument(*flags, action="store_true", help=about)
    given, overrides = parser.parse(argv)
    require(given.jobs is None or given.jobs > 0, "--jobs must be above 0")
    require(given.minutes > 0, "--minutes must be above 0")
    folder = StudyFolder(given.out)
    folder.info()
    require(
        folder.exists() or not (given.status or given.report_only),
        f"{given.out}: no study is there",
    )
    layers = read_configs(given.config, StudyConfig)
    if folder.exists() and not layers:
        layers = read_configs(folder.config_file, StudyConfig)
    overrides |= {} if given.seeds is None else {"study.seeds": given.seeds}
    values = [folder.kept_settings(), *(settings for _, settings in layers), overrides]
    config: StudyConfig = build(*values, kind=StudyConfig)
    with_absolute_paths(config)
    arms = arm_overrides(config).values()
    for key in overrides:
        is_void = key in config.study.axes or all(key in arm for arm in arms)
        require(not is_void, f"--{key} would have no effect: every arm sets it (see --study.arms)")
    cells, plan = expand(config)
    unused = list(unused_in_study(config, cells, plan, overrides, layers))
    if unused:
        # An earlier release let these run, and such a study must still open.
        refuse([text for text in unused if text not in _unused_as_stored(folder)])
        plan.notes = [f"{text}." for text in unused]
    return given, folder, config, cells, plan


def _unused_as_stored(folder: StudyFolder) -> list[str]:
    if not folder.exists():
        return []
    settings = read_settings(folder.config_file, StudyConfig)
    config = build(folder.kept_settings(), settings, kind=StudyConfig)
    return list(unused_in_study(config, *expand(config), settings, []))


def main(argv: list[str]) -> int:
    given, folder, config, cells, plan = _parse(argv)
    folder.number(cells)
    if given.dry_run or given.status:
        table = _status_table(folder, cells)
        say(table.to_string(index=False))
        counts = table["status"].value_counts().items()
        say("In all: " + ", ".join(f"{count} {state}" for state, count in counts))
        return int(given.status and table["status"].isin(["failed", "diverged", "changed"]).any())
    chosen = [cell for cell in cells if given.cell in (None, cell.number)]
    require(chosen, f"--cell: the study has no cell {given.cell}; --dry_run lists them")
    published = read_published(given.published) if given.published else None
    if not given.report_only:
        try_custom_classes([cell for cell in chosen if not folder.run(cell).exists()])
    with locked(folder.path, _PATIENCE):
        folder.require_unchanged(cells)
        folder.write(config, cells, plan)
    try:
        run_cells(folder, [] if given.report_only else chosen, given.jobs, given.minutes)
    except Stopped as stop:
        command = f"mvba study --out {shlex.quote(str(folder.path))}"
        if published:
            command += f" --published {shlex.quote(str(given.published))}"
        why = f"Stopped after {given.minutes:g} minutes." if stop.number == signal.SIGALRM else stop
        print(f"{why} Go on with: {command}", file=sys.stderr)
        return 128 + stop.number
    table = _status_table(folder, chosen)
    if given.cell is None:
        with locked(folder.path, _PATIENCE):
            _report(folder, config, cells, plan, table, published)
    unfinished = table[table["status"] != "finished"]
    if len(unfinished):
        cell, *_, state, cause = unfinished.iloc[0]
        state = f"{state}: {cause}" if cause else state
        count = f"{len(unfinished)} of {len(table)}"
        raise InputError(f"{count} cells did not finish; cell {cell} is {state}")
    return 0


def _status_table(folder: StudyFolder, cells: list[Cell]) -> pd.DataFrame:
    rows = [(cell.number, cell.arm, cell.config.seed, *folder.status(cell)) for cell in cells]
    table = pd.DataFrame(rows, columns=["cell", "arm", "seed", "status", "cause"])
    return table.sort_values("cell")


def _report(
    folder: StudyFolder,
    config: StudyConfig,
    cells: list[Cell],
    plan: Plan,
    status: pd.DataFrame,
    published: PaperResults | None,
) -> None:
    from mvba.evaluation.wandb_media import log_comparison
    from mvba.study.analysis import analyse
    from mvba.study.results import save_comparison  # matplotlib and scipy are slow to import
    from mvba.study.shifts import by_arm, scored_shifts

    numbers = set(status.loc[status["status"] == "finished", "cell"])
    finished = [cell for cell in cells if cell.number in numbers]
    metrics = LOWER_IS_BETTER | HIGHER_IS_BETTER
    inputs = [replace(read_scores(folder.run(c).path, metrics), arm=c.arm) for c in finished]
    runs = [(cell.arm, folder.run(cell).path) for cell in cells]
    beside = published and save_beside(folder.path, published, inputs, runs)
    if not inputs:
        return
    for arm in plan.arms:
        require_same_images([scores for scores in inputs if scores.arm == arm])
    analysis = analyse(inputs, plan)
    info = folder.info()
    if info["replanned"]:
        analysis.notes.append("The metric, contrasts or margin changed after the first results.")
    if left_out := len(info["cells"]) - len(cells):
        analysis.notes.append(f"{left_out} cells of earlier plans are not in this one.")
    if config.study.shifts:
        device = config.trainer.accelerator
        tables = [
            (
                cell.arm,
                scored_shifts(folder.run(cell), config.study.shifts, cell.config.data, device),
            )
            for cell in finished
        ]
        analysis.shifts = by_arm(tables)
    save_comparison(folder.path, analysis, status, beside)
    wandb = replace(config.wandb, group=wandb_group(folder, config.wandb.group), name="comparison")
    wandb_run = WandbRun(wandb, folder.path, info["wandb_id"], {"arms": plan.arms}, "compare")
    log_comparison(wandb_run, folder.path, len(inputs))
    wandb_run.finish()
