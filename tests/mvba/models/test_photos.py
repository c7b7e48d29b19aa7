"""The recipe for photographs, against transformers' own attention and scikit-learn."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetModel, ViTModel

import mvba
from datamodules import DataOptions, SceneDataModule
from datamodules.batches import CachedSplit
from datamodules.order import Positions
from datamodules.synthetic.generated import GeneratedScenes
from mvba.config.resolving import resolve
from mvba.losses.teacher import teacher_loss
from mvba.nn.clustered_attention import ClusteredSlotAttention
from mvba.nn.clustering import average_linkage, linkage_on_device, linkage_on_host
from mvba.nn.frozen import FrozenBackbone
from tests.datamodules.readers.writers import WRITERS, drawn
from tests.support import TINY, assert_same_run


def test_the_teacher_reads_the_last_blocks_attention(tiny_vit):
    images = torch.rand(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.6, 0.7]])[..., None, None]
    model = ViTModel.from_pretrained(tiny_vit, attn_implementation="eager")
    expected = model((images - mean) / std, output_attentions=True).attentions[-1][:, :, 1:, 1:]
    frozen = FrozenBackbone(str(tiny_vit), 48)
    patches, rows = frozen.with_attention(images)
    assert torch.equal(patches, frozen(images))
    torch.testing.assert_close(rows, F.normalize(expected, 1, 3).mean(1).sqrt(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_linkage_equals_scikit_learns(seed):
    points = F.normalize(torch.tensor(np.random.RandomState(seed).randn(36, 5)).float(), dim=1)
    places = np.indices((6, 6)).reshape(2, -1).T / 3
    gaps = cdist(points, points, "cosine") + 0.15 * cdist(places, places)
    expected = AgglomerativeClustering(4, metric="precomputed", linkage="average").fit_predict(gaps)
    found = average_linkage(points[None], 6, 4)[0]
    assert adjusted_rand_score(expected, found) == 1 and (found.bincount().diff() <= 0).all()


@pytest.mark.parametrize("join_above", [1.0, 0.7, 0.2, -1.0])
@pytest.mark.parametrize("seed", range(3))
def test_linkage_by_tensor_operations_equals_scipys(seed, join_above):
    draws = torch.Generator().manual_seed(seed)
    centres = torch.randn(4, 3, 6, generator=draws).repeat(1, 12, 1)
    points = F.normalize(centres + 0.5 * torch.randn(4, 36, 6, generator=draws), dim=2)
    distances = torch.cdist(points, points)
    expected = linkage_on_host(points, distances, 6, join_above)
    assert torch.equal(linkage_on_device(points, distances, 6, join_above), expected)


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
    (features, truth) = planted(4)
    (others, wrong) = planted(2)
    pseudo_labels = truth.view(1, 1, 64)
    right = F.one_hot(truth).permute(0, 3, 1, 2).float()
    least = teacher_loss(features, right, pseudo_labels, None)
    assert teacher_loss(features, right.flip(1), pseudo_labels, None) == least
    assert teacher_loss(others, right, pseudo_labels, None) > least + 0.3
    assert teacher_loss(
        features, F.one_hot(wrong).permute(0, 3, 1, 2).float(), pseudo_labels, None
    ) > (least + 0.2)


@pytest.mark.slow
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


@pytest.mark.slow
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
    own = resolve({}, name)
    expected = resolve({}, "photos")
    assert (own.model.architecture, own.optimizer) == (
        expected.model.architecture,
        expected.optimizer,
    )


@pytest.mark.slow
def test_a_resume_does_not_read_the_training_images_again(cli, tiny_vit, monkeypatch):
    given = ["--config=photos", *TINY, f"--model.backbone={tiny_vit}", "--data.image_size=48"]
    cli("train", *given, "--data.train_scenes=64", "--out=run").ok()
    drawn = set()
    draw = GeneratedScenes.__getitem__

    def watched(scenes, index):
        if len(scenes) == 64:
            drawn.add(index)
        return draw(scenes, index)

    monkeypatch.setattr(GeneratedScenes, "__getitem__", watched)
    cli("train", "--resume=run", "--trainer.max_steps=7").ok()
    assert 4 <= len(drawn) <= 5  # the step's four, and the first one as a check


@pytest.mark.slow
def test_steps_on_cached_features_decode_nothing_and_follow_an_edit(cli, tiny_vit, monkeypatch):
    WRITERS["index masks"](drawn(), list)
    given = ["--config=photos", *TINY, f"--model.backbone={tiny_vit}", "--data.image_size=48"]
    given += ["--data.root=data", "--data.batch_size=20"]
    cli("train", *given, "--out=first").ok()

    edited = next(Path("data/train/images").iterdir())
    size = edited.stat().st_size
    Image.new("RGB", Image.open(edited).size, "red").save(edited, "PNG")
    edited.write_bytes(edited.read_bytes().ljust(size, b"\0"))
    with monkeypatch.context() as patch:
        patch.setenv("MVBA_CACHE", "fresh")
        cli("train", *given, "--out=in_memory").ok()

    monkeypatch.setattr("datamodules.batches._MAX_BYTES_IN_MEMORY", 0)
    take = CachedSplit.take

    def take_no_training_batch(split, positions, device=None):
        assert not isinstance(positions, Positions)
        return take(split, positions, device)

    monkeypatch.setattr(CachedSplit, "take", take_no_training_batch)
    cli("train", *given, "--out=on_disk").ok()
    assert_same_run("in_memory", "on_disk")


@pytest.mark.slow
def test_scenes_of_another_size_are_resized_and_leave_the_cache_sound(tiny_vit, monkeypatch):
    def trained(image_size):
        settings = {"model.backbone": str(tiny_vit), "data.image_size": image_size}
        module = mvba.MVBAModule(settings, "photos")
        sizes = {"train_scenes": 4, "val_scenes": 2, "test_scenes": 2, "batch_size": 2}
        data = SceneDataModule(DataOptions(image_size=40, **sizes))
        trainer = Trainer(max_steps=2, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(module, data)
        (out,) = trainer.predict(module, data)
        assert out.attention.shape[2] == image_size // 8
        return module.state_dict()

    alone = trained(40)
    shutil.rmtree("cache")
    trained(32)
    torch.testing.assert_close(trained(40), alone, rtol=0, atol=0)


def test_the_guide_parts_two_objects_whose_features_are_alike():
    features, _ = planted(1)
    guide, truth = planted(2)
    guide = F.normalize(guide, dim=1).mT.flatten(2).mT  # top and bottom
    attention = ClusteredSlotAttention(16, 8, 2, join_above=1, place_weight=0, guide_weight=1)
    guided = attention(features, guide=guide)[1].argmax(1)
    alone = attention(features)[1].argmax(1)
    assert adjusted_rand_score(truth.mT.ravel(), guided.ravel()) == 1
    assert adjusted_rand_score(truth.mT.ravel(), alone.ravel()) < 0.2


@pytest.mark.slow
def test_a_guided_model_scores_from_the_cache_what_it_gives_for_images(tiny_vit):
    settings = {"model.backbone": str(tiny_vit), "data.image_size": 48}
    guided = settings | {"model.guide_weight": 10**5}  # its attention is flat
    mvba.check_contract(guided, "photos")
    sizes = {"train_scenes": 4, "val_scenes": 2, "test_scenes": 4, "batch_size": 2}
    data = SceneDataModule(DataOptions(image_size=48, **sizes))
    images = data.batch("test", range(4)).images
    outs = []
    for own in settings, guided:
        module = mvba.MVBAModule(own, "photos")
        trainer = Trainer(max_steps=2, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(module, data)
        outs += trainer.predict(module, data)
        torch.testing.assert_close(outs[-1].masks, module(images).masks, atol=1e-3, rtol=0)
    assert outs[0].features.shape == outs[1].features.shape
    assert not torch.allclose(outs[0].masks, outs[1].masks, atol=0.1)
