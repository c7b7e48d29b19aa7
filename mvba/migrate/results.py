"""Checkpoints, runs and evaluations of older releases. This file is free of torch."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

_FIRST_WINDOW_COLUMNS = ("loss", "error", "alpha_where", "alpha_what")
_FILES_OF_RESULTS = {  # each list is enough to know a folder by
    "evaluation": [
        ["per_image.csv", "summary.json", "floors.csv"],
        ["per_clip.csv", "floors.csv"],
        ["per_image.csv", "../run.json"],  # it may have been cut off
    ],
    "comparison": [["comparisons.csv", "summary.csv", "latex"]],
    "published": [["published.csv", "study.json"]],
    "data": [["contact_sheet.png", "summary.csv"]],
    "prediction": [["files.csv", "report.html"]],
    "probe": [["probe.json", "layers.csv"]],
}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Changes it in place. Its config is upgraded where that is read."""
    (checkpoint.get("data") or {}).pop("rules", None)
    if "data_fingerprint" in checkpoint:  # up to version 2, all that it kept of its run.json
        checkpoint["run"] = {"data_fingerprint": checkpoint.pop("data_fingerprint")}
    if checkpoint.get("format_version") != 1:
        return

    weights = checkpoint.get("state_dict", {})
    for key in [key for key in weights if key.startswith("model.loss.")]:
        weights[key.replace("model.loss.", "model.loss_term.", 1)] = weights.pop(key)
    if "running_means" not in checkpoint:
        checkpoint["running_means"] = _running_means(checkpoint)


def _running_means(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Up to mvba 0.2, a callback kept a list of each step's losses."""
    window = checkpoint.get("callbacks", {}).get("History", {}).get("window", [])
    sums: dict[str, float] = {}
    counts: dict[str, int] = {}
    for losses in window:
        if not isinstance(losses, dict):  # mvba 0.1 stored no names
            losses = dict(zip(_FIRST_WINDOW_COLUMNS, losses, strict=True))
        for name, value in losses.items():
            sums[name] = sums.get(name, 0.0) + value
            counts[name] = counts.get(name, 0) + 1
    return {"first_step": checkpoint["global_step"] - len(window), "sums": sums, "counts": counts}


def with_training(meta: dict[str, Any], run_around: Any) -> dict[str, Any]:
    """An evaluation of mvba 0.1 does not say how its model was trained, but its run folder does."""
    if "trained" in meta:
        return meta

    config = meta["config"]
    fingerprint = config["data"]["root"]
    if run_around.exists():
        config = asdict(run_around.config())
        fingerprint = run_around.info()["data_fingerprint"]
    return meta | {"trained": {"config": config, "data_fingerprint": fingerprint}}


def is_video_evaluation(file_names: list[str]) -> bool:
    """`evaluate --video` of mvba 0.3 wrote no meta.json, and no per_image.csv."""
    return "per_clip.csv" in file_names and not {"meta.json", "per_image.csv"} & {*file_names}


def scores_of_clips(per_clip: Any) -> Any:
    """Takes such an evaluation's per_clip.csv, as a DataFrame. The model's own rows come first."""
    own = per_clip[per_clip["linked_by"] == per_clip["linked_by"].iloc[0]]
    return own.drop(columns=["clip", "linked_by"]).reset_index(drop=True).rename_axis("index")


def sources_of(info: Mapping[str, Any]) -> list[dict[str, str]]:
    """The user's classes, from a run.json. Up to mvba 0.3 it had only a digest of each file."""
    if "sources" in info:
        return list(info["sources"])

    sources = []
    for title, digest in info.get("code", {}).items():
        file, _, name = title.partition(": ")[2].rpartition(":")
        if digest and file.endswith(".py"):
            sources.append({"title": title, "file": file, "name": name, "digest": digest})
    return sources


def is_without_digests(kind: str, out: Path) -> bool:
    """Whether a folder holds results of this kind from before each file's digest was kept."""
    return any(all((out / name).exists() for name in names) for names in _FILES_OF_RESULTS[kind])
