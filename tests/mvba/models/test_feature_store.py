"""Training on cached features, where the images are too many to keep in memory."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from PIL import Image

import mvba
from datamodules import DataOptions, SceneDataModule
from datamodules.augment import augmented
from datamodules.batches import as_floats
from tests.datamodules.readers.writers import save

STEPS = 3
BATCH = 4


def noise(number):
    return np.random.RandomState(number).randint(256, size=(40, 40, 3), dtype="u1")


class Batches(Callback, list):
    def on_train_batch_start(self, trainer, module, batch, index):
        self.append(batch)


@pytest.mark.parametrize("augment", [[], ["flip"]])
@pytest.mark.slow
def test_a_step_gets_its_images_features_and_decodes_none(augment, tiny_vit, monkeypatch, tmp_path):
    for number in range(40):
        save(noise(number), f"set/{'train' if number > 1 else 'val'}/{number}.png")
    options = DataOptions(root="set", image_size=32, batch_size=BATCH, augment=augment)
    data = SceneDataModule(options)
    monkeypatch.setattr(data, "fits", lambda split: False)
    settings = {"model.backbone": str(tiny_vit), "data.image_size": 32, "model.slot_dim": 8}
    module = mvba.MVBAModule(settings | {"model.decoder_width": 8}, "dinosaur")
    seen = Batches()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_steps=STEPS, callbacks=[seen], accelerator="cpu", **quiet).fit(module, data)

    assert len(seen) == STEPS
    for step, batch in enumerate(seen):
        assert batch.images.numel() == 0
        positions = next(data.order.order.passes(step * BATCH, BATCH))
        scenes = augmented(data.batch("train", positions), augment, positions.keys)
        expected = module.model.embed(as_floats(scenes.pixels))["patches"]
        torch.testing.assert_close(batch.features["patches"], expected, atol=5e-3, rtol=0)

    # Only the training scenes that the run reached were embedded, beside those for validation.
    embedded = list((tmp_path / "cache").rglob("*.safetensors"))
    assert len(embedded) == STEPS * BATCH * (1 + len(augment)) + len(data.scenes("val"))


@pytest.mark.parametrize("resize", ["bilinear", "bicubic"])
def test_stored_images_are_resized_as_pillow_does(resize):
    save(noise(0), "set/test/a.png")
    data = SceneDataModule(DataOptions(root="set", image_size=32, resize=resize))
    expected = Image.fromarray(noise(0)).resize((32, 32), Image.Resampling[resize.upper()])
    assert np.array_equal(data.scenes("test")[0].image, expected)
