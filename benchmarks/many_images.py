"""Time to the first checkpoint, and peak memory, with 10,000 and 100,000 images (Linux)."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from datamodules.options import DataOptions
from datamodules.synthetic.generated import GeneratedScenes


def first_checkpoint(root: Path, run: Path) -> str:
    command = [sys.executable, "-m", "mvba", "train", f"--data.root={root}", f"--out={run}"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--trainer.checkpoint_every=1", "--wandb.mode=disabled"],
        stdout=subprocess.DEVNULL,
    )
    while not (run / "checkpoints/last.ckpt").exists():
        if process.poll() is not None:
            sys.exit("training failed")
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    status = Path(f"/proc/{process.pid}/status").read_text()
    process.kill()
    process.wait()
    return f"{seconds:.0f} s, {int(status.split('VmHWM:')[1].split()[0]) / 1024:.0f} MB"


def main() -> None:
    scenes = GeneratedScenes(DataOptions(train_scenes=None), "train")
    written = 0
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "data")
        root.mkdir()
        for count in (10_000, 100_000):
            for index in range(written, count):
                Image.fromarray(scenes[index].image).save(root / f"{index}.png", compress_level=1)
            written = count
            run = Path(folder, f"run{count}")
            print(
                f"{count:,} images: first start {first_checkpoint(root, run)}", end="", flush=True
            )
            (run / "checkpoints/last.ckpt").rename(run / "checkpoints/previous.ckpt")
            print(f"; resumed {first_checkpoint(root, run)}")


if __name__ == "__main__":
    main()
