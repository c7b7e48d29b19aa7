"""The pages of `evaluate` and `predict`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure

from mvba.metrics import LOWER_IS_BETTER
from mvba.postprocess.options import in_words
from mvba.report.page import write_page
from mvba.report.pictures import SLOT_VALUE, Arrays, overview, picture, slot_pictures
from mvba.report.score_names import heading, meaning
from probing.plotting import training
from probing.plotting.panels import panels

_GROUPS = ("typical", "worst", "worst_masks")
_MAIN_SCORES = ["video_fg_ari", "video_mbo", "fg_ari", "mbo", "mse"]
_CURVES = {  # by the label of their axis
    "the model's own loss": ["train/loss", "val/loss"],
    "squared error": ["val/error"],
    "segmentation score": ["val/fg_ari", "val/miou"],
    "tracking score": ["val/video_fg_ari", "val/frame_fg_ari", "val/video_mbo"],
    "slots in use": ["train/slots_used"],
    "gradient norm": ["train/grad_norm"],
}
_COLOUR_SUFFICES = (
    " Colour alone nearly suffices to tell the objects of these scenes apart, so that baseline is "
    "hard to beat. It does not suffice on the scenes of --config textured."
)
_MEDIAN = "_median"  # ends the key of a value that the model gives for each slot


def against_baselines(
    summary: pd.DataFrame, raw_summary: pd.DataFrame | None = None
) -> list[tuple[str, bool]]:
    """Returns for each main score a sentence on the model and the best baseline, and whether the
    model loses.
    """
    verdicts: list[tuple[str, bool]] = []
    for metric, row in summary.filter(_MAIN_SCORES, axis=0).iterrows():
        if row.drop("model").isna().all():
            continue

        verdict, loses = _verdict(row)
        sentence = f"On {heading(str(metric))}, the model {verdict}."
        if raw_summary is not None and not raw_summary.loc[metric].equals(row):
            sentence += f" Without post-processing it {_verdict(raw_summary.loc[metric])[0]}."
        is_said = any(_COLOUR_SUFFICES in earlier for earlier, _ in verdicts)
        if loses and _colour_suffices(row) and not is_said:
            sentence += _COLOUR_SUFFICES
        verdicts.append((sentence, loses))
    return verdicts


def _colour_suffices(row: pd.Series) -> bool:
    """Returns whether the best baseline groups pixels by colour alone, and finds nearly every
    object.
    """
    baselines = row.drop("model").dropna()
    is_by_colour = baselines.idxmax().startswith("colour")
    return row.name not in LOWER_IS_BETTER and is_by_colour and baselines.max() >= 0.9


def _verdict(row: pd.Series) -> tuple[str, bool]:
    sign = -1 if row.name in LOWER_IS_BETTER else 1
    baselines = sign * row.drop("model").dropna()
    best = baselines.idxmax()
    loses = not sign * row["model"] > baselines[best] + 1e-12
    verb = "does not beat" if loses else "beats"
    return f"{verb} the best baseline, {best}: {row['model']:.4f} against {row[best]:.4f}", loses


def _beside_best_baseline(summary: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for metric, row in summary.iterrows():
        baselines = row.drop("model").dropna().sort_values(ascending=metric in LOWER_IS_BETTER)
        best = next((f"{score:.3g} ({name})" for name, score in baselines.items()), "")
        rows.append((heading(str(metric)), f"{row['model']:.3g}", best))
    return pd.DataFrame(rows, columns=["score", "model", "best baseline"])


def with_raw(summary: pd.DataFrame, raw_summary: pd.DataFrame) -> pd.DataFrame:
    """Sets the model's scores without post-processing beside those with it."""
    table = summary.copy()
    table.insert(1, "model, raw", raw_summary["model"])
    return table


def write_evaluation_report(folder: Path, meta: dict[str, Any], strips: Mapping[str, Any]) -> None:
    """Draws the page from the folder's tables. `strips` has pictures of some tracked clips."""
    per_image = pd.read_csv(folder / "per_image.csv", index_col="index")
    summary = pd.read_csv(folder / "floors.csv", index_col="metric")
    raw_summary = None
    if meta["postprocess"]:
        raw_summary = pd.read_csv(folder / "floors_raw.csv", index_col="metric")

    verdicts = against_baselines(summary, raw_summary)
    main_scores = summary.filter(_MAIN_SCORES, axis=0)
    if raw_summary is not None:
        summary = with_raw(summary, raw_summary)
    summary = summary.reset_index()
    better = ["lower" if key in LOWER_IS_BETTER else "higher" for key in summary["metric"]]
    summary.insert(1, "better", better)
    summary["images"] = per_image.count()[summary["metric"]].to_numpy()
    with np.load(folder / "examples.npz") as file:
        arrays = dict(file)

    history = pd.read_csv(folder / "history.csv", index_col="step")
    if meta["config"]["trainer"]["val_loss"] == "error":  # unlike train/loss, so it gets an axis
        history = history.rename(columns={"val/loss": "val/error"})

    def card(index: int) -> dict[str, Any]:
        scores = per_image.loc[index].filter(["mse", "feature_mse", "fg_ari"]).dropna()
        name = per_image.loc[index].get("file", f"Scene {index}")
        title = ", ".join([str(name), *(f"{heading(key)} {x:.3g}" for key, x in scores.items())])
        return scene_card(title, arrays, arrays["index"].tolist().index(index))

    write_page(
        folder / "report.html",
        "evaluation",
        meta=meta,
        summary=summary,
        verdicts=verdicts,
        meanings=list(map(meaning, main_scores.index)),
        main_scores=_beside_best_baseline(main_scores),
        postprocess=in_words(meta["postprocess"]),
        raw_summary=None if raw_summary is None else raw_summary.reset_index(),
        strips={f"{name}: video mBO {mbo:.2f}": strip for name, (mbo, strip) in strips.items()},
        curves=_curves(history, columns=3),
        narrow_curves=_curves(history, columns=1),
        binding=training.over_training(history),
        binding_caption=training.CAPTION,
        groups={name: list(map(card, meta["examples"][name])) for name in _GROUPS},
        config=yaml.safe_dump(meta["config"], sort_keys=False, allow_unicode=True),
    )


def write_prediction_report(
    folder: Path, shown: Mapping[str, Arrays], total: int, postprocess: str
) -> None:
    """Writes the page of `mvba predict`, which shows some of its `total` images."""
    cards = [scene_card(name, arrays, 0) for name, arrays in shown.items()]
    write_page(
        folder / "report.html", "prediction", cards=cards, total=total, postprocess=postprocess
    )


def scene_card(title: str, arrays: Arrays, row: int) -> dict[str, Any]:
    """Gathers the pictures of one scene and of its slots, for a page."""
    values = {
        name.removeprefix(SLOT_VALUE): arrays[name][row]
        for name in arrays
        if name.startswith(SLOT_VALUE)
    }
    slots = [
        {
            "picture": slot_picture,
            "map": picture(arrays["maps"][row, slot]) if "maps" in arrays else None,
            "numbers": {name: float(own[slot]) for name, own in values.items()},
        }
        for slot, slot_picture in enumerate(slot_pictures(arrays, row))
    ]
    return {"title": title, "overview": overview(arrays, row), "slots": slots}


def _curves(history: pd.DataFrame, columns: int) -> Figure | None:
    groups = {title: [key for key in keys if key in history] for title, keys in _CURVES.items()}
    groups["median over the slots"] = [key for key in history if key.endswith(_MEDIAN)]
    groups = {title: keys for title, keys in groups.items() if keys}
    if not groups:
        return None
    figure, axes = panels(len(groups), columns, size=(3.2, 2.8))
    for axis, (title, keys) in zip(axes, groups.items(), strict=True):
        for key in keys:
            values = history[key].dropna()
            axis.plot(values, marker="." if len(values) < 30 else None, label=key)
        is_positive_loss = "loss" in title and (history[keys].min() > 0).all()
        axis.set(ylabel=title, xlabel="step", yscale="log" if is_positive_loss else "linear")
        axis.legend(frameon=False)
    return figure
