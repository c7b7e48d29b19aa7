"""Restarts and mask refinement."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import mvba
from datamodules import DataOptions, SceneDataModule
from mvba.postprocess.options import PostprocessOptions
from mvba.postprocess.refinement import colour_posterior, smooth_along_edges
from tests.support import TINY


def shipped(**steps):
    return mvba.load("mvba-full").changed(postprocess=PostprocessOptions(**steps))


@pytest.fixture(scope="module")
def scenes():
    return SceneDataModule(DataOptions(min_objects=4)).batch("val", range(60))


@pytest.mark.slow
def test_each_step_brings_the_masks_nearer_the_truth(scenes):
    steps = [{}, {"restarts": 1}, {"restarts": 1, "colour_noise": 0.05}]
    outs = [shipped(**own).decompose(scenes.images) for own in steps]
    plain, retried, fitted = (
        mvba.score_masks(out.masks.argmax(1), scenes.masks)["miou"].mean() for out in outs
    )
    assert plain + 0.005 < retried < fitted - 0.01
    errors = [(out.reconstruction - scenes.images).square().mean() for out in outs]
    assert errors[1] < 0.9 * errors[0]
    assert errors[2] == errors[1], "fitted masks have seen the image, and may not reconstruct it"


@pytest.mark.slow
def test_a_retry_does_not_depend_on_the_batch(scenes):
    model = shipped(restarts=2)
    alone = [model.decompose(image[None]).slots for image in scenes.images[:20]]
    together = model.decompose(scenes.images[:20]).slots
    torch.testing.assert_close(torch.cat(alone), together, atol=1e-3, rtol=1e-3)


def test_only_an_unedited_scene_keeps_its_fitted_masks(scenes):
    model = shipped(restarts=1, colour_noise=0.05)
    out = model.decompose(scenes.images[:3])
    edited = model.decode(replace(out, slots=out.slots[[0, 1, 0]]))
    assert not torch.allclose(out.masks, out.painted_masks, atol=0.1)
    assert torch.equal(edited.masks[:2], out.masks[:2])
    assert torch.equal(edited.masks[2], edited.painted_masks[2])


def test_the_posterior_is_bayes_rule():
    draws = torch.Generator().manual_seed(0)
    images = torch.rand(1, 3, 4, 4, generator=draws).double()
    colours = images[:, None] + torch.tensor([0.1, 0.3]).view(1, 2, 1, 1, 1)
    prior = (0.2 + 0.6 * torch.rand(1, 1, 4, 4, generator=draws)).double()
    prior = torch.cat([prior, 1 - prior], 1)
    probabilities = [stats.norm.pdf(gap, scale=np.hypot(gap, 0.2)) ** 3 for gap in (0.1, 0.3)]
    expected = prior * torch.tensor(probabilities).view(1, 2, 1, 1)
    found = colour_posterior(prior, colours, images, 0.2)
    torch.testing.assert_close(found, expected / expected.sum(1, keepdim=True), atol=5e-3, rtol=0)


def test_smoothing_moves_a_border_to_the_edge():
    image = torch.zeros(1, 3, 112, 56)
    labels = torch.zeros(1, 112, 56, dtype=torch.long)
    image[..., 30:] = 1
    labels[..., 28:] = 1
    found = smooth_along_edges(F.one_hot(labels).permute(0, 3, 1, 2).float(), image, 4)
    assert torch.equal(found.argmax(1), image[:, 0].long())
    torch.testing.assert_close(found.sum(1), torch.ones(1, 112, 56))


@pytest.mark.slow
def test_slot_mse_is_of_the_painted_masks(cli):
    for name, noise in (("fitted", 0.05), ("painted", 0)):
        cli("train", *TINY, f"--postprocess.colour_noise={noise}", f"--out={name}").ok()
    a, b = (pd.read_csv(f"{name}/evaluation/per_image.csv") for name in ("fitted", "painted"))
    assert a[["mse", "slot_mse"]].equals(b[["mse", "slot_mse"]]) and not a["ari"].equals(b["ari"])


def test_a_step_that_cannot_act_is_refused(cli):
    cli("train", "--config=paper", "--postprocess.restarts=2").refused("restarts", "anew")
    cli("train", "--model.teacher_cost=1").refused("teacher_cost", "no such argument")
    cli("train", "--data.any_colour=true", "--data.colours=red").refused("data.colours")


def test_any_colour_leaves_the_palette(cli):
    scenes = SceneDataModule(DataOptions(any_colour=True)).scenes("train")
    colours = np.array([item.colour for at in range(200) for item in scenes[at].objects])
    assert len(np.unique(colours, axis=0)) > 400
    assert stats.kstest(np.unique(colours, axis=0).ravel() / 255, "uniform").pvalue > 0.01
    cli("data", *TINY, "--data.any_colour=true", "--export=scenes", "--out=o").ok()
