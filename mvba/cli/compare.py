"""Paired statistics on run folders or per-image CSV files: by image, and by seed."""

from datamodules.support.errors import require
from datamodules.support.tables import column_key
from mvba.cli.arguments import Parser, listed, path, wandb_options
from mvba.config.options import Config
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.run.folder import check_out, locked
from mvba.run.tracking import Tracker, new_run_id
from mvba.study.options import Plan, in_paper_order, planned_pairs


def _keys(text: str) -> list[str]:
    return list(map(column_key, listed(text)))


def main(argv: list[str]) -> None:
    parser = Parser("compare", __doc__, Config, prefix="wandb.")
    add = parser.add_argument
    add("inputs", type=path, nargs="+", metavar="RUN|CSV")
    add("--out", type=path, metavar="DIR", required=True)
    add("--metric", type=column_key, help="the primary metric (default: paper_mse, or mse)")
    add("--table", type=_keys, metavar="NAMES", help="the metrics of the table for a paper")
    add("--contrasts", type=listed, metavar="A:B,...", help="the planned comparisons")
    add("--margin", type=float, default=5.0, help="a difference too small to matter, in %% (5)")
    add(
        "--columns", type=_keys, default=[], metavar="THEIRS=OURS,...", help="what CSV columns mean"
    )
    for side in ("lower", "higher"):
        add(f"--{side}_is_better", type=_keys, default=[], metavar="NAMES", help="your own metrics")
    given, settings = parser.parse(argv)
    require(len(given.inputs) > 1, "compare needs two or more run folders or CSV files")
    require(0 < given.margin < float("inf"), "--margin must be above 0")
    require(not (given.out / "study.json").exists(), f"--out: {given.out} holds a study's tables")
    tables = ["comparisons.csv", "summary.csv", "seeds.csv", "cost.csv"]
    check_out(given.out, given.inputs, tables)
    lower = {*LOWER_IS_BETTER, *given.lower_is_better} - {*given.higher_is_better}
    known, mapping = lower | HIGHER_IS_BETTER | {*given.higher_is_better}, dict[str, str]()
    for entry in given.columns:
        theirs, _, ours = entry.partition("=")
        require(ours in known, f"--columns: {entry!r} is not THEIRS=OURS for a known metric")
        require(ours not in mapping.values(), f"--columns: two columns are mapped to {ours}")
        mapping[theirs] = ours

    from mvba.run.showing import show_comparison
    from mvba.study.analysis import analyse
    from mvba.study.results import save_comparison
    from mvba.study.scores import (
        map_columns,
        name_arms,
        pair_by_one_key,
        read_scores,
        require_same_images,
    )

    inputs = [read_scores(source, {*known, *mapping}) for source in given.inputs]
    pair_by_one_key(inputs, {*known, *mapping})
    map_columns(inputs, mapping)
    require_same_images(inputs)
    name_arms(inputs)
    arms = in_paper_order(list(dict.fromkeys(scores.arm for scores in inputs)))
    plan = Plan(arms, planned_pairs(given.contrasts, arms), given.metric, given.margin, lower)
    plan.table = given.table
    analysis = analyse(inputs, plan)
    require(len(analysis.comparisons), f"{' and '.join(arms[:2])} have no metric in common")
    with locked(given.out):
        save_comparison(given.out, analysis)
        tracker = Tracker(
            wandb_options(settings), given.out, new_run_id(), {"arms": arms}, "compare"
        )
        show_comparison(tracker, given.out, len(inputs))
        tracker.finish()
