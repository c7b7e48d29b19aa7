"""AdamW and the cosine schedule against torch's, and flips and crops against NumPy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from datamodules import DataOptions, SceneDataModule
from datamodules.augment import augmented
from mvba.config.options import OptimizerOptions
from mvba.optim import Optimizer, schedule


def test_adamw_under_a_cosine_is_torchs():
    torch.manual_seed(0)
    ours = nn.Linear(20, 20)
    theirs = copy.deepcopy(ours)
    options = OptimizerOptions("adamw", 0.01, weight_decay=0.3, warmup_steps=0, schedule="cosine")
    our_optimizer = Optimizer(ours, options)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.99), weight_decay=0.3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(their_optimizer, 10)
    for step, inputs in enumerate(torch.randn(10, 4, 20)):
        our_optimizer.scale_rates(schedule(step, 10, options))
        for model, optimizer in (ours, our_optimizer), (theirs, their_optimizer):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        cosine.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("key", ["--optimizer.weight_decay=0.1", "--optimizer.muon_factor=2"])
def test_a_key_of_another_optimiser_is_refused(cli, key):
    cli("train", "--optimizer.name=adam", key).refused("would have no effect")


@pytest.fixture(scope="module")
def scenes():
    return SceneDataModule(DataOptions(image_size=32)).batch("train", range(40))


def test_about_half_of_the_clips_are_flipped_whole_with_their_masks(scenes):
    changed = augmented(scenes, ["flip"], range(20))
    is_flipped = (changed.pixels != scenes.pixels).flatten(1).any(1).numpy()
    assert 10 <= is_flipped.sum() <= 30 and (is_flipped[::2] == is_flipped[1::2]).all()
    for before, after in (scenes.pixels, changed.pixels), (scenes.masks, changed.masks):
        np.testing.assert_array_equal(after[is_flipped], np.flip(before.numpy(), 2)[is_flipped])


def test_a_crop_enlarges_objects_and_keeps_their_masks_on_them(scenes):
    changed = augmented(scenes, ["crop"], range(40))
    is_object = (changed.pixels.int() - 240).abs().amax(3) > 60
    assert (is_object == (changed.masks > 0)).float().mean() > 0.96
    assert (changed.masks > 0).sum() > 1.1 * (scenes.masks > 0).sum()


def test_only_training_scenes_are_augmented():
    sizes = {"image_size": 16, "train_scenes": 8, "val_scenes": 8, "batch_size": 8}
    plain = SceneDataModule(DataOptions(**sizes))
    flipping = SceneDataModule(DataOptions(**sizes, augment=["flip"]))

    def is_same(loader):
        first, second = (next(iter(getattr(data, loader)())) for data in (plain, flipping))
        return torch.equal(first.pixels, second.pixels)

    assert is_same("val_dataloader") and not is_same("train_dataloader")
