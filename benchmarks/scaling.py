"""Times the search for leaks and the pairing of video predictions, at two sizes."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.leaks import synthetic_scenes
from datamodules import DataOptions, SceneDataModule
from datamodules.readers.label_files import LabelFiles
from datamodules.readers.signatures import candidates, is_exact_copy, signature_of

_FRAMES = 20


def leak_search(count: int) -> float:
    """Returns the seconds to compare `count` training images with a quarter as many test images.

    Reading each image once is left out, since that would hide how the comparison grows.
    """
    images = itertools.islice(synthetic_scenes(), count + count // 4)
    known, tests = np.split(np.stack(list(map(signature_of, images))), [count])
    start = time.process_time()
    is_exact_copy(tests, known)
    list(candidates(tests, known))
    return time.process_time() - start


def video_pairing(videos: int) -> float:
    """Returns the seconds to pair the frames of videos whose files all have the same names."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = []
        for video, frame in itertools.product(range(videos), range(_FRAMES)):
            file = f"clip{video}/{frame:05}.png"
            for kind in ("images", "masks", "predicted"):
                (folder / kind / file).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.tri(8, dtype=np.uint8)).save(folder / kind / file)
            rows.append((f"images/{file}", f"masks/{file}", "test", f"clip{video}", frame))
        columns = ["image", "mask", "split", "video", "frame"]
        pd.DataFrame(rows, columns=columns).to_csv(folder / "list.csv", index=False)
        data = SceneDataModule(DataOptions(root=str(folder / "list.csv")))
        stored = data.stored
        start = time.process_time()
        LabelFiles(folder / "predicted", stored, 0, data.options)
        return time.process_time() - start


def main() -> None:
    jobs: dict[str, tuple[Callable[[int], float], int]] = {
        "search for leaks": (leak_search, 4000),
        "pairing of video predictions": (video_pairing, 30),
    }
    print("job,size,seconds,seconds at ten times the size,ratio")
    for name, (job, size) in jobs.items():
        small, large = job(size), job(10 * size)
        print(f"{name},{size},{small:.2f},{large:.2f},{large / small:.1f}", flush=True)


if __name__ == "__main__":
    main()
