"""Checkpoints, runs and evaluations of older releases. This file is free of torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mvba.dotted import nested
from mvba.migrate.configs import upgraded_config

_SIGNATURE_WIDTH = 60  # in version 3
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
    """Brings a checkpoint to version 3, in place."""
    version = checkpoint.get("format_version")
    if version not in (1, 2):
        return
    checkpoint["format_version"] = 3
    if "config" in checkpoint:
        checkpoint["config"] = upgraded_config(checkpoint["config"])
    checkpoint.get("hyper_parameters", {}).pop("settings", None)  # its config says the same
    (checkpoint.get("data") or {}).pop("rules", None)
    if "data_fingerprint" in checkpoint:  # all that it kept of its run.json
        checkpoint["run"] = {"data_fingerprint": checkpoint.pop("data_fingerprint")}
    if "training_images" in checkpoint:
        checkpoint["training_images"] = _without_hashes(checkpoint["training_images"])
    if version == 2:
        return

    weights = checkpoint.get("state_dict", {})
    for key in [key for key in weights if key.startswith("model.loss.")]:
        weights[key.replace("model.loss.", "model.loss_term.", 1)] = weights.pop(key)
    if "running_means" not in checkpoint:
        checkpoint["running_means"] = _running_means(checkpoint)


def _without_hashes(signatures: Any) -> Any:
    """Drops each image's perceptual hash, which proves nothing. Its digest finds exact copies."""
    upgraded = signatures.new_zeros(len(signatures), _SIGNATURE_WIDTH)
    upgraded[:, 0] = signatures[:, 0] == 0  # whether it is blank
    upgraded[:, 1:3] = signatures[:, 1:3]
    return upgraded


def _running_means(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the list of each step's losses, which a callback kept up to mvba 0.2, to sums."""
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


def upgraded_meta(meta: dict[str, Any], run_around: Any) -> dict[str, Any]:
    """Upgrades an evaluation's meta.json. `run_around` is the run folder that it may lie in."""
    if meta["format_version"] >= 3:
        return meta

    config = upgraded_config(meta["config"])
    trained = meta.get("trained")
    if trained:
        trained = trained | {"config": upgraded_config(trained["config"])}
    elif run_around.exists():  # mvba 0.1 did not say how its model was trained
        fingerprint = run_around.info()["data_fingerprint"]
        trained = {"config": nested(run_around.settings()), "data_fingerprint": fingerprint}
    else:
        trained = {"config": config, "data_fingerprint": config["data"]["root"]}
    return meta | {"split": "test", "config": config, "trained": trained}


def upgraded_info(info: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a run.json or a study.json. It keeps the version in which the folder was begun."""
    info = {"first_format_version": info["format_version"]} | info
    if "code" in info and "sources" not in info:
        info["sources"] = _sources_of(info["code"])
    if any("name" in source for source in info.get("sources", [])):
        # Version 2 had digests of parts of files there, and those of whole files under `code`.
        code = info.get("code", {})
        info["sources"] = [
            {"title": x["title"], "file": x["file"], "digest": code[x["title"]]}
            for x in info["sources"]
            if code.get(x["title"])
        ]
    return info


def is_video_evaluation(file_names: list[str]) -> bool:
    """Returns whether these files are of mvba 0.3's `evaluate --video`, which wrote no meta.json
    and no per_image.csv.
    """
    return "per_clip.csv" in file_names and not {"meta.json", "per_image.csv"} & {*file_names}


def scores_of_clips(per_clip: Any) -> Any:
    """Takes such an evaluation's per_clip.csv, as a DataFrame. The model's own rows come first."""
    own = per_clip[per_clip["linked_by"] == per_clip["linked_by"].iloc[0]]
    return own.drop(columns=["clip", "linked_by"]).reset_index(drop=True).rename_axis("index")


def _sources_of(code: Mapping[str, str]) -> list[dict[str, str]]:
    """Converts the digests of the user's classes, which were all that run.json had up to mvba 0.3,
    to a list of files.
    """
    sources = []
    for title, digest in code.items():
        file = title.partition(": ")[2].rpartition(":")[0]
        if digest and file.endswith(".py"):
            sources.append({"title": title, "file": file, "digest": digest})
    return sources


def is_without_digests(kind: str, out: Path) -> bool:
    """Returns whether a folder holds results of this kind from before each
    file's digest was kept.
    """
    return any(all((out / name).exists() for name in names) for names in _FILES_OF_RESULTS[kind])
