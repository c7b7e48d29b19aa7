"""Can a probe on a frozen backbone tell a red circle and a blue square from the reverse?

python examples/pair_probe.py [EPOCHS]
"""

import sys
from typing import Any

import lightning as L
from torch import Tensor, nn

import mvba
import probing
from datamodules import Canvas, PairDataModule


class PooledFeatures(nn.Module):
    """Any module from images in [0, 1] to B x d features will do. This is MVBA's encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.model: Any = mvba.load("mvba-full")

    def forward(self, images: Tensor) -> Tensor:
        return self.model.encoder(self.model.prepare(images)).amax((2, 3))


def main(epochs: int = 2) -> None:
    data = PairDataModule("original", bags=12, layouts=4, canvas=Canvas(side=64))
    probe = probing.PairProbe(dim=32, backbone=PooledFeatures())
    trainer = L.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(probe, data)
    trainer.test(probe, data)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
