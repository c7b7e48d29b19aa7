"""Writes a run's last checkpoint as a shipped model: its weights and config, and no paths."""

import argparse
from pathlib import Path

from mvba.storage.checkpoint import (
    SHIPPED_MODELS,
    checkpoint_file,
    read_checkpoint,
    write_checkpoint,
)

KEPT = ["format_version", "state_dict", "config", "global_step", "epoch", "masks_from"]
KEPT += ["backbone_digest", "training_images", "pytorch-lightning_version"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    whole = read_checkpoint(checkpoint_file(given.run))
    kept = {key: value for key, value in whole.items() if key in KEPT}
    kept["config"]["data"] |= dict.fromkeys(("root", "unlabelled", "train", "val", "test"))
    trainer = kept["config"]["trainer"]
    if trainer["init_from"] not in SHIPPED_MODELS:  # anything else is a path
        trainer["init_from"] = None
    kept["config"]["wandb"] = {}
    write_checkpoint(given.out, kept | {"data": None})
