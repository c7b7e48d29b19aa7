"""Paired statistics on run folders or CSV files: by image, and by seed."""

from argparse import Namespace

from datamodules.utils.errors import require
from datamodules.utils.tables import column_key
from mvba.cli.arguments import Parser, listed, path, wandb_options
from mvba.config.options import Config
from mvba.dotted import Settings
from mvba.loggers.wandb_run import WandbRun, new_run_id
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.out_folder import COMPARISON
from mvba.postprocess.options import NAMES
from mvba.storage.folder import locked
from mvba.study.ablation import in_paper_order
from mvba.study.options import Plan, planned_pairs


def _keys(text: str) -> list[str]:
    return [column_key(name) for name in listed(text)]


def _parse(argv: list[str]) -> tuple[Namespace, Settings]:
    parser = Parser("compare", __doc__, Config, prefix="wandb.")
    add = parser.add_argument
    about = "a run or its evaluation, a folder of runs, or a CSV file, which may have the columns "
    about += "`arm` and `seed`"
    add("inputs", type=path, nargs="+", metavar="RUN|CSV", help=about)
    add("--out", type=path, metavar="DIR", required=True)
    about = "the primary metric (default: the first of video_fg_ari, paper_mse, feature_mse, mse "
    about += "and fg_ari)"
    add("--metric", type=column_key, help=about)
    add("--table", type=_keys, metavar="NAMES", help="the metrics of the table for a paper")
    add("--contrasts", type=listed, metavar="A:B,...", help="the planned comparisons")
    add("--margin", type=float, default=5.0, help="a difference too small to matter, in %% (5)")
    about = "compare the scores with this post-processing, which all inputs must have had "
    about += "(default: the raw scores)"
    add("--postprocess", type=str.lower, choices=NAMES, help=about)
    about = "what the columns of CSV files mean"
    add("--columns", type=_keys, default=[], metavar="THEIRS=OURS,...", help=about)
    for side in ("lower", "higher"):
        add(f"--{side}_is_better", type=_keys, default=[], metavar="NAMES", help="your own metrics")
    given, settings = parser.parse(argv)
    require(0 < given.margin < float("inf"), "--margin must be above 0")
    require(not (given.out / "study.json").exists(), f"--out: {given.out} holds a study's tables")
    COMPARISON.check(given.out, given.inputs)
    return given, settings


def _column_mapping(entries: list[str], metrics: set[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for entry in entries:
        theirs, _, ours = entry.partition("=")
        require(ours in metrics, f"--columns: {entry!r} is not THEIRS=OURS for a known metric")
        require(ours not in mapping.values(), f"--columns: two columns are mapped to {ours}")
        mapping[theirs] = ours
    return mapping


def main(argv: list[str]) -> None:
    """Runs `mvba compare`."""
    given, settings = _parse(argv)
    lower_is_better = {*LOWER_IS_BETTER, *given.lower_is_better} - {*given.higher_is_better}
    metrics = lower_is_better | HIGHER_IS_BETTER | {*given.higher_is_better}
    mapping = _column_mapping(given.columns, metrics)

    from mvba.evaluation.wandb_media import log_comparison
    from mvba.study.analysis import analyse
    from mvba.study.arms import name_arms
    from mvba.study.postprocessing import with_same_postprocessing
    from mvba.study.results import save_comparison
    from mvba.study.scores import map_columns, read_inputs, require_same_images, with_runs_below

    inputs = read_inputs(with_runs_below(given.inputs), {*metrics, *mapping})
    require(
        len(inputs) > 1,
        "compare needs two or more run folders or CSV files, or a CSV file with an `arm` column",
    )
    postprocessing = with_same_postprocessing(inputs, given.postprocess)
    map_columns(inputs, mapping, given.metric)
    require_same_images(inputs)
    name_arms(inputs)
    arms = in_paper_order(list(dict.fromkeys(scores.arm for scores in inputs)))
    require(len(arms) > 1, f"{given.inputs[0]}: it has only the arm {arms[0]}")
    contrasts = planned_pairs(given.contrasts, arms)
    plan = Plan(arms, contrasts, given.metric, given.margin, lower_is_better, table=given.table)
    analysis = analyse(inputs, plan, postprocessing)
    require(
        len(analysis.comparisons),
        f"{' and '.join(arms[:2])} have no metric in common, on images or on two seeds they share",
    )
    with locked(given.out):
        save_comparison(given.out, analysis)
        options = wandb_options(settings)
        wandb_run = WandbRun(options, given.out, new_run_id(), {"arms": arms}, "compare")
        log_comparison(wandb_run, given.out, len(inputs))
        wandb_run.finish()
