import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from skimage import measure, metrics
from sklearn.metrics import adjusted_rand_score, jaccard_score

import mvba
from datamodules import DataOptions, SceneDataModule
from mvba import MVBAModule
from mvba.evaluation.baselines import BaselineScorer
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.reconstruction import reconstruction_scores, slot_mse
from mvba.metrics.segmentation import segmentation_scores
from mvba.models.baselines import ColourComponents
from mvba.postprocess.options import PostprocessOptions


def test_reconstruction_scores_are_scikit_images():
    torch.manual_seed(0)
    images = torch.rand(3, 3, 24, 31)
    reconstructed = (images + 0.2 * torch.randn_like(images)).clamp(0, 1)
    ours = pd.DataFrame(
        {key: x.numpy() for key, x in reconstruction_scores(reconstructed, images).items()}
    )
    std = np.array([0.19238, 0.23, 0.21499])[:, None, None]
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    for row, x, y in zip(
        ours.itertuples(), reconstructed.double().numpy(), images.double().numpy(), strict=True
    ):
        assert row.mse == pytest.approx(metrics.mean_squared_error(y, x))
        assert row.l1 == pytest.approx(np.abs(x - y).mean())
        assert row.psnr == pytest.approx(metrics.peak_signal_noise_ratio(y, x, data_range=1))
        assert row.ssim == pytest.approx(
            metrics.structural_similarity(x, y, data_range=1, channel_axis=0, **window)
        )
        assert row.paper_mse == pytest.approx(metrics.mean_squared_error(y / std, x / std))
        assert row.paper_psnr == pytest.approx(20 * np.log10(1 / np.sqrt(row.paper_mse + 1e-8)))


def test_slot_mse_sees_errors_that_cancel_in_the_mixture():
    slots = torch.tensor([0.3, 0.7]).view(1, 2, 1, 1, 1).expand(1, 2, 3, 4, 4)
    assert slot_mse(
        slots, torch.full((1, 2, 4, 4), 0.5), torch.full((1, 3, 4, 4), 0.5)
    ) == pytest.approx(0.04)


@pytest.mark.parametrize(("seed", "side"), [(0, 16), (1, 16), (2, 16), (3, 512)])
def test_segmentation_scores_are_scikit_learns(seed, side):
    draws = np.random.RandomState(seed)
    truth = draws.randint(-1, 4, (side, side))
    guess = np.where(
        draws.rand(side, side) < 0.6, (truth + 2) % 4, draws.randint(0, 4, truth.shape)
    )
    ours = segmentation_scores(torch.tensor(guess)[None], torch.tensor(truth)[None])
    guess = guess[truth >= 0]
    truth = truth[truth >= 0]
    iou = np.array([[jaccard_score(truth == t, guess == g) for g in range(4)] for t in (1, 2, 3)])
    best = max(iou[range(3), list(order)].mean() for order in itertools.permutations(range(4), 3))
    assert ours["ari"].item() == pytest.approx(adjusted_rand_score(truth, guess))
    assert ours["fg_ari"].item() == pytest.approx(
        adjusted_rand_score(truth[truth > 0], guess[truth > 0])
    )
    assert (ours["miou"].item(), ours["mbo"].item()) == pytest.approx((best, iou.max(1).mean()))


def test_counting_and_images_without_objects():
    truth = torch.zeros(3, 40, 40, dtype=torch.long)
    truth[:2, :10, :10] = 1
    guess = truth.clone()
    guess[0, 20, :3] = 2  # under 0.25% of the image
    guess[1, 20, :4] = 2
    found = segmentation_scores(guess, truth)
    assert found["count_accuracy"][:2].tolist() == [1, 0]
    assert found["fg_ari"][0] == 1 and found["fg_ari"][2].isnan()


def test_planted_conjunction_errors_and_misses():
    truth = torch.arange(4).repeat(1, 4, 1)
    palette = torch.tensor([[0.9, 0.9, 0.9], [1, 0, 0], [0, 1, 0], [0, 0, 1]])

    def score(order):
        reconstructed, image = (p[truth].permute(0, 3, 1, 2) for p in (palette[order], palette))
        return [value.item() for value in conjunction_scores(reconstructed, image, truth).values()]

    assert score([0, 1, 2, 3]) == [0, 0]
    assert score([0, 2, 1, 0]) == pytest.approx([2 / 3, 1 / 3])


def test_colour_components_are_scikit_images():
    classes = np.random.RandomState(0).randint(1, 4, (12, 12))
    ours = ColourComponents(12).segment(torch.tensor(classes).expand(1, 3, 12, 12) / 255)
    assert adjusted_rand_score(measure.label(classes, connectivity=1).ravel(), ours.ravel()) == 1


@pytest.mark.slow
def test_the_baselines_on_the_published_images(published):
    data = SceneDataModule(DataOptions(root=str(published)))
    baselines, _ = BaselineScorer(data, "cpu", PostprocessOptions()).score_all(MVBAModule().model)
    assert baselines["mean image"]["paper_mse"] == pytest.approx(1.255, abs=0.001)
    assert baselines["colour components"]["fg_ari"] == pytest.approx(0.961, abs=0.001)


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, np.ndarray.tolist, np.float32])
def test_any_models_masks_are_scored_whatever_their_ids(form):
    draws = np.random.RandomState(0)
    truth = draws.randint(-1, 4, (3, 12, 14))
    found = np.where(draws.rand(*truth.shape) < 0.7, truth + 1, draws.randint(0, 5, truth.shape))
    truth[2] = 0
    table = mvba.score_masks(form(found), form(truth))
    for row in (0, 1):
        objects = truth[row] > 0
        expected = adjusted_rand_score(truth[row][objects], found[row][objects])
        assert table["fg_ari"][row] == pytest.approx(expected)
    assert table.loc[2].isna().all() and {"ari", "miou", "mbo"} < set(table)
    renamed = mvba.score_masks(form(found * 70_001 - 9), form(truth * 65_536))
    pd.testing.assert_frame_equal(renamed, table)


def test_masks_that_are_no_labels_are_refused():
    labels = torch.ones(2, 4, 4, dtype=torch.long)
    for found, words in [
        (torch.rand(2, 3, 4, 4), "argmax"),
        (torch.rand(2, 4, 4), "whole numbers"),
        (labels[:, :2], "resize"),
    ]:
        with pytest.raises(mvba.InputError, match=words):
            mvba.score_masks(found, labels)
