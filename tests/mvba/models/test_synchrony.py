"""The Complex AutoEncoder beside torch's complex numbers, and its outlines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch import nn

from datamodules import DataOptions
from datamodules.sample import IGNORE
from datamodules.synthetic.generated import GeneratedScenes
from mvba.config.effects import training_changes
from mvba.config.files import read_settings
from mvba.config.reading import build
from mvba.config.resolving import resolve
from mvba.models.synchrony import Complex, ComplexAutoEncoder, ComplexLayer
from mvba.nn.clustering import best_k_means
from mvba.study.design import expand
from mvba.study.options import StudyConfig
from tests.support import SMALL_PROBE_FLAGS, TINY_RUN

OUTLINES = {"kind": "outlines", "image_size": 32, "min_objects": 2, "max_objects": 2}
OUTLINES |= {"shapes": ["square", "triangle"], "colours": ["#ffffff"]}


@torch.no_grad()
def test_a_layer_equals_its_formula_in_complex_numbers():
    torch.manual_seed(0)
    layer = ComplexLayer(nn.Conv2d(3, 5, 3, bias=False))
    layer.phase_bias.normal_()
    z = torch.randn(4, 3, 6, 6, dtype=torch.complex64)
    psi = torch.conv2d(z, layer.weights.weight.to(z.dtype))
    chi = layer.weights(z.abs())
    size = layer.norm((psi.abs() + chi) / 2 + layer.magnitude_bias).relu()
    expected = torch.polar(size, psi.angle() + layer.phase_bias)
    ours = layer(Complex(z.real, z.imag, z.abs()))
    torch.testing.assert_close(
        ours, Complex(expected.real, expected.imag, size), atol=1e-4, rtol=1e-4
    )


def test_the_phases_can_learn():
    torch.manual_seed(0)
    model = ComplexAutoEncoder(32, width=4)
    model.loss(torch.rand(4, 3, 32, 32))["loss"].backward()
    assert all(layer.phase_bias.grad.abs().max() > 1e-7 for layer in model.encoder)


def test_outlines_have_the_published_sizes_and_a_crossing_is_not_scored():
    scenes = GeneratedScenes(DataOptions(**OUTLINES), "test")
    areas = {"square": 13**2 - 7**2, "triangle": 9**2 - 3**2}
    crossings = 0
    for scene in (scenes[index] for index in range(30)):
        shared = (scene.mask == IGNORE).sum()
        crossings += bool(shared)
        own = {x.shape: (scene.mask == n).sum() + shared for n, x in enumerate(scene.objects, 1)}
        assert own == areas
        assert (scene.image[..., 0] == 255 * (scene.mask != 0)).all()
    assert 0 < crossings < 30


def test_planted_phases_become_masks_and_colours(monkeypatch):
    truth = torch.from_numpy(GeneratedScenes(DataOptions(**OUTLINES), "test")[0].mask).clamp(min=0)
    z = torch.polar((truth > 0) + 0.001, 2.5 * truth).expand(1, 3, -1, -1)
    model = ComplexAutoEncoder(32)
    monkeypatch.setattr(model, "layers", lambda _: {"output": Complex(z.real, z.imag, z.abs())})
    out = model(torch.zeros(1, 3, 32, 32))
    assert adjusted_rand_score(truth.flatten(), out.masks.argmax(1).flatten()) == 1
    background, first, second = (out.pictures["phases"][0][:, truth == n][:, 0] for n in range(3))
    assert background.max() < 0.02 and first.argmax() != second.argmax()


def test_the_clusters_are_as_tight_as_scikit_learns():
    """A large cluster, two small ones, and a stray point on which a single start is spent."""
    torch.manual_seed(0)
    means = torch.tensor(
        [[0.0, 0.0]] * 200 + [[1.0, 0.0]] * 30 + [[0.0, 1.0]] * 30 + [[-2.0, -2.0]]
    )
    points = means + 0.05 * torch.randn(5, *means.shape)
    errors = torch.cdist(points, best_k_means(points, 3)).amin(2).square().sum(1)
    expected = [
        KMeans(3, n_init=10, random_state=0).fit(image).inertia_ for image in points.numpy()
    ]
    assert errors.tolist() == pytest.approx(expected, rel=1e-3)


def test_the_study_against_slots_trains_what_the_config_does():
    settings = read_settings(["slots_or_synchrony", "outlines"], StudyConfig)
    cells, _ = expand(build(settings, kind=StudyConfig))
    assert not training_changes(cells[1].config, resolve({}, "synchrony"))


@pytest.mark.slow
def test_it_works_in_a_study_and_a_probe(cli, cells_in_process):
    given = "--config=synchrony", *TINY_RUN, "--data.image_size=28", "--model.width=4"
    cli("train", *given, "--seed=0", "--out=run").ok()
    assert "phases" in Path("run/evaluation/report.html").read_text()
    with np.load("run/evaluation/examples.npz") as examples:
        assert examples["picture phases"].shape[1:] == (3, 28, 28)

    cli("study", *given, "--seeds=1", "--study.metric=fg_ari", "--out=study").ok()
    (cell,) = Path("study/cells").iterdir()
    scores = [pd.read_csv(run / "evaluation/per_image.csv")["mse"] for run in (Path("run"), cell)]
    assert scores[0].tolist() == pytest.approx(scores[1].tolist(), abs=1e-5)

    cli("probe", "--backbone=run", *SMALL_PROBE_FLAGS, "--tasks=objects", "--out=probed").ok()
    assert {"encoder", "code", "output"} < set(pd.read_csv("probed/layers.csv")["layer"])
