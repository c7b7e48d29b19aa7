"""The baselines and the published protocols, against scikit-learn, scikit-image and plain loops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import linear_sum_assignment
from skimage.measure import label
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.feature_extraction.image import grid_to_graph
from sklearn.metrics import adjusted_rand_score

import mvba
from datamodules import SceneDataModule
from mvba.evaluation.baselines import BaselineScorer
from mvba.models.baselines import ColourComponents, ColourRegions
from mvba.nn.clustering import k_means, ward
from tests.datamodules.readers.writers import WRITERS, drawn, opened
from tests.support import FIXTURES, TINY, read


@pytest.mark.parametrize("seed", range(3))
def test_ward_equals_scikit_learns(seed):
    points = np.random.RandomState(seed).randn(6 * 7, 5)
    for count, found in zip((9, 5), ward(points, 7, [5, 9]), strict=True):
        expected = AgglomerativeClustering(count, connectivity=grid_to_graph(6, 7)).fit_predict(
            points
        )
        assert adjusted_rand_score(expected, found) == 1


def test_k_means_equals_scikit_learns():
    draws = np.random.RandomState(0)
    points = draws.randn(4, 3).repeat([50, 3, 20, 9], 0) + 0.1 * draws.randn(82, 3)
    expected = KMeans(4, n_init=10, random_state=0).fit(points).cluster_centers_
    found = k_means(torch.tensor(points)[None], 4)[0].numpy()
    np.testing.assert_allclose(np.sort(found, 0), np.sort(expected, 0))


def test_a_tolerance_sees_through_noise():
    clean = np.stack([scene.image for *_, scene in drawn(side=32)]).clip(5, 250).astype(int)
    noisy = torch.tensor(clean + np.random.RandomState(0).randint(-4, 5, clean.shape))
    noisy = noisy.permute(0, 3, 1, 2) / 255
    for found, image in zip(ColourRegions(32, tolerance=8).segment(noisy), clean, strict=True):
        expected = label(image @ [65536, 256, 1], connectivity=1)
        assert adjusted_rand_score(expected.ravel(), found.ravel()) == 1
    assert ColourComponents(32).segment(noisy).max() > 500


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


@pytest.mark.slow
def test_the_protocols_scores_equal_plain_loops(cli, tiny_vit):
    WRITERS["coco"](drawn(side=64), list)
    sizes = [
        "--data.image_size=48",
        "--data.mask_size=80",
        "--data.extra_scores=mbo_class,miou_all",
    ]
    given = ["--config=coco", *TINY, *sizes, f"--model.backbone={tiny_vit}", "--data.root=data"]
    said = cli("train", *given, "--out=run").ok().out
    model = mvba.load("run")
    table = pd.read_csv("run/evaluation/per_image.csv")
    data = opened(image_size=48, mask_size=80)
    merits = {}

    def segments(split, source):
        batch = data.batch(split, range(len(data.scenes(split))))
        model.masks_from = source
        masks = F.interpolate(model.decompose(batch.images).masks, 80, mode="bilinear")
        return masks.argmax(1).numpy(), batch.masks.numpy()

    chosen = model.masks_from
    for source in ("decoder", "attention"):
        merits[source] = mvba.score_masks(*segments("val", source))[["fg_ari", "mbo"]].mean().sum()
    assert chosen == max(merits, key=merits.get) == read("run/evaluation/meta.json")["masks_from"]
    for at, (found, truth) in enumerate(zip(*segments("test", chosen), strict=True)):
        ours = [found == n for n in np.unique(found)]
        names = np.array(["", *data.scenes("test")[at].classes])[truth]
        everything = np.array([[iou(truth == n, x) for x in ours] for n in np.unique(truth)])
        expected = {
            "fg_ari": adjusted_rand_score(truth[truth > 0], found[truth > 0]),
            "mbo": everything[1:].max(1).mean(),
            "mbo_class": np.mean(
                [max(iou(names == n, x) for x in ours) for n in np.unique(names)[1:]]
            ),
            "miou_all": everything[linear_sum_assignment(-everything)].sum()
            / max(everything.shape),
        }
        assert table.loc[at, list(expected)].to_dict() == pytest.approx(expected, abs=2e-3)
    scores = pd.read_csv("run/evaluation/floors.csv", index_col=0).loc["mbo"].drop("model")
    assert {
        "attention Ward",
        "feature Ward",
        "feature k-means",
        "colour k-means",
        "colour regions",
    } < set(scores.index)
    verb = "beats" if table["mbo"].mean() > scores.max() else "does not beat"
    verdict = f"On mBO, the model {verb} the best baseline, {scores.idxmax()}"
    assert verdict in said and verdict in Path("run/evaluation/report.html").read_text()


@pytest.mark.slow
def test_unlabelled_images_join_the_training_split_alone(cli):
    WRITERS["index masks"](drawn(seed=1), list)
    Path("data/train/images").rename("more"), Path("data").rename("other")
    WRITERS["index masks"](drawn(), list)
    out = cli("train", *TINY, "--data.root=data", "--data.unlabelled=more", "--out=run").ok().out
    assert "40 train, 4 val, 7 test" in out
    leaky = cli("data", "--data.root=data", "--data.unlabelled=data/test/images", "--out=o").ok()
    assert "No test score will count 7 of 7 test images" in leaky.err


def test_presence_counts_as_the_score_does():
    batch = SceneDataModule().batch("test", range(12))
    out = mvba.load("mvba-full").decompose(batch.images)
    visible = torch.tensor([int((x.flatten().bincount()[1:] > 10).sum()) for x in batch.masks])
    is_right = ((out.presence > 0.5).sum(1) == visible).tolist()
    assert is_right == mvba.score_masks(out.masks.argmax(1), batch.masks)["count_accuracy"].tolist()
    assert sum(is_right) >= 9 and not out.presence[:, 0].any()


@pytest.mark.parametrize("name", ["colour components", "colour_regions", "Colour k-means"])
@pytest.mark.slow
def test_a_baseline_by_name_scores_as_it_does_beside_a_model(name, cli, trained):
    cli("evaluate", name, *TINY, "--out=e").ok()
    beside = pd.read_csv(trained / "evaluation/floors.csv", index_col=0)
    expected = beside[name.lower().replace("_", " ")].dropna().to_dict()
    assert read("e/summary.json") == pytest.approx(expected)
    Image.new("RGB", (30, 20), "red").save("a.png")
    cli("predict", name, "a.png", "--out=p").ok()
    assert Image.open("p/a_segments.png").size == (30, 20)
    cli("train", "--model.architecture", name, "--out=run").refused("no weights to train")


@pytest.mark.parametrize("name", ["feature k-means", "feature Ward", "attention Ward"])
@pytest.mark.slow
def test_a_baseline_on_patches_by_name_scores_as_that_release_found(name, cli):
    stored = FIXTURES / "release_2"
    given = ["--config=photos", *TINY, f"--model.backbone={stored / 'vit'}", "--data.image_size=32"]
    cli("evaluate", name, *given, "--data.test_scenes=24", "--postprocess=edges", "--out=e").ok()
    expected = pd.read_csv(stored / "photos_floors.csv", index_col=0)[name].dropna().to_dict()
    assert {key: read("e/summary.json")[key] for key in expected} == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.slow
def test_baselines_are_scored_once_for_a_test_set(cli, trained, monkeypatch):
    scored = []
    tune = BaselineScorer.tune
    monkeypatch.setattr(BaselineScorer, "tune", lambda *given: scored.append(1) or tune(*given))
    for out in ("first", "second"):
        cli("evaluate", trained, f"--out={out}").ok()
    assert len(scored) == 3
    assert Path("first/floors.csv").read_text() == Path("second/floors.csv").read_text()
    cli("evaluate", trained, "--model.slots=4", "--out=more").ok()
    assert len(scored) == 4  # only k-means depends on the number of slots
    cli("evaluate", trained, "--data.seed=1", "--out=other").ok()
    assert len(scored) == 7
