"""The tables and the forest plot of docs/findings.md, from the studies that are there.

It also scores each trained `full` with α = 1, and probes three of the variants, once.
"""

import argparse
import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.report.comparison_figures import draw_intervals
from mvba.study.analysis import analyse
from mvba.study.options import Plan
from mvba.study.postprocessing import as_scored
from mvba.study.scores import read_scores
from mvba.study.statistics import by_seed
from probing.plotting.panels import panels

STUDIES = ["power_law", "controls", "power_law_textured", "power_law_plain"]
METRICS = ["paper_mse", "fg_ari", "miou", "conjunction_error", "miss_rate"]
MARGIN = Plan.margin  # the studies leave it at its default
PROBE = ["--variants=original,swapped", "--mlp=false", "--surrogates=0", "--cache=null"]
# The layer that the decoder receives.
DECODED = {"baseline": "slot_attention", "full_fixed": "what", "full": "what"}


def once(proof: Path, *command: object) -> Path:
    """Runs an mvba command, unless the file that it writes is there. Returns that file's folder."""
    if not proof.exists():
        call = [sys.executable, "-m", "mvba", *map(str, command), f"--out={proof.parent}"]
        subprocess.run(call, check=True, stdout=sys.stderr)
    return proof.parent


def finished(study: Path, arm: str) -> dict[int, Path]:
    """Returns the arm's run folders that the study's report counts, by seed."""
    seeds = pd.read_csv(study / "seeds.csv").query("arm == @arm")["seed"]
    return {seed: study / "cells" / f"{arm}-seed{seed}" for seed in seeds}


def against_full(comparisons: pd.DataFrame) -> pd.DataFrame:
    """Returns every metric of the planned contrasts."""
    planned = comparisons.query("planned")[["a", "b"]]
    return planned.merge(comparisons.query("unit == 'seed' and metric in @METRICS"))


def alpha_one(runs: Path) -> pd.DataFrame:
    inputs = []
    metrics = LOWER_IS_BETTER | HIGHER_IS_BETTER
    for run in finished(runs / "power_law", "full").values():
        scored = once(runs / "alpha_one" / run.name / "meta.json", "evaluate", run, "--alpha=1")
        for arm, source in (("alpha_one", scored), ("full", run)):
            inputs.append(replace(read_scores(source, metrics), arm=arm))
    plan = Plan(["alpha_one", "full"], [("alpha_one", "full")])
    return analyse(inputs, plan, as_scored(inputs)).comparisons


def median_alphas(runs: Path, studies: list[str]) -> pd.DataFrame:
    """Returns each model's median α over the test set's slots in use,
    with a column for each seed.
    """
    rows = {}
    for study, arm in itertools.product(studies, ("full", "below_one", "gain")):
        for seed, run in finished(runs / study, arm).items():
            with np.load(run / "evaluation" / "examples.npz") as file:
                for stream in ("where", "what"):
                    rows[study, arm, stream, seed] = np.median(file[f"all_alpha_{stream}"])
    return pd.Series(rows).unstack()


def probes(runs: Path) -> pd.DataFrame:
    """Returns a row for each arm, layer and seed."""
    by_arm = {}
    for arm, last in DECODED.items():
        layers = list(dict.fromkeys(["slot_attention", last]))
        seeds = {str(run): seed for seed, run in finished(runs / "power_law", arm).items()}
        options = [f"--backbone={run}" for run in seeds] + [f"--layers={','.join(layers)}"]
        proof = runs / "probes" / f"{arm}-{len(seeds)}seeds" / "report.html"
        out = once(proof, "probe", *options, *PROBE)
        keys = ["layer", "backbone"]
        share = pd.read_csv(out / "layers.csv").set_index(keys)[["conjunction_share"]]
        auc = pd.read_csv(out / "pairs.csv").pivot(index=keys, columns="variant", values="auc")
        by_arm[arm] = share.join(auc.add_prefix("auc_")).loc[layers].rename(index=seeds)
    return pd.concat(by_arm, names=["arm", "layer", "seed"]).sort_index()


def probe_changes(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the scores of `full`'s decoded slots less the other arms', and less its own before
    WHERE and WHAT.
    """
    rows = []
    for arm, layer in (DECODED | {"full": "slot_attention"}).items():
        before, after = table.loc[arm, layer].align(table.loc["full", "what"], join="inner")
        for name in before:
            row = by_seed(before[name].to_numpy(), after[name].to_numpy(), False, MARGIN, family=1)
            ends = [row[key] * abs(row["mean_a"]) / 100 for key in ("ci_low", "ci_high")]
            change = "{:+.3f} [{:+.3f}, {:+.3f}]".format(-row["mean_diff"], *ends)
            rows.append({"from": f"{arm}, {layer}", "measure": name, "change": change})
    return pd.DataFrame(rows).pivot(index="from", columns="measure", values="change")


def effects(rows: pd.DataFrame) -> pd.DataFrame:
    text = "{improvement_percent:+.1f} [{ci_low:+.1f}, {ci_high:+.1f}] {limit}"
    cells = rows.assign(text=[text.format(**row) for row in rows.to_dict("records")])
    table = cells.pivot(index=["study", "a"], columns="metric", values="text").filter(METRICS)
    primary = rows.query("metric == 'paper_mse'").set_index(["study", "a"])
    return primary[["n", "p_holm", "verdict", "detectable_percent", "seeds_needed"]].join(table)


def save_forest(rows: pd.DataFrame, path: Path) -> None:
    studies = dict(zip(rows["label"], rows["study"], strict=True))
    labels = list(studies)
    colours = [f"C{STUDIES.index(name)}" for name in studies.values()]
    figure, axes = panels(3, size=(3.6, 1.2 + 0.33 * len(labels)))
    for axis, metric in zip(axes, ["paper_mse", "miou", "conjunction_error"], strict=True):
        own = rows[rows["metric"] == metric].set_index("label").reindex(labels)
        draw_intervals(axis, own, MARGIN, colours)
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
        median_alphas(runs, studies),
        probed.groupby(["arm", "layer"]).mean(),
        probe_changes(probed),
    ):
        print(table.to_string(float_format="{:.4g}".format), end="\n\n")


if __name__ == "__main__":
    main()
