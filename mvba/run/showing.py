"""What W&B shows of an evaluation or a comparison, from their folders alone."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mvba.report.pictures import overlays, picture
from mvba.run.folder import read_evaluation_meta
from mvba.run.tracking import Tracker


def show_evaluation(tracker: Tracker, folder: Path) -> None:
    meta, floors = read_evaluation_meta(folder), pd.read_csv(folder / "floors.csv")
    scores = pd.read_csv(folder / "per_image.csv", index_col="index")
    scores = scores.filter(["paper_mse", "feature_mse", "fg_ari", "miou"])

    def worst(wandb: Any) -> Any:
        table, shown = wandb.Table(["scene", "masks", *scores]), meta["examples"]
        with np.load(folder / "examples.npz") as arrays:
            for index in dict.fromkeys(shown["worst_masks"] + shown["worst"]):
                row = arrays["index"].tolist().index(index)
                about = {"caption": f"test scene {index}", "masks": overlays(arrays, row)}
                image = wandb.Image(picture(arrays["image"][row]), **about)
                table.add_data(index, image, *scores.loc[index].tolist())
        return table

    tracker.log_table("test/scores", floors, meta["step"])
    tracker.log_made("test/worst_scenes", worst, meta["step"])
    tracker.log_page("test/report", folder / "report.html", meta["step"])
    tracker.summarise({f"test/{row.metric}": row.model for row in floors.itertuples()})


def show_comparison(tracker: Tracker, folder: Path, runs: int) -> None:
    for name in ("comparisons", "summary", "seeds", "shifts"):
        if (folder / f"{name}.csv").exists():
            tracker.log_table(f"study/{name}", pd.read_csv(folder / f"{name}.csv"), runs)
    tracker.log_page("study/report", folder / "report.html", runs)
