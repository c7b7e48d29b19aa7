"""Score a run's last checkpoint, or a checkpoint file, and write a report."""

from datamodules.support.errors import require
from mvba.cli.arguments import Parser, listed, path, wandb_options
from mvba.config.options import Config
from mvba.config.resolving import resolve
from mvba.config.shifts import SHIFTS, shifted
from mvba.console import say
from mvba.run.folder import read_evaluation_meta
from mvba.run.tracking import Tracker, new_run_id


def main(argv: list[str]) -> None:
    parser = Parser("evaluate", __doc__, Config, prefix=("data.", "wandb."))
    parser.add_model_source()
    parser.add_argument("--out", type=path, metavar="DIR", help="default: inside the run folder")
    parser.add_argument("--alpha", type=float, help="score with this α in place of the model's own")
    about = f"also score these, and the drop under each: all, or some of {', '.join(SHIFTS)}"
    parser.add_argument("--shifts", type=listed, default=[], metavar="NAMES", help=about)
    given, settings = parser.parse(argv)
    require(given.alpha is None or 0 < given.alpha <= 3, "--alpha must be above 0 and at most 3")
    overrides = {key: value for key, value in settings.items() if key.startswith("data.")}

    from mvba.run.rescoring import Rescoring
    from mvba.run.shifts import drops, score_shifts
    from mvba.run.showing import show_evaluation

    model = Rescoring(given.run, given.device, given.allow_imports, given.alpha)
    if given.shifts:  # refused before any work
        shifted(given.shifts, resolve(overrides, start=model.trained).data, "--shifts")
    out, table = model.evaluate(overrides, given.slots, given.out), None
    if given.shifts:
        table = score_shifts(model, given.shifts, overrides, given.slots, out)
        shown = drops(table, ["shift", "slots"]).to_string(
            index=False, na_rep="", float_format="{:+.4f}".format
        )
        say(f"The drop under each shift, from {out / 'shifts.csv'}:\n{shown}")
    meta = read_evaluation_meta(out)
    tracker = Tracker(wandb_options(settings), out, new_run_id(), meta["config"], "evaluate")
    show_evaluation(tracker, out)
    if table is not None:
        tracker.log_table("test/shifts", table, meta["step"])
    tracker.finish()
