"""All the GPU work, in order of value, and in pieces of --minutes.

Each part's output and time are kept in --out as it ends, and the same command goes on with the
parts that are left. Training goes on from where it was cut off, and the other parts are short.
"""

import argparse
import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from datamodules.utils.files import read_json, write_json

_SAVING = 30  # seconds that a part gets to save in
_HEADLINE_ARMS = {  # those of `table1` that test the paper's 71%
    "sound_baseline": {"model.variant": "baseline", "model.weighted_mean": True},
    "full": None,
    "baseline": None,
}


def parts(given: argparse.Namespace) -> dict[str, list[str]]:
    out = given.out
    speed = ["benchmarks.speed", "--only"]
    table1 = ["mvba", "study", "--config=table1", f"--out={out}/table1"]
    if given.root:
        table1.append(f"--data.root={given.root}")
    if given.published:
        table1.append(f"--published={given.published}")
    train = ["mvba", "train"]
    slot_attention = [*train, "--config=slot_attention_published", "--config=tetrominoes"]
    baselines = {"slot_attention": [*slot_attention, f"--out={out}/slot_attention"]}
    if given.coco:
        dinosaur = [*train, "--config=dinosaur", f"--data.root={given.coco}"]
        baselines["dinosaur"] = [*dinosaur, f"--out={out}/dinosaur"]
    variants = ["--variants", *(given.variants or ["full"])]
    tests = ["pytest", "-m", "gpu", "-k"]
    return {
        "graph_tests": [*tests, "graph or replay"],
        "other_tests": [*tests, "not (graph or replay or compiled)"],
        "steps": [*speed, "steps", *variants],
        "headline_one_seed": [*table1, "--seeds=1", f"--study.arms={json.dumps(_HEADLINE_ARMS)}"],
        "table1_one_seed": [*table1, "--seeds=1"],
        "train": [*train, f"--out={out}/train"],
        "host": [*speed, "host", "evaluation"],
        "paper_small": ["mvba", "study", "--config=paper_claims", f"--out={out}/paper_small"],
        "table1": table1,
        "study": ["mvba", "study", f"--out={out}/study"],
        "no_graph": [*speed, "steps", "--no-graph", *variants],
        "compiled_tests": [*tests, "compiled"],
        "compiled": [*speed, "steps", "--compile", *variants],
        "goals": [*speed, "scaling", "goals", f"--seeds={given.seeds}"],
        **baselines,
    }


def work_through(commands: dict[str, list[str]], out: Path, minutes: float) -> bool:
    """Runs the commands that have not passed yet, and returns whether all have.

    A part's `seconds` add up over its pieces, until it fails.
    """
    deadline = time.monotonic() + 60 * minutes - _SAVING
    file = out / "results.json"
    results = read_json(file) if file.exists() else {}
    out.mkdir(parents=True, exist_ok=True)
    for name, words in commands.items():
        before = results.get(name, {})
        began = time.monotonic()
        if before.get("state") == "passed" or began > deadline:
            continue
        with (out / f"{name}.log").open("a") as log:
            process = subprocess.Popen([sys.executable, "-m", *words], stdout=log, stderr=log)
        try:
            status = process.wait(None if math.isinf(deadline) else deadline - began)
            state = "failed" if status else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            state = "cut off" if process.wait() else "passed"
        earlier = before["seconds"] if before.get("state") == "cut off" else 0
        results[name] = {"state": state, "seconds": round(earlier + time.monotonic() - began, 1)}
        write_json(file, results)
        print(name, json.dumps(results[name]), flush=True)
    return all(results.get(name, {}).get("state") == "passed" for name in commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=9, help="of this piece; inf for no end")
    parser.add_argument("--root", help="the published data set; default: synthetic scenes")
    parser.add_argument("--published", help="the folder of the published scores and losses")
    parser.add_argument("--coco", help="COCO's folder, for the full run of DINOSAUR")
    parser.add_argument("--variants", nargs="+", help="whose steps to time; default: full")
    parser.add_argument("--seeds", type=int, default=5, help="of the time to a good model")
    parser.add_argument("--only", nargs="+", metavar="PART")
    given = parser.parse_args()
    commands = parts(given)
    if unknown := set(given.only or ()) - commands.keys():
        parser.error(f"--only: {min(unknown)} is not one of {', '.join(commands)}")
    if not torch.cuda.is_available():
        sys.exit("no CUDA device is available")
    chosen = {name: commands[name] for name in given.only or commands}
    sys.exit(not work_through(chosen, given.out, given.minutes))


if __name__ == "__main__":
    main()
