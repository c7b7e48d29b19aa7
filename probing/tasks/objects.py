"""One object: does a combination of concepts need directions of its own?"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from datamodules.readers.labelled import ImageFiles, read_labelled_images
from datamodules.synthetic.stimuli import Images, single_objects
from probing.measures.arrays import Design, Repeats, balanced_design
from probing.measures.binding import Measurement, measure
from probing.measures.parallel import side_by_side
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, figure_of, models
from probing.plotting.panels import literal, panels
from probing.plotting.words import tested_models, where
from probing.result import Result, Row
from probing.tasks.base import (
    Logged,
    Picture,
    Progress,
    Subject,
    Task,
    features_of_baselines,
    pooled_features,
    quiet,
)

# Each column's title, and the columns of its band.
_SHOWN = {
    "rank_matched": ("rank-matched score (band: null)", ("null_low", "null_high")),
    "tail_energy": ("tail energy (band: null)", ("tail_null_low", "tail_null_high")),
    "conjunction_share": ("conjunction share", ("share_low", "share_high")),
    "delta_accuracy": ("ΔAcc, linear", ("delta_low", "delta_high")),
    "mlp_delta_accuracy": ("ΔAcc, MLP", ("mlp_delta_low", "mlp_delta_high")),
    "delta_log_loss": ("log-loss of union less raw probe", ()),
}
_LOGGED = ("rank_matched", "tail_energy", "delta_accuracy", "conjunction_share")


class ObjectTask(Task):
    """Tests whether the code of one object is additive. That is no test of binding."""

    table = "layers"
    title = "One object: does a combination of features need directions of its own?"
    caption = (
        "The conjunction share is the part of the differences between classes that adding up the "
        "features' effects cannot explain. Any nonlinear function of a bag of features has some, "
        "so it does not show that two objects are kept apart. The rank-matched score and the tail "
        "energy are the binding paper's measures. Their band is their range on additive features "
        "with the same noise, which is a guide and not a test."
    )
    figure_file = "geometry"
    score = ("conjunction_share", "share_low", "share_high")
    score_name = "conjunction share"
    verdict = "bound"
    reads = "labels"

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        self.images: Images
        if files.labels:
            folder = files.images or files.labels.parent
            columns = options.concepts, options.groups
            paths, labels = read_labelled_images(files.labels, folder, *columns)
            repeats = Repeats(labels.stimuli, labels.spare)
            self.design = balanced_design(labels.concepts, options.seed, files.labels, repeats)
            self.images = ImageFiles(paths, options.image_size)
            self.concepts = list(labels.concepts)
            self.notes = labels.notes + self.design.notes()
        else:
            concepts = options.concepts or ["colour", "shape"]
            self.concepts = [name.replace("color", "colour") for name in concepts]
            self.images, classes = single_objects(self.canvas, self.concepts, options.single_images)
            self.design = balanced_design(classes, options.seed)

    @staticmethod
    def applies(options: ProbeOptions, files: Files) -> bool:
        """Returns whether the task can run.

        The user's own pairs take the place of all synthetic images.
        """
        return bool(files.labels or not files.pairs)

    def measure(self, subject: Subject) -> list[Row]:
        features = pooled_features(self.images, subject)
        name = subject.backbone.name
        return layer_rows(name, features, self.design, self.options, subject.progress)

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        rows = []
        for name, values in features_of_baselines(self.images, progress).items():
            rows += layer_rows(name, {name: values}, self.design, options, progress)
        return rows

    def samples(self) -> dict[str, list[tuple[str, NDArray[np.uint8]]]]:
        rows = self.design.rows[0, :: 1 + self.design.rows.shape[1] // 7][:10]
        return {" × ".join(self.concepts): [("", self.images[row]) for row in rows.tolist()]}

    def pictures(self, result: Result) -> list[Picture]:
        gaps = ["delta_accuracy", *["mlp_delta_accuracy"] * self.options.mlp, "delta_log_loss"]
        return [
            Picture(
                "Principal angles between the joint probe and the features' own probes",
                _angle_maps(result.angles),
                "Dark cells are directions of the joint probe that the single features span "
                "already. Bright ones are its own, which a code for conjunctions has, and so does "
                "a probe that is badly determined.",
                "angles",
            ),
            Picture(
                "Is anything lost outside the features' own directions?",
                figure_of(column_panels(result.layers, gaps)),
                "ΔAcc is the held-out accuracy of a joint probe on all directions, less that of "
                "one on the features' own. It is 0 when both are perfect, even for a purely "
                "conjunctive code. The log-loss still differs there.",
                "function",
            ),
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in tested_models(table):
            if not rows["bound"].any():
                yield f"{name} is not shown to code one object as more than a sum of its features."
                continue
            answer = f"{name}'s code for one object is not additive "
            answer += where(rows["layer"], rows["bound"])
            share = rows.loc[rows["bound"], "conjunction_share"].max()
            if not np.isnan(share):
                answer += f" (up to {share:.1%} of the differences between classes)"
            yield f"{answer}. A bag of features can be so too."

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return column_panels(table, ["rank_matched", "tail_energy", "conjunction_share"])

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            yield from (f"{name}: {text}" for text in _on_layers(rows, table))
        if dropped := table["dropped"].iloc[0]:
            total = dropped + table["images"].iloc[0]
            yield f"Balancing the labels cost {dropped:,} of {total:,} images."

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            for name in _LOGGED:
                yield row.backbone, f"{row.layer}/{name}", getattr(row, name)


def layer_rows(
    name: str,
    features: Mapping[str, Any],
    design: Design,
    options: ProbeOptions,
    progress: Progress = quiet,
) -> list[Row]:
    """Measures each layer's vectors, and returns a row for each."""
    count = len(features)
    resamples = max(1999, 100 * count)

    def measured(layer: str) -> Measurement:
        settings = options.seed, options.l2, options.surrogates, options.mlp
        return measure(features[layer], design, f"{name}, layer {layer}", *settings, resamples)

    rows: list[Row] = []
    measurements = side_by_side(measured, list(features))
    for number, (measurement, layer) in enumerate(zip(measurements, features, strict=True), 1):
        rows.append(
            {"backbone": name, "layer": layer, **vars(measurement), "depth": number / count}
        )
        progress(f"{name}: linear probes", number, count)
    for row in rows:
        row["standard_error"] = (row["share_high"] - row["share_low"]) / (2 * 1.96)
        row |= {"unbound": 0.0, "binds": False}  # one object cannot show that
    return rows


def column_panels(table: pd.DataFrame, columns: list[str]) -> list[Panel]:
    """Returns a plot over the layers for each of these columns."""
    return [by_depth(table, column, *_SHOWN[column]) for column in columns]


def _angle_maps(angles: pd.DataFrame) -> Figure | None:
    rows_by_model = dict(models(angles))
    if not rows_by_model:
        return None
    figure, axes = panels(len(rows_by_model), size=(3.7, 3.1))
    for axis, (name, rows) in zip(axes, rows_by_model.items(), strict=True):
        grid = rows.pivot(index="number", columns="layer", values="radians")[rows["layer"].unique()]
        extent = -0.5, grid.shape[1] - 0.5, 0.5, len(grid) + 0.5
        image = axis.imshow(
            np.degrees(grid), vmin=0, vmax=90, aspect="auto", origin="lower", extent=extent
        )
        axis.set_xticks(range(grid.shape[1]), map(literal, grid), rotation=60, ha="right", size=8)
        axis.set(title=literal(name), ylabel="angle number")
        axis.grid(False)
    figure.colorbar(image, ax=axes, label="degrees")
    return figure


def _on_layers(rows: pd.DataFrame, table: pd.DataFrame) -> Iterator[str]:
    shares = rows.dropna(subset="conjunction_share")
    if len(shares):
        top = shares.loc[shares["conjunction_share"].idxmax()]
        yield (
            f"the conjunction share is highest at {top['layer']}: {top['conjunction_share']:.3f}, "
            f"95% interval {top['share_low']:.3f} to {top['share_high']:.3f}"
            f"{baselines_text(table, 'conjunction_share')}."
        )
    yield f"the binding paper's rule is met in {rows['paper_rule'].sum()} of {len(rows)} layers."
    if at_ceiling := rows["at_ceiling"].sum():
        yield f"in {at_ceiling} layers both probes are at the ceiling, so ΔAcc cannot show binding."
    weak = rows.loc[rows["near_chance"], "layer"]
    if len(weak):
        yield f"the probes are near chance in {', '.join(weak)}, so their geometry means little."
