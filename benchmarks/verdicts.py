"""How often each probing task finds binding in a model without it, and in one with it."""

import argparse
import time

from benchmarks.planted import CASES, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()

    print(f"| task | false alarms in {arguments.seeds} seeds | binders found | seconds a seed |")
    print("|---|---|---|---|")
    for name in arguments.only:
        start = time.process_time()
        outcomes = [outcome(CASES[name], seed) for seed in range(arguments.seeds)]
        false_alarms, found = map(sum, zip(*outcomes, strict=True))
        seconds = (time.process_time() - start) / arguments.seeds
        print(f"| {name} | {false_alarms} | {found} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
