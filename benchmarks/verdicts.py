"""How often each probing task finds binding in a model without it, and in one with it."""

import argparse
import time

from benchmarks.planted import CASES, RIVALS_ONLY, outcome


def main() -> None:
    every = CASES | RIVALS_ONLY
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    arguments = parser.parse_args()

    print("case,seeds,false alarms,binders found,seconds a seed")
    for name in arguments.only:
        start = time.process_time()
        outcomes = [outcome(every[name], seed, name in CASES) for seed in range(arguments.seeds)]
        false_alarms, found = map(sum, zip(*outcomes, strict=True))
        seconds = (time.process_time() - start) / arguments.seeds
        counts = f"{arguments.seeds},{false_alarms},{found if name in CASES else ''}"
        print(f'"{name}",{counts},{seconds:.1f}', flush=True)


if __name__ == "__main__":
    main()
