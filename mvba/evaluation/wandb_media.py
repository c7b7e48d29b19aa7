"""What W&B shows of an evaluation or a comparison, from their folders alone."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.utils.files import read_json
from mvba.loggers.wandb_run import WandbRun
from mvba.report.pictures import overlays, picture
from mvba.storage.folder import read_evaluation_meta


def log_evaluation(run: WandbRun, folder: Path) -> None:
    """Logs an evaluation's scores, pictures and report to W&B."""
    meta = read_evaluation_meta(folder)
    split = meta["split"]
    summary = pd.read_csv(folder / "floors.csv")
    scores = pd.read_csv(folder / "per_image.csv", index_col="index")
    scores = scores.filter(["paper_mse", "feature_mse", "fg_ari", "miou"])

    def worst(wandb: Any) -> Any:
        table = wandb.Table(["scene", "masks", *scores])
        shown = meta["examples"]
        with np.load(folder / "examples.npz") as arrays:
            for index in dict.fromkeys(shown["worst_masks"] + shown["worst"]):
                row = arrays["index"].tolist().index(index)
                about = {"caption": f"{split} scene {index}", "masks": overlays(arrays, row)}
                image = wandb.Image(picture(arrays["image"][row]), **about)
                table.add_data(index, image, *scores.loc[index].tolist())
        return table

    run.log_table(f"{split}/scores", summary, meta["step"])
    run.log_made(f"{split}/worst_scenes", worst, meta["step"])
    run.log_page(f"{split}/report", folder / "report.html", meta["step"])
    means = read_json(folder / "summary.json")
    run.summarise({f"{split}/{name}": mean for name, mean in means.items()})
    if (folder / "shifts.csv").exists():
        run.log_table(f"{split}/shifts", pd.read_csv(folder / "shifts.csv"), meta["step"])


def log_comparison(run: WandbRun, folder: Path, step: int) -> None:
    """Logs a comparison's tables to W&B."""
    for name in ("comparisons", "summary", "seeds", "shifts"):
        if (folder / f"{name}.csv").exists():
            run.log_table(f"study/{name}", pd.read_csv(folder / f"{name}.csv"), step)
    run.log_page("study/report", folder / "report.html", step)
