"""MVBA under a Trainer of your own: python examples/own_trainer.py [EPOCHS] [SCENES]"""

import sys

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import mvba
from datamodules import DataOptions, SceneDataModule


def main(epochs: int = 4, scenes: int = 2000) -> None:
    module = mvba.MVBAModule({"model.variant": "baseline", "data.image_size": 32})
    data = SceneDataModule(DataOptions(image_size=32, train_scenes=scenes, test_scenes=200))
    best = ModelCheckpoint(monitor="val/loss")
    metrics = [mvba.ReconstructionMetrics(), mvba.SegmentationMetrics()]
    trainer = L.Trainer(
        max_epochs=epochs,
        callbacks=[*metrics, best, EarlyStopping("val/loss")],
        default_root_dir="runs/own_trainer",
    )
    trainer.fit(module, data)
    trainer.test(mvba.MVBAModule.load_from_checkpoint(best.best_model_path), data)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
