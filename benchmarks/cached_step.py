"""Milliseconds of host work for each image of a training batch on cached features."""

import argparse
import time

import mvba
from datamodules.options import DataOptions
from datamodules.scenes import SceneDataModule
from mvba.storage.feature_store import FeatureStore

BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="COCO, or a sample of it")
    options = DataOptions(root=parser.parse_args().root, image_size=224, fit="crop", mask_size=320)
    data = SceneDataModule(options)
    model = mvba.MVBAModule(config="dinosaur").model
    store = FeatureStore(model, data, "cpu")
    store.fill(["train"], 0, 1, lambda *_: None)

    lookup = store.lookup(store.files_of("train", 1))
    lookup.bytes_left = 0  # as for the part of a large set that is not kept in memory
    unread = SceneDataModule(options)
    count = min(400, len(data.scenes("train"))) // BATCH * BATCH
    ways = {
        "by decoded pixels": lambda positions: lookup(unread.batch("train", positions)),
        "by position": lookup.by_position,
    }
    for name, batch_of in ways.items():
        began = time.process_time()
        for first in range(0, count, BATCH):
            batch = batch_of(next(unread.order.order.passes(first, BATCH)))
            assert batch and batch.features
        print(f"{name}: {1000 * (time.process_time() - began) / count:.2f}")


if __name__ == "__main__":
    main()
