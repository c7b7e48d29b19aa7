"""The recipe for photographs, against transformers' own attention and scikit-learn."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetModel, ViTModel

import mvba
from mvba.config.resolving import resolve
from mvba.model.clustered_attention import ClusteredSlotAttention
from mvba.model.clustering import average_linkage
from mvba.model.frozen import FrozenBackbone
from mvba.model.teacher import teacher_loss
from tests.support import TINY, assert_same_run


def test_the_teacher_reads_the_last_blocks_attention(tiny_vit):
    images = torch.rand(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.6, 0.7]])[..., None, None]
    model = ViTModel.from_pretrained(tiny_vit, attn_implementation="eager")
    due = model((images - mean) / std, output_attentions=True).attentions[-1][:, :, 1:, 1:]
    frozen = FrozenBackbone(str(tiny_vit), 48)
    patches, rows = frozen.with_attention(images)
    assert torch.equal(patches, frozen(images))
    torch.testing.assert_close(rows, F.normalize(due, 1, 3).mean(1).sqrt(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_linkage_equals_scikit_learns(seed):
    points = F.normalize(torch.tensor(np.random.RandomState(seed).randn(36, 5)).float(), dim=1)
    places = np.indices((6, 6)).reshape(2, -1).T / 3
    gaps = cdist(points, points, "cosine") + 0.15 * cdist(places, places)
    due = AgglomerativeClustering(4, metric="precomputed", linkage="average").fit_predict(gaps)
    found = average_linkage(points[None], 6, 4)[0]
    assert adjusted_rand_score(due, found) == 1 and (found.bincount().diff() <= 0).all()


def planted(objects):
    truth = (torch.arange(64) % 8 * objects // 8).view(1, 8, 8)
    noise = 0.1 * torch.randn(1, 16, 8, 8, generator=torch.Generator().manual_seed(0))
    return F.one_hot(truth, 16).permute(0, 3, 1, 2) + noise, truth


@pytest.mark.parametrize(("objects", "slots"), [(1, 7), (2, 7), (2, 20), (4, 4)])
def test_spare_slots_stay_empty(objects, slots):
    features, truth = planted(objects)
    found = ClusteredSlotAttention(16, 8, slots)(features)[1].argmax(1)
    assert adjusted_rand_score(truth.ravel(), found.ravel()) == 1


def test_the_teacher_prefers_its_own_groups_in_any_order():
    (features, truth), (others, wrong) = planted(4), planted(2)
    lessons, right = truth.view(1, 1, 64), F.one_hot(truth).permute(0, 3, 1, 2).float()
    least = teacher_loss(features, right, lessons, None)
    assert teacher_loss(features, right.flip(1), lessons, None) == least
    assert teacher_loss(others, right, lessons, None) > least + 0.3
    assert teacher_loss(features, F.one_hot(wrong).permute(0, 3, 1, 2).float(), lessons, None) > (
        least + 0.2
    )


def test_it_learns_and_resumes_bit_for_bit_without_its_cache(cli, crash_at, tiny_vit):
    given = ["--config=photos", *TINY, f"--model.backbone={tiny_vit}", "--data.image_size=48"]
    given += ["--trainer.max_steps=30", "--trainer.log_every=1"]
    cli("train", *given, "--out=whole").ok()
    cost = pd.read_csv("whole/metrics.csv")["train/teacher_cost"]
    assert cost[-5:].mean() < 0.8 * cost[:5].mean()
    crash_at(16, *given)
    shutil.rmtree("cache")
    cli("train", "--resume=run").ok()
    assert_same_run("whole", "run")


def test_it_is_taught_from_any_loader_and_keeps_the_contract(tiny_vit):
    settings = {"model.backbone": str(tiny_vit), "data.image_size": 48}
    mvba.check_contract(settings, "photos")
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(mvba.MVBAModule(settings, "photos"), DataLoader(torch.rand(2, 3, 40, 56), 2))
    assert trainer.callback_metrics["train/teacher_cost"] > 0


def test_a_backbone_without_attention_is_refused(cli):
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    ResNetModel(config).save_pretrained("convs")
    given = ["--config=photos", *TINY, "--model.backbone=convs", "--data.image_size=32"]
    cli("train", *given, "--out=run").refused("teacher_cost", "convs", "--config features")


@pytest.mark.parametrize("name", ["coco", "voc"])
def test_the_protocols_use_this_recipe(name):
    own, due = resolve({}, name), resolve({}, "photos")
    assert (own.experimental, own.optimizer) == (due.experimental, due.optimizer)
