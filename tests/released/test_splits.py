"""Runs that began before manifests keep their splits, which are found by their fingerprints.

splits.json has the names that the readers of each release gave, in order, to the sets below. The
sizes of the files are put in here, since they depend on the PNG encoder.
"""

import hashlib
import zlib
from pathlib import Path

import pytest

from datamodules import DataOptions
from mvba.migrate.manifests import data_as_it_was
from tests.datamodules.readers.writers import WRITERS, drawn, opened, put, save
from tests.support import FIXTURES, read

EACH = drawn(sizes={"train": 16, "val": 3, "test": 5})
UNSPLIT = [("all", number, scene) for number, (*_, scene) in enumerate(EACH)]


def named(form):
    for number, (*_, scene) in enumerate(EACH):
        name = form.format(n=number, group=number // 3, member=number % 3)
        save(scene.image, f"data/{name}", format="PNG")


def with_a_table():
    named("{n}.png")
    put(
        "data/splits.csv", "file,split\n" + "".join(f"{n}.png,{x[0]}\n" for n, x in enumerate(EACH))
    )


def with_a_rare_format():
    named("{n}.png")
    Path("data/5.png").rename("data/5.jfif")


SETS = {
    "frames": lambda: named("clip_{group}/{member}.png"),
    "copies": lambda: named("train/a{group}_jpg.rf.{member}abcdef012.png"),
    "a table": with_a_table,
    "a rare format": with_a_rare_format,
    "kubric": lambda: WRITERS["kubric"](EACH, list),
    "clevrtex": lambda: WRITERS["clevrtex"](UNSPLIT, list),
    "coco": lambda: WRITERS["coco"](UNSPLIT, lambda items: items[::-1]),
    "masks": lambda: WRITERS["index masks"](EACH, list),
}
STORED = read(FIXTURES / "splits.json")


def fingerprint(scenes, masks):
    lines = [f"{x}/{Path('data', x.partition('/')[2]).stat().st_size}\n" for x in scenes]
    lines += [f"{name}/{zlib.crc32(Path('data', name).read_bytes())}\n" for name in masks]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


@pytest.mark.parametrize("name", SETS)
def test_the_records_of_each_release_are_found_again(name):
    SETS[name]()
    options = DataOptions(root="data", image_size=16)
    for release, sets in STORED.items():
        scenes, masks = (text.split() for text in sets[name])
        data = data_as_it_was(options, fingerprint(scenes, masks), None)
        found = [f"{split}/{x.name(i)}" for split, x in data.splits.items() for i in range(len(x))]
        assert found == scenes, release
    # A new run on the same files has the splits of the last release.
    assert opened().stored.fingerprint() == fingerprint(scenes, masks)
    assert data_as_it_was(options, fingerprint(scenes[1:], masks), None) is None
