"""The page of `data`: what the model would be given."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from datamodules.discovery.source import Findings
from datamodules.readers.inventory import inventory
from datamodules.readers.stored import StoredScenes
from datamodules.sample import ENDLESS, SPLITS, Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.files import write_file
from datamodules.utils.tables import write_table
from mvba.console import say, warn
from mvba.nn.layers import VISIBLE_AREA
from mvba.report.page import write_page
from mvba.report.pictures import contact_sheet, label_image, png
from probing.plotting.panels import panels

_SAMPLED = 1000
_SHOWN = 10
_FILE_COLUMNS = ["file", "role", "detail"]
_HEADINGS = {
    "sampled": "scenes looked at",
    "mean_objects": "objects in a scene, on average",
    "most_objects": "most objects in a scene",
    "no_object": "scenes without objects",
    "ignored_share": "share of ignored pixels",
    "objects_before": "objects before resizing",
    "objects_after": "objects after resizing",
}


def save_data_report(out: Path, data: SceneDataModule, sample: pd.DataFrame | None) -> None:
    """Writes the report on a data set. `sample` is what `inspect` measured in stored scenes."""
    splits = {split: _survey(data, split) for split in SPLITS if len(data.scenes(split))}
    rows = []
    for split, survey in splits.items():
        row = survey.row
        if sample is not None and "objects_before" in sample:
            row |= sample[sample["split"] == split].filter(like="objects_").mean().to_dict()
        rows.append(row)
    summary = pd.DataFrame(rows)
    write_table(out / "summary.csv", summary)

    sheet: list[tuple[Image.Image, ...]] = []
    for survey in splits.values():
        sheet += zip(*(pictures for _, pictures in survey.shown), strict=True)
    write_file(out / "contact_sheet.png", png(contact_sheet(sheet)))

    findings = data.stored.found if data.stored else Findings()
    if leaks := data.find_leaks():
        findings.warnings["leaks"] = f"No test score will count {data.in_words(leaks)}"
        warn(findings.warnings["leaks"])
    files = pd.DataFrame(inventory(data.stored) if data.stored else [], columns=_FILE_COLUMNS)
    tables = {
        "guesses": pd.DataFrame(findings.guesses.items(), columns=["option", "guess"]),
        "left_out": pd.DataFrame((findings.left_out | leaks).items(), columns=["file", "why"]),
        "files": files,
    }
    if data.stored and data.options.root:
        data.stored.write_manifest(out / "manifest.csv")
    if data.stored:
        for name, table in tables.items():
            write_table(out / f"{name}.csv", table)
    by_role = files.groupby(["role", "detail"])["file"].agg(count="size", example="first")
    write_page(
        out / "report.html",
        "data",
        data=data,
        warnings=[*findings.doubts.values(), *findings.warnings.values()],
        summary=_by_split(summary),
        figure=_histograms(list(splits.values())),
        shown={split: survey.shown for split, survey in splits.items()},
        by_role=by_role.reset_index(),
        **tables,
    )
    if data.stored:
        say(by_role.reset_index().to_string(index=False))
    say(summary.to_string(index=False, float_format="{:.3g}".format))


def _by_split(summary: pd.DataFrame) -> pd.DataFrame:
    """Turns the summary so that each split is a column, and puts its headings into words."""
    table = summary.astype(object).set_index("split").T.rename(index=_HEADINGS)
    return table.reset_index(names="")


class _Survey(NamedTuple):
    row: dict[str, object]  # of the summary
    shown: list[tuple[str, list[Image.Image]]]  # names, each with its image and any mask
    object_counts: list[int]
    object_areas: list[float]


def _survey(data: SceneDataModule, split: Split) -> _Survey:
    scenes = data.scenes(split)
    sampled = range(len(scenes))[:: max(1, len(scenes) // _SAMPLED)][:_SAMPLED]
    to_show = sampled[:: max(1, len(sampled) // _SHOWN)][:_SHOWN]
    is_endless = len(scenes) == ENDLESS
    row = {"split": split, "scenes": "endless" if is_endless else len(scenes)}
    survey = _Survey({**row, "sampled": len(sampled)}, [], [], [])
    ignored_shares = []
    for index in sampled:
        scene = scenes[index]
        if index in to_show:
            name = scenes.name(index) if isinstance(scenes, StoredScenes) else str(index)
            masks = [] if scene.mask is None else [label_image(scene.mask)]
            survey.shown.append((name, [Image.fromarray(scene.image), *masks]))
        if scene.mask is not None:
            areas = np.bincount(scene.mask[scene.mask > 0]) / scene.mask.size
            survey.object_counts.append(int((areas >= VISIBLE_AREA).sum()))
            survey.object_areas.extend(areas[areas > 0].tolist())
            ignored_shares.append(float((scene.mask < 0).mean()))
    if counts := survey.object_counts:
        survey.row.update(mean_objects=np.mean(counts), most_objects=max(counts))
        survey.row.update(no_object=counts.count(0), ignored_share=np.mean(ignored_shares))
    return survey


def _histograms(surveys: list[_Survey]) -> Figure | None:
    counts = [count for survey in surveys for count in survey.object_counts]
    if not counts:
        return None
    figure, axes = panels(2)
    axes[0].bar(*np.unique(counts, return_counts=True))
    axes[0].set(xlabel="visible objects in a scene", ylabel="scenes")
    axes[0].locator_params(integer=True)
    axes[1].hist([100 * area for survey in surveys for area in survey.object_areas], 30)
    axes[1].set(xlabel="area of an object, % of the image", ylabel="objects")
    return figure
