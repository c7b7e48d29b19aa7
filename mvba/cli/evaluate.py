"""Score a model beside the methods that need no training, and write a report."""

from datamodules.utils.errors import require
from mvba.cli.arguments import Parser, listed, path, wandb_options
from mvba.config.options import Config, config_from
from mvba.config.shifts import SHIFTS
from mvba.console import say
from mvba.loggers.wandb_run import WandbRun, new_run_id, wandb_config
from mvba.storage.folder import read_evaluation_meta


def main(argv: list[str]) -> None:
    """Runs `mvba evaluate`."""
    parser = Parser(
        "evaluate", __doc__, Config, prefix=("data.", "model.", "postprocess", "seed", "wandb.")
    )
    parser.add_model_source(is_optional=True)
    about = "in place of MODEL, score a folder of label maps or masks, or a COCO results file"
    parser.add_argument("--predictions", type=path, metavar="PATH", help=about)
    parser.add_argument("--out", type=path, metavar="DIR", help="default: inside the run folder")
    parser.add_argument("--alpha", type=float, help="score with this α in place of the model's own")
    about = f"also score these, and the drop under each: all, or some of {', '.join(SHIFTS)}"
    parser.add_argument("--shifts", type=listed, default=[], metavar="NAMES", help=about)
    parser.add_argument("--video", action="store_true", help="track objects through whole clips")
    about = "the split to score; use val while you tune (default: test)"
    parser.add_argument("--split", choices=("test", "val"), default="test", help=about)
    given, settings = parser.parse(argv)
    require(given.alpha is None or 0 < given.alpha <= 3, "--alpha must be above 0 and at most 3")
    require(not (given.video and given.shifts), "--video takes no --shifts")
    require((given.model is None) != (given.predictions is None), "give MODEL or --predictions")
    require(given.model or given.out, "--predictions needs --out")
    require(given.model or not given.weights, "--predictions takes no --weights")

    import pandas as pd
    import torch

    from mvba.evaluation.clips import as_clips
    from mvba.evaluation.evaluator import Evaluator
    from mvba.evaluation.label_maps import open_predictions
    from mvba.evaluation.shifts import main_drops
    from mvba.evaluation.sources import open_model
    from mvba.evaluation.wandb_media import log_evaluation

    for_model = {key: value for key, value in settings.items() if not key.startswith("wandb.")}
    if given.predictions:
        opened = open_predictions(given.predictions, for_model, given.config, given.slots)
    else:
        weights = given.weights, given.weights_key
        opened = open_model(given.model, for_model, given.config, *weights, given.allow_imports)
    if given.video:
        opened.settings |= as_clips(opened)

    arguments = {}
    if given.alpha is not None:
        size = opened.model.image_size
        takes_alpha = "alpha" in opened.model.arguments
        has_alpha = takes_alpha and opened.model.decompose(torch.rand(1, 3, size, size)).slot_values
        require(has_alpha, f"--alpha: {opened.model.title} has no α")
        arguments["alpha"] = given.alpha

    evaluator = Evaluator(opened, given.device, given.slots, arguments, given.split)
    out = evaluator.evaluate(given.out, given.shifts)
    if given.shifts:
        drops = main_drops(pd.read_csv(out / "shifts.csv"))
        say(f"The drop under each shift, from {out / 'shifts.csv'}:")
        say(drops.to_string(index=False, na_rep="", float_format="{:+.4f}".format))
    config = wandb_config(config_from(read_evaluation_meta(out)["config"]))
    wandb_run = WandbRun(wandb_options(settings), out, new_run_id(), config, "evaluate")
    log_evaluation(wandb_run, out)
    wandb_run.finish()
