"""The pages of `evaluate` and `predict`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure

from mvba.metrics import LOWER_IS_BETTER
from mvba.report.page import write_page
from mvba.report.pictures import Arrays, overview, picture, slot_pictures
from probing.plotting.panels import panels

_GROUPS = ("typical", "worst", "worst_masks")
_MAIN_SCORES = ["paper_mse", "fg_ari", "mbo", "video_fg_ari", "video_mbo"]
_CURVES = {
    "reconstruction error": ["train/error", "val/loss"],
    "segmentation (validation)": ["val/fg_ari", "val/miou", "val/count_accuracy"],
    "tracking (validation)": ["val/video_fg_ari", "val/frame_fg_ari", "val/video_mbo"],
    "slots in use, gradient norm": ["train/slots_used", "train/grad_norm"],
    "mean α": ["train/alpha_where", "train/alpha_what"],
}


def against_baselines(summary: pd.DataFrame) -> list[tuple[str, bool]]:
    """For each main score, a sentence on the model and the best baseline, and whether it loses."""
    verdicts = []
    for metric, row in summary.filter(_MAIN_SCORES, axis=0).iterrows():
        sign = -1 if metric in LOWER_IS_BETTER else 1
        baselines = sign * row.drop("model").dropna()
        if baselines.empty:
            continue
        best = baselines.idxmax()
        loses = not sign * row["model"] > baselines[best] + 1e-12
        verb = "does not beat" if loses else "beats"
        sentence = f"On {metric}, the model {verb} the best baseline, {best}: "
        verdicts.append((f"{sentence}{row['model']:.4f} against {row[best]:.4f}.", loses))
    return verdicts


def write_evaluation_report(folder: Path, meta: dict[str, Any]) -> None:
    """Draws the page from the folder's tables alone."""
    per_image = pd.read_csv(folder / "per_image.csv", index_col="index")
    summary = pd.read_csv(folder / "floors.csv")
    verdicts = against_baselines(summary.set_index("metric"))
    better = ["lower" if key in LOWER_IS_BETTER else "higher" for key in summary["metric"]]
    summary.insert(1, "better", better)
    summary["images"] = per_image.count()[summary["metric"]].to_numpy()
    with np.load(folder / "examples.npz") as file:
        arrays = dict(file)

    def card(index: int) -> dict[str, Any]:
        scores = per_image.loc[index].filter(["paper_mse", "feature_mse", "fg_ari"]).dropna()
        title = ", ".join([f"Scene {index}", *(f"{key} {x:.3f}" for key, x in scores.items())])
        return scene_card(title, arrays, arrays["index"].tolist().index(index))

    write_page(
        folder / "report.html",
        "evaluation",
        meta=meta,
        summary=summary,
        verdicts=verdicts,
        curves=_curves(pd.read_csv(folder / "history.csv", index_col="step")),
        groups={name: list(map(card, meta["examples"][name])) for name in _GROUPS},
        config=yaml.safe_dump(meta["config"], sort_keys=False, allow_unicode=True),
    )


def write_prediction_report(folder: Path, shown: Mapping[str, Arrays], total: int) -> None:
    cards = [scene_card(name, arrays, 0) for name, arrays in shown.items()]
    write_page(folder / "report.html", "prediction", cards=cards, total=total)


def scene_card(title: str, arrays: Arrays, row: int) -> dict[str, Any]:
    maps = "where" if "where" in arrays else "attention"
    alphas = {
        name: arrays[f"alpha_{name}"][row]
        for name in ("where", "what")
        if f"alpha_{name}" in arrays
    }
    slots = [
        {
            "picture": slot_picture,
            "map": picture(arrays[maps][row, slot]) if maps in arrays else None,
            "alphas": {name: float(values[slot]) for name, values in alphas.items()},
        }
        for slot, slot_picture in enumerate(slot_pictures(arrays, row))
    ]
    label = "WHERE" if maps == "where" else "attention"
    return {"title": title, "overview": overview(arrays, row), "slots": slots, "map": label}


def _curves(history: pd.DataFrame) -> Figure | None:
    groups = {title: [key for key in keys if key in history] for title, keys in _CURVES.items()}
    if "train/error" not in history and "train/loss" in history:  # a model with its own loss
        groups = {"loss": ["train/loss"], **groups}
    groups = {title: keys for title, keys in groups.items() if keys}
    if not groups:
        return None
    figure, axes = panels(len(groups), columns=4, size=(3.2, 2.8))
    for axis, (title, keys) in zip(axes, groups.items(), strict=True):
        for key in keys:
            values = history[key].dropna()
            axis.plot(values, marker="." if len(values) < 30 else None, label=key)
        axis.set(title=title, xlabel="step", yscale="log" if "error" in title else "linear")
        axis.legend(frameon=False)
    return figure
