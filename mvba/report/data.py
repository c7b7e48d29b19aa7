"""The page of `data`: what the model would be given."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from datamodules.readers.base import Findings
from datamodules.sample import SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.utils.files import write_file
from datamodules.utils.tables import write_table
from mvba.console import say
from mvba.metrics import VISIBLE_AREA
from mvba.report.page import write_page
from mvba.report.pictures import contact_sheet, label_image, png
from probing.report.panels import panels

_SAMPLED, _SHOWN = 1000, 10


def save_data_report(out: Path, data: SceneDataModule, sample: pd.DataFrame | None) -> None:
    """`sample` is what `inspect` measured in stored scenes."""
    rows, counts, areas = [], list[int](), list[float]()
    sheet: list[tuple[Image.Image, ...]] = []
    shown: dict[str, list[tuple[str, list[Image.Image]]]] = {}
    for split in filter(lambda split: len(data.scenes(split)), SPLITS):
        scenes, found, ignored = data.scenes(split), [], []
        indices = range(len(scenes))[:: max(1, len(scenes) // _SAMPLED)][:_SAMPLED]
        for at, index in enumerate(indices):
            scene = scenes[index]
            if (
                at % max(1, len(indices) // _SHOWN) == 0
                and len(shown.setdefault(split, [])) < _SHOWN
            ):
                name = data.stored.splits[split].name(index) if data.stored else str(index)
                masks = [] if scene.mask is None else [label_image(scene.mask)]
                shown[split].append((name, [Image.fromarray(scene.image), *masks]))
            if scene.mask is not None:
                sizes = np.bincount(scene.mask[scene.mask > 0]) / scene.mask.size
                found.append(int((sizes >= VISIBLE_AREA).sum()))
                areas += sizes[sizes > 0].tolist()
                ignored.append(float((scene.mask < 0).mean()))
        endless = split == "train" and not data.stored and not data.options.train_scenes
        row: dict[str, object] = {
            "split": split,
            "scenes": "endless" if endless else len(scenes),
            "sampled": len(indices),
        }
        if found:
            row |= {"mean_objects": np.mean(found), "most_objects": max(found)}
            row |= {"no_object": found.count(0), "ignored_share": np.mean(ignored)}
        if sample is not None and "objects_before" in sample:
            row |= sample[sample["split"] == split].filter(like="objects_").mean().to_dict()
        rows.append(row)
        counts += found
        sheet += zip(*(pictures for _, pictures in shown[split]), strict=True)
    figure = None
    if counts:
        figure, axes = panels(2)
        axes[0].bar(*np.unique(counts, return_counts=True))
        axes[0].set(title="visible objects in a scene")
        axes[0].locator_params(integer=True)
        axes[1].hist(100 * np.array(areas), 30)
        axes[1].set(title="area of an object, % of the image")
    summary = pd.DataFrame(rows)
    write_table(out / "summary.csv", summary)
    write_file(out / "contact_sheet.png", png(contact_sheet(sheet)))
    findings = data.stored.found if data.stored else Findings()
    tables = {
        "guesses": pd.DataFrame(findings.guesses.items(), columns=["option", "guess"]),
        "left_out": pd.DataFrame(findings.left_out.items(), columns=["file", "why"]),
    }
    for name, table in tables.items() if data.stored else ():
        write_table(out / f"{name}.csv", table)
    parts = {"summary": summary, "figure": figure, "shown": shown, **tables}
    write_page(out / "report.html", "data", data=data, warnings=findings.warnings.values(), **parts)
    say(summary.to_string(index=False, float_format="{:.3g}".format))
