"""One object: does a combination of concepts need directions of its own?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from datamodules.synthetic.stimuli import Images
from probing.measures.arrays import Design
from probing.measures.binding import Measurement, measure
from probing.measures.parallel import side_by_side
from probing.measures.verdicts import add_verdicts
from probing.options import ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, models
from probing.plotting.panels import literal, panels
from probing.plotting.words import tested_models, where
from probing.result import Row
from probing.tasks.base import Logged, PooledTask, Progress, quiet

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


@dataclass
class ObjectTask(PooledTask):
    images: Images
    design: Design
    table = "layers"
    verdict = "bound"

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]:
        return layer_rows(name, features, self.design, options, progress)

    def judge(self, rows: list[Row]) -> None:
        """`layer_rows` has done that, since features that come without images need it too."""

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        claim = "a single object as more than the sum of its features"
        for name, rows in tested_models(table):
            if not rows["bound"].any():
                yield f"{name} is not shown to code {claim}."
                continue
            answer = f"{name} codes {claim} {where(rows['layer'], rows['bound'])}"
            share = rows.loc[rows["bound"], "conjunction_share"].max()
            if not np.isnan(share):
                answer += f" (up to {share:.1%} of the differences between classes)"
            yield f"{answer}."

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
    """`bound` is corrected over the layers, by Holm's method."""
    count = len(features)
    draws = max(1999, 100 * count)

    def measured(layer: str) -> Measurement:
        settings = options.seed, options.l2, options.surrogates, options.mlp
        return measure(features[layer], design, f"{name}, layer {layer}", *settings, draws)

    rows: list[Row] = []
    measurements = side_by_side(measured, list(features))
    for number, (measurement, layer) in enumerate(zip(measurements, features, strict=True), 1):
        rows.append(
            {"backbone": name, "layer": layer, **vars(measurement), "depth": number / count}
        )
        progress(f"{name}: linear probes", number, count)
    add_verdicts(rows, "bound")
    return [row | {"unbound": 0.0, "binds": row["bound"]} for row in rows]


def column_panels(table: pd.DataFrame, columns: list[str]) -> list[Panel]:
    return [by_depth(table, column, *_SHOWN[column]) for column in columns]


def angle_maps(angles: pd.DataFrame) -> Figure | None:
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
    yield f"the paper's rule finds binding in {rows['paper_rule'].sum()} of {len(rows)} layers."
    if at_ceiling := rows["at_ceiling"].sum():
        yield f"in {at_ceiling} layers both probes are at the ceiling, so ΔAcc cannot show binding."
    weak = rows.loc[rows["near_chance"], "layer"]
    if len(weak):
        yield f"the probes are near chance in {', '.join(weak)}, so their geometry means little."
