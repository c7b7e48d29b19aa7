"""Evaluates a checkpoint on the test set, and writes the evaluation folder."""

import io
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError, first_line, require
from datamodules.files import write_file, write_json
from mvba.config import Config
from mvba.console import say
from mvba.evaluation.scoring import Scorer, floors_and_hash
from mvba.report.evaluation import write_evaluation_report
from mvba.run_folder import EVALUATION_VERSION
from mvba.training.checkpoint import Checkpoint

_SHOWN = 3


def evaluate(
    scorer: Scorer, config: Config, checkpoint: Checkpoint, source: Path | None, out: Path | None
) -> pd.DataFrame:
    """Returns the mean scores of the model and the floors. Ranks other than 0 pass no `out`."""
    scores = scorer.score("test")
    require(math.isfinite(scores.loss), f"{source}: the model's output is not finite")
    summary = pd.DataFrame({"model": scores.means()}).rename_axis("metric")
    if out is None or source is None:
        return summary
    floors, test_hash = floors_and_hash(scorer.data, pixels="mse" in scores.table)
    summary = summary.assign(**floors)
    shown, history = _choose_examples(scores.table), checkpoint["callbacks"]["History"]
    meta = {
        "format_version": EVALUATION_VERSION,
        "test_set_hash": test_hash,
        "data": scorer.data.describe(),
        "images": len(scores.table),
        "skipped": {key: int(count) for key, count in scores.table.isna().sum().items() if count},
        "checkpoint": source.name,
        "step": checkpoint["global_step"],
        "parameters": sum(p.numel() for p in scorer.model.parameters()),
        "training_seconds": history["seconds"],
        "examples": shown,
        "config": asdict(config),
    }
    arrays = io.BytesIO()
    indices = sorted({index for group in shown.values() for index in group})
    alphas = {f"all_{name}": values for name, values in scores.alphas.items()}
    np.savez_compressed(arrays, allow_pickle=False, **scorer.examples("test", indices), **alphas)
    # meta.json vouches for the other files, so it goes first and comes back last.
    try:
        (out / "meta.json").unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write there ({first_line(error)})") from error
    write_file(out / "per_image.csv", scores.table.to_csv())
    write_json(out / "summary.json", scores.means())
    write_file(out / "floors.csv", summary.to_csv())
    write_file(
        out / "history.csv", pd.DataFrame(history["rows"] or {"step": []}).to_csv(index=False)
    )
    write_file(out / "examples.npz", arrays.getvalue())
    if scorer.data.stored:
        names = pd.Series(map(scorer.data.stored.splits["test"].name, scores.table.index))
        write_json(out / "images.json", names.to_dict())
    write_evaluation_report(out, meta)
    write_json(out / "meta.json", meta)
    say(summary.to_string(na_rep="", float_format="{:.4f}".format, index_names=False))
    say(f"Report: {out / 'report.html'}")
    return summary


def _choose_examples(table: pd.DataFrame) -> dict[str, list[int]]:
    """The first scenes, which all runs share, and those at the median and the end by error."""
    by_error = table["mse" if "mse" in table else "feature_mse"].sort_values(kind="stable").index
    middle = max(0, (len(by_error) - _SHOWN) // 2)
    return {
        "first": table.index[:_SHOWN].tolist(),
        "typical": by_error[middle : middle + _SHOWN].tolist(),
        "worst": by_error[::-1][:_SHOWN].tolist(),
    }
