"""Resident memory over a run of ten times the default length (Linux). Takes train's options."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

_STEPS = 20_000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mvba", "train", f"--trainer.max_steps={_STEPS}"]
        process = subprocess.Popen(
            [*command, "--out", folder, *sys.argv[1:]], stdout=subprocess.DEVNULL
        )
        metrics = Path(folder, "metrics.csv")
        mark = _STEPS // 10
        while process.poll() is None:
            time.sleep(0.5)
            newest = (
                metrics.read_text().splitlines()[-1].partition(",")[0] if metrics.exists() else ""
            )
            if newest.isdigit() and int(newest) >= mark:
                status = Path(f"/proc/{process.pid}/status").read_text()
                print(
                    f"step {mark}: {int(status.split('VmRSS:')[1].split()[0]) / 1024:.0f} MB",
                    flush=True,
                )
                mark += _STEPS // 10
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
