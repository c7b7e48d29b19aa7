"""Figures of probing results. Models with different layers share an axis of relative depth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from datamodules.utils.errors import require
from probing.backbones.floors import FLOORS
from probing.report.panels import literal, panels
from probing.result import Result

_FLOOR_STYLES = dict(zip(FLOORS, ("--", ":", "-."), strict=True))
_BANDS = {
    "rank_matched": ("null_low", "null_high"),
    "tail_energy": ("tail_null_low", "tail_null_high"),
    "conjunction_share": ("share_low", "share_high"),
    "delta_accuracy": ("delta_low", "delta_high"),
    "mlp_delta_accuracy": ("mlp_delta_low", "mlp_delta_high"),
    **{key: (f"{key}_low", f"{key}_high") for key in ("auc", "matched_auc", "same_class_auc")},
}
_TITLES = {
    "rank_matched": "rank-matched score (band: null)",
    "tail_energy": "tail energy (band: null)",
    "conjunction_share": "conjunction share",
    "delta_accuracy": "ΔAcc, linear",
    "mlp_delta_accuracy": "ΔAcc, MLP",
    "delta_log_loss": "log-loss of union less raw probe",
}


def models(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield from table[~table["backbone"].isin(FLOORS)].groupby("backbone", sort=False)


def _draw(
    axis: Any, table: pd.DataFrame, column: str, title: str, order: Sequence[str] = ()
) -> None:
    found = list(models(table))
    for number, (name, rows) in enumerate(found):
        colour = f"C{order.index(name) if order else number}"
        axis.plot(rows["depth"], rows[column], marker=".", color=colour, label=literal(name))
        if column in _BANDS:
            low, high = (rows[key].astype(float) for key in _BANDS[column])
            axis.fill_between(rows["depth"], low, high, color=colour, alpha=0.2, linewidth=0)
    for name, style in _FLOOR_STYLES.items():
        for value in table.loc[table["backbone"] == name, column].dropna()[:1]:
            axis.axhline(value, color="0.45", linestyle=style, linewidth=1, label=name)
    axis.set(title=title, xlabel="relative depth")
    if len({tuple(rows["layer"]) for _, rows in found}) == 1:
        rows = found[0][1][:: 1 + len(found[0][1]) // 17]
        axis.set_xticks(rows["depth"], map(literal, rows["layer"]), rotation=60, ha="right", size=8)
        axis.set_xlabel("")


def _with_legend(figure: Figure) -> Figure:
    entries = {
        label: handle
        for axis in figure.axes
        for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
    return figure


def by_layer(layers: pd.DataFrame, columns: list[str]) -> Figure:
    figure, axes = panels(len(columns), size=(3.7, 3.3))
    for axis, column in zip(axes, columns, strict=True):
        _draw(axis, layers, column, _TITLES[column])
    return _with_legend(figure)


def _pair_panels(pairs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each variant, at the smallest number of objects."""
    if pairs["objects"].notna().any():
        pairs = pairs[pairs["objects"].isna() | (pairs["objects"] == pairs["objects"].min())]
    return {
        f"AUC, {variant}{' (control)' * bool(rows['control'].iloc[0])}": rows
        for variant, rows in pairs.groupby("variant", sort=False)
    }


def _draw_auc(axis: Any, rows: pd.DataFrame, title: str) -> None:
    _draw(axis, rows, "auc", title)
    axis.set_ylim(min(0.45, rows["auc"].min() - 0.02), 1.02)


def by_variant(pairs: pd.DataFrame) -> Figure:
    """The paper's figure 7, and the last layer's AUC against the number of objects."""
    shown, counted = _pair_panels(pairs), pairs["objects"].nunique() > 1
    figure, axes = panels(len(shown) + counted, size=(3.7, 3.1))
    for axis, (title, rows) in zip(axes, shown.items(), strict=False):
        _draw_auc(axis, rows, title)
    if counted:
        variant = pairs["variant"].iloc[0]
        for _, rows in models(pairs[(pairs["variant"] == variant) & (pairs["depth"] == 1)]):
            axes[-1].plot(rows["objects"], rows["auc"], marker="o")
            axes[-1].fill_between(rows["objects"], rows["auc_low"], rows["auc_high"], alpha=0.2)
        axes[-1].set(title=f"AUC, {variant}, last layer", xlabel="objects")
        axes[-1].set_xticks(pairs["objects"].unique())
    return _with_legend(figure)


def by_depth(result: Result) -> Figure | None:
    """All models against relative depth, on the ladder and on patches."""
    shown = {"ladder: mean AUC": (result.ladder, "auc"), "patches: AUC": (result.patches, "auc")}
    shown["at equal distance"] = result.patches, "matched_auc"
    shown["within one class"] = result.patches, "same_class_auc"
    if not (shown := {title: own for title, own in shown.items() if len(own[0])}):
        return None
    figure, axes = panels(len(shown), columns=4, size=(3.3, 3.3))
    order = list(dict.fromkeys(name for table, _ in shown.values() for name, _ in models(table)))
    for axis, (title, (table, column)) in zip(axes, shown.items(), strict=True):
        _draw(axis, table, column, title, order)
    return _with_legend(figure)


def by_caption(captions: pd.DataFrame) -> Figure:
    tests = list(captions.groupby("test", sort=False))
    figure, axes = panels(len(tests), columns=4, size=(2.8, 3.0))
    for axis, (test, rows) in zip(axes, tests, strict=True):
        for name, own in models(rows):
            axis.plot(own["objects"], own["accuracy"], marker="o", label=literal(name))
            axis.fill_between(own["objects"], own["ci_low"], own["ci_high"], alpha=0.2)
        axis.axhline(0.5, color="0.45", linestyle=":", linewidth=1)
        axis.set(title=test, xlabel="objects", xticks=rows["objects"].unique(), ylim=(0, 1.02))
    return _with_legend(figure)


def patch_maps(result: Result, name: str, image: Any, place: tuple[float, float]) -> Figure:
    """Where each layer of one model puts the rest of the marked patch's object."""
    maps = {layer: values for (own, layer), values in result.maps.items() if own == name}
    figure, axes = panels(1 + len(maps), columns=7, size=(1.5, 1.7))
    for axis, (title, values) in zip(axes, {"image": image, **maps}.items(), strict=True):
        axis.imshow(values, extent=(0, 1, 1, 0), vmin=0, vmax=1, cmap="magma", interpolation="none")
        axis.plot(place[1], place[0], "+", color="cyan")
        axis.set_title(literal(title), size=9)
        axis.set_axis_off()
    return figure


def angle_maps(angles: pd.DataFrame) -> Figure | None:
    if not (found := list(models(angles))):
        return None
    figure, axes = panels(len(found), size=(3.7, 3.1))
    for axis, (name, rows) in zip(axes, found, strict=True):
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


def plot(results: Mapping[str, Result]) -> Figure:
    """Score, tail energy, conjunction share and each variant's AUC, for results by name."""
    require(isinstance(results, Mapping) and results, "plot takes {name: result}")

    def joined(table: str) -> pd.DataFrame:
        parts = []
        for name, result in results.items():
            rows = getattr(result, table)
            own = [model for model, _ in models(rows)]
            labels = {model: f"{name}: {model}" if len(own) > 1 else name for model in own}
            parts.append(rows.assign(backbone=rows["backbone"].replace(labels)))
        return pd.concat([part for part in parts if len(part)] or parts)

    layers, shown = joined("layers"), _pair_panels(joined("pairs"))
    columns = ["rank_matched", "tail_energy", "conjunction_share"] if len(layers) else []
    figure, axes = panels(len(columns) + len(shown), size=(3.7, 3.1))
    for axis, column in zip(axes, columns, strict=False):
        _draw(axis, layers, column, _TITLES[column])
    for axis, (title, rows) in zip(axes[len(columns) :], shown.items(), strict=True):
        _draw_auc(axis, rows, title)
    return _with_legend(figure)
