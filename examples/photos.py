"""Writes photos/: crops of four photographs that scikit-image ships, and the whole ones."""

import random
from pathlib import Path

from PIL import Image
from skimage import data

if __name__ == "__main__":
    rng = random.Random(0)
    for split in ("train", "test"):
        Path("photos", split).mkdir(parents=True, exist_ok=True)
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = Image.fromarray(getattr(data, name)())
        photo.save(f"photos/test/{name}.jpg")
        for number in range(30):
            side = int(min(photo.size) * rng.uniform(0.6, 1))
            left, top = (rng.randint(0, length - side) for length in photo.size)
            photo.crop((left, top, left + side, top + side)).save(
                f"photos/train/{name}{number}.jpg"
            )
