"""The tables and the forest plot of docs/power_law.md, from the studies that are there.

It also scores each trained `full` with α = 1 and probes `baseline` and `full`, once.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.study.analysis import analyse
from mvba.study.options import Plan
from mvba.study.scores import read_scores
from mvba.study.statistics import by_seed
from probing.panels import panels

STUDIES = ["power_law", "controls", "power_law_textured", "power_law_plain"]
METRICS = ["paper_mse", "fg_ari", "miou", "conjunction_error", "miss_rate"]
PROBE = ["--variants=original,swapped", "--mlp=false", "--surrogates=0", "--cache=null"]
DECODED = {"baseline": "slot_attention", "full": "what"}  # the layer that the decoder receives


def once(proof: Path, *command: object) -> Path:
    """Runs an mvba command, unless the file that it writes is there. Returns that file's folder."""
    if not proof.exists():
        call = [sys.executable, "-m", "mvba", *map(str, command), f"--out={proof.parent}"]
        subprocess.run(call, check=True, stdout=sys.stderr)
    return proof.parent


def against_full(comparisons: pd.DataFrame) -> pd.DataFrame:
    """Every metric of the planned contrasts."""
    planned = comparisons.query("planned")[["a", "b"]]
    return planned.merge(comparisons.query("unit == 'seed' and metric in @METRICS"))


def alpha_one(runs: Path) -> pd.DataFrame:
    inputs, metrics = [], LOWER_IS_BETTER | HIGHER_IS_BETTER
    for run in sorted(runs.glob("power_law/cells/full-seed*")):
        scored = once(runs / "alpha_one" / run.name / "meta.json", "evaluate", run, "--alpha=1")
        for arm, source in (("alpha_one", scored), ("full", run)):
            inputs.append(replace(read_scores(source, metrics), arm=arm))
    return analyse(inputs, Plan(["alpha_one", "full"], [("alpha_one", "full")])).comparisons


def median_alphas(runs: Path) -> pd.DataFrame:
    """Of each trained `full`, over the test set's slots in use."""
    rows = {}
    for run in sorted(runs.glob("power_law/cells/full-seed*")):
        with np.load(run / "evaluation" / "examples.npz") as file:
            rows[run.name] = {s: np.median(file[f"all_alpha_{s}"]) for s in ("where", "what")}
    return pd.DataFrame(rows)


def probes(runs: Path) -> pd.DataFrame:
    """A row for each arm, layer and seed."""
    found = {}
    for arm, last in DECODED.items():
        layers = list(dict.fromkeys(["slot_attention", last]))
        seeds = {str(r): r.name.split("seed")[1] for r in runs.glob(f"power_law/cells/{arm}-seed*")}
        options = [f"--backbone={run}" for run in sorted(seeds)] + [f"--layers={','.join(layers)}"]
        proof = runs / "probes" / f"{arm}-{len(seeds)}seeds" / "report.html"
        out = once(proof, "probe", *options, *PROBE)
        keys = ["layer", "backbone"]
        share = pd.read_csv(out / "layers.csv").set_index(keys)[["conjunction_share"]]
        auc = pd.read_csv(out / "pairs.csv").pivot(index=keys, columns="variant", values="auc")
        found[arm] = share.join(auc.add_prefix("auc_")).loc[layers].rename(index=seeds)
    return pd.concat(found, names=["arm", "layer", "seed"]).sort_index()


def probe_changes(table: pd.DataFrame) -> pd.DataFrame:
    """`full`'s decoded slots less the baseline's, and less its own before WHERE and WHAT."""
    rows, after = [], table.loc["full", "what"]
    for arm in DECODED:
        for name, before in table.loc[arm, "slot_attention"].items():
            row = by_seed(before.to_numpy(), after[name].to_numpy(), False, margin=5, family=1)
            ends = [row[key] * row["mean_a"] / 100 for key in ("ci_low", "ci_high")]
            change = "{:+.3f} [{:+.3f}, {:+.3f}]".format(-row["mean_diff"], *ends)
            rows.append({"from": f"{arm}, slot_attention", "measure": name, "change": change})
    return pd.DataFrame(rows).pivot(index="from", columns="measure", values="change")


def effects(rows: pd.DataFrame) -> pd.DataFrame:
    text = "{improvement_percent:+.1f} [{ci_low:+.1f}, {ci_high:+.1f}] {limit}"
    cells = rows.assign(text=[text.format(**row) for row in rows.to_dict("records")])
    table = cells.pivot(index=["study", "a"], columns="metric", values="text").filter(METRICS)
    primary = rows.query("metric == 'paper_mse'").set_index(["study", "a"])
    return primary[["n", "p_holm", "verdict", "seeds_needed"]].join(table)


def save_forest(rows: pd.DataFrame, path: Path) -> None:
    labels = list(dict.fromkeys(rows["label"]))
    figure, axes = panels(3, size=(3.6, 1.2 + 0.33 * len(labels)))
    for axis, metric in zip(axes, ["paper_mse", "miou", "conjunction_error"], strict=True):
        axis.axvspan(-5, 5, color="0.92")
        axis.axvline(0, color="0.3", linewidth=1)
        for row in rows[rows["metric"] == metric].itertuples():
            y, colour = labels.index(row.label), f"C{STUDIES.index(row.study)}"
            axis.plot([row.ci_low, row.ci_high], [y, y], color=colour, linewidth=2)
            axis.plot(row.improvement_percent, y, "s", color=colour)
        axis.set_yticks(range(len(labels)), labels if axis is axes[0] else [])
        axis.set(title=metric, ylim=(len(labels) - 0.5, -0.5))
    figure.supxlabel("gain of full, in % of the other's mean (95% interval over seeds)", size=10)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help=f"holds the folders {', '.join(STUDIES)}")
    runs = parser.parse_args().runs
    studies = [name for name in STUDIES if (runs / name / "comparisons.csv").exists()]
    if "power_law" not in studies:
        sys.exit(f"{runs / 'power_law'}: no study is there; run mvba study --config power_law")
    parts = [(name, pd.read_csv(runs / name / "comparisons.csv")) for name in studies]
    parts.insert(1, ("power_law", alpha_one(runs)))
    rows = pd.concat([against_full(part).assign(study=name) for name, part in parts])
    rows = rows.fillna({"limit": ""}).assign(label=lambda r: r["a"] + " (" + r["study"] + ")")
    seeds = pd.concat({name: pd.read_csv(runs / name / "seeds.csv") for name in studies})
    seeds = seeds.droplevel(1).rename_axis("study").filter(["arm", "seed", *METRICS])
    seeds.to_csv(runs / "power_law.csv", float_format="%.6g")
    save_forest(rows, runs / "power_law.png")
    means = seeds.groupby(["study", "arm"], sort=False)[METRICS].mean()
    probed = probes(runs)
    for table in (
        effects(rows),
        means,
        median_alphas(runs),
        probed.groupby(["arm", "layer"]).mean(),
        probe_changes(probed),
    ):
        print(table.to_string(float_format="{:.4g}".format), end="\n\n")


if __name__ == "__main__":
    main()
