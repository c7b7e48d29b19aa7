"""Train arms x seeds, evaluate and compare them. Run it again to go on, or to add arms or seeds."""

import math
import shlex
import signal
import sys
import time
from argparse import Namespace
from dataclasses import replace

import pandas as pd

from datamodules.utils.errors import InputError, require
from mvba.cli.arguments import Parser, path
from mvba.config.files import read_configs
from mvba.config.imports import require_trusted
from mvba.config.options import settings_of
from mvba.config.reading import build, with_absolute_paths
from mvba.config.resolving import refuse_unused
from mvba.console import say
from mvba.loggers.wandb_run import WandbRun
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.out_folder import COMPARISON
from mvba.runtime.signals import Stopped
from mvba.storage.fine_tuning import inherited_settings, model_settings
from mvba.storage.folder import locked
from mvba.study.checks import check_arms, check_search, refuse_overridden, try_models
from mvba.study.design import Cell, expand
from mvba.study.folder import StudyFolder
from mvba.study.launch import run_cells, wandb_group
from mvba.study.options import Plan, StudyConfig
from mvba.study.postprocessing import as_scored
from mvba.study.published import PaperResults, read_published, save_beside
from mvba.study.rescoring import evaluations_on_same_images, shifts_for
from mvba.study.scores import read_scores, require_same_images
from mvba.study.search import Search, choose

_PATIENCE = 600  # seconds; array jobs that start together take turns at the folder


def _parse(argv: list[str]) -> tuple[Namespace, StudyFolder, StudyConfig, list[Cell], Plan]:
    parser = Parser("study", __doc__, StudyConfig)
    parser.add_config()
    about = "the study's folder (default: runs/study)"
    parser.add_argument("--out", type=path, default="runs/study", metavar="DIR", help=about)
    parser.add_argument("--seeds", type=int, metavar="N", help="short for --study.seeds")
    about = "cells run side by side (default: 1 on a CPU, up to 4 on each GPU)"
    parser.add_argument("--jobs", type=int, metavar="N", help=about)
    about = "save and stop after this long; the same command goes on"
    parser.add_argument("--minutes", type=float, default=math.inf, metavar="M", help=about)
    about = "the folder of the paper's scores and losses, to set beside ours"
    parser.add_argument("--published", type=path, metavar="DIR", help=about)
    parser.add_allow_imports()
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
    files = read_configs(given.config, StudyConfig)
    stored = folder.config() if folder.exists() else None
    first_layer = settings_of(stored) if stored and not files else folder.kept_settings()
    overrides |= {} if given.seeds is None else {"study.seeds": given.seeds}
    layers = [first_layer, *(file.settings for file in files), overrides]
    if stored:
        inherited = model_settings(stored) if stored.trainer.init_from else {}
    else:
        inherited = inherited_settings(layers)
    config: StudyConfig = build(inherited, *layers, kind=StudyConfig)
    with_absolute_paths(config)
    if inherited and not (stored or given.allow_imports):
        require_trusted(config, config.trainer.init_from, layers)

    cells, plan = expand(config)
    refuse_overridden(config, overrides)
    check_search(config, cells)
    arms = {cell.title: cell.config for cell in cells}
    refuse_unused(list(arms.values()), overrides, files, start=stored)
    check_arms(config, cells, plan, begun=folder.info()["cells"])
    given.keys = list(overrides)
    return given, folder, config, cells, plan


def main(argv: list[str]) -> int:
    """Runs `mvba study`, and returns its exit status."""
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
    if given.cell is None:
        COMPARISON.check(folder.path)
    if not given.report_only:
        try_models(
            [cell for cell in chosen if not folder.run(cell).exists()],
            given.keys if given.cell is None else (),
        )
    with locked(folder.path, _PATIENCE):
        folder.require_unchanged(cells)
        folder.write(config, cells, plan)
    deadline = time.monotonic() + 60 * given.minutes
    search = None
    try:
        run_cells(folder, [] if given.report_only else chosen, given.jobs, deadline)
        if config.study.search and given.cell is None:
            search = choose(folder, cells, plan)
            say(f"Search:\n{search.table.to_string(index=False, na_rep='')}")
            run_cells(folder, search.winners, given.jobs, deadline)
            chosen = [*search.winners, *search.undecided]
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
            _report(folder, config, cells, plan, table, search, published)
    unfinished = table[table["status"] != "finished"]
    if len(unfinished):
        cell, *_, state, cause = unfinished.iloc[0]
        state = f"{state}: {cause}" if cause else state
        count = f"{len(unfinished)} of {len(table)}"
        raise InputError(f"{count} cells did not finish; cell {cell} is {state}")
    return 0


def _status_table(folder: StudyFolder, cells: list[Cell]) -> pd.DataFrame:
    rows = [(cell.number, cell.title, cell.config.seed, *folder.status(cell)) for cell in cells]
    table = pd.DataFrame(rows, columns=["cell", "arm", "seed", "status", "cause"])
    return table.sort_values("cell")


def _report(
    folder: StudyFolder,
    config: StudyConfig,
    cells: list[Cell],
    plan: Plan,
    status: pd.DataFrame,
    search: Search | None,
    published: PaperResults | None,
) -> None:
    from mvba.evaluation.wandb_media import log_comparison
    from mvba.study.analysis import analyse
    from mvba.study.results import save_comparison  # matplotlib and scipy are slow to import
    from mvba.study.shifts import by_arm

    numbers = set(status.loc[status["status"] == "finished", "cell"])
    compared = search.winners if search else cells
    finished = [cell for cell in compared if cell.number in numbers]
    metrics = LOWER_IS_BETTER | HIGHER_IS_BETTER
    evaluations = evaluations_on_same_images([(folder.run(x), x.config) for x in finished])
    inputs = [
        replace(read_scores(evaluation, metrics), arm=cell.arm)
        for cell, evaluation in zip(finished, evaluations, strict=True)
    ]
    runs = [(cell.arm, folder.run(cell).path) for cell in compared]
    beside = published and save_beside(folder.path, published, inputs, runs)
    if not inputs:
        return
    for arm in plan.arms:
        require_same_images([scores for scores in inputs if scores.arm == arm])
    analysis = analyse(inputs, plan, as_scored(inputs))
    if search:
        analysis.search = search.table
        analysis.notes += search.notes
    info = folder.info()
    if info["replanned"]:
        analysis.notes.append("The metric, contrasts or margin changed after the first results.")
    if left_out := len(info["cells"]) - len(cells):
        analysis.notes.append(f"{left_out} cells of earlier plans are not in this one.")
    if shifts := config.study.shifts:
        tables = [(c.arm, shifts_for(folder.run(c), c.config, shifts)) for c in finished]
        analysis.shifts = by_arm(tables)
    save_comparison(folder.path, analysis, status, beside)
    wandb = replace(config.wandb, group=wandb_group(folder, config.wandb.group), name="comparison")
    wandb_run = WandbRun(wandb, folder.path, info["wandb_id"], {"arms": plan.arms}, "compare")
    log_comparison(wandb_run, folder.path, len(inputs))
    wandb_run.finish()
