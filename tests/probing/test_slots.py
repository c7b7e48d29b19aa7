"""The set readout and the properties task, on slots whose content is planted."""

import json

import pandas as pd
import pytest
import torch
from torch import nn

import mvba
import probing
from datamodules import DataOptions, InputError, SceneDataModule
from datamodules.vocabulary import COLOURS
from probing.backbones import open_backbone
from probing.backbones.readouts import set_readout
from tests.datamodules.readers.writers import compressed, drawn, put, save, visible
from tests.probing.planted import SlotCode
from tests.support import TINY

PAIRS = {"tasks": ["pairs"], "variants": ["original"], "layouts": 4, "image_size": 80}
PROPERTIES = {"tasks": ["properties"], "image_size": 64, "property_scenes": 300}


def pair_auc(model, **settings):
    table = probing.probe({"model": model}, **PAIRS, **settings, cache=None).pairs
    return table.query("backbone == 'model' and layer == 'slots'")["auc"].item()


@pytest.mark.parametrize("width", [11, 64])
@pytest.mark.slow
def test_slots_that_hold_objects_pass_the_pair_probe(width):
    assert pair_auc(SlotCode(width=width)) >= 0.99


@pytest.mark.slow
def test_a_bag_of_slots_fails_it_and_so_does_the_pooled_readout():
    assert pair_auc(SlotCode(apart=True)) <= 0.6
    assert pair_auc(SlotCode(), readout="slots") <= 0.6


def test_the_set_readout_is_the_mean_and_the_covariance_in_any_order():
    slots = torch.randn(1, 5, 4)
    rows, columns = torch.triu_indices(4, 4)
    expected = torch.cat([slots[0].mean(0), slots[0].T.cov(correction=0)[rows, columns]])
    torch.testing.assert_close(set_readout(slots[:, torch.randperm(5)])[0], expected)


def test_a_users_layer_is_read_as_a_set_if_it_does_not_grow_with_the_image():
    class Cells(nn.Module):
        def forward(self, images):
            return images[:, :, ::16, ::16].flatten(2).mT

    class Pooled(nn.Module):
        def forward(self, cells):
            return cells[:, :4] * cells.mean(1, keepdim=True)

    vectors = open_backbone(nn.Sequential(Cells(), Pooled())).embed(
        torch.rand(2, 3, 64, 64), "auto"
    )
    assert [x.shape[1] for x in vectors.values()] == [3, 3 + 6]


@pytest.mark.slow
def test_properties_are_read_from_the_slot_that_holds_them():
    models = {"bound": SlotCode(), "apart": SlotCode(apart=True)}
    result = probing.probe(models, **PROPERTIES, cache=None)
    table = result.properties.set_index(["backbone", "property", "head", "matching"]).sort_index()
    assert (table.loc["bound", "colour"]["score"] > 0.85).all()
    assert table.loc["bound", "shape", "linear", "mask"]["score"] > 0.7
    assert table.loc["apart", "shape", "mlp", "mask"]["score"] < 0.45
    # The place is in the masks alone.
    assert table.loc["bound", "place", "mlp", "mask"]["score"] < 0.1
    assert table.loc["bound", "place_with_masks", "linear", "mask"]["score"] > 0.85
    # Matching by loss flatters the constant too.
    constants = table.loc["bound", "shape", "linear"]["constant"]
    assert constants["mask"] == pytest.approx(1 / 3, abs=0.12)
    assert constants["loss"] > constants["mask"] + 0.2
    assert (table["ci_low"] < table["ci_high"]).all()
    shape = result.ranking.query("task == 'properties, shape, by mask'")
    assert shape["backbone"].tolist() == ["bound", "apart"]
    assert len(probing.plot({"planted": result}).axes) == 4


@pytest.mark.slow
def test_a_model_that_draws_its_slots_at_random_is_matched_by_the_masks_of_that_draw():
    class Redrawn(SlotCode):
        def forward(self, images):
            out = super().forward(images)
            order = torch.randperm(out["slots"].shape[1])
            return {name: part[:, order] for name, part in out.items()}

    table = probing.probe(Redrawn(), **PROPERTIES, cache=None).properties
    assert (table.query("property == 'colour' and matching == 'mask'")["score"] > 0.85).all()


@pytest.mark.slow
def test_our_slots_are_those_that_gave_the_masks_also_after_a_restart():
    model = mvba.MVBAModule({"trainer.init_from": "mvba-full", "postprocess.restarts": 1}).predictor
    images = SceneDataModule(DataOptions()).batch("val", range(60)).images
    backbone = model.as_backbone()
    _, slots, masks = backbone.slots_and_masks(images)
    out = model.decompose(images)
    assert slots.equal(out.slots) and masks.equal(out.masks)
    assert not torch.allclose(slots, backbone.run(images)["what"].patches, atol=0.01)


def test_a_stored_set_gives_the_properties_that_it_states():
    name_of = {value: name for name, value in COLOURS.items()}
    listed = []
    for _, number, scene in drawn(sizes={"train": 30}, side=32):
        save(scene.image, f"clevr/images/{number}.png")
        objects = [
            {"shape": shape, "color": name_of[scene.objects[label - 1].colour]}
            | {"mask": compressed(pixels)}
            for label, pixels, shape in visible(scene)
        ]
        listed.append({"image_filename": f"{number}.png", "objects": objects})
    put("clevr/scenes.json", {"scenes": listed})
    scenes = SceneDataModule(DataOptions(root="clevr", image_size=32)).scenes("train")
    for scene in map(scenes.__getitem__, range(len(scenes))):
        for label, stated in enumerate(scene.properties, 1):
            assert tuple(scene.image[scene.mask == label][0]) == COLOURS[stated["colour"]]
        assert len(scene.properties) == scene.mask.max()


def test_a_model_without_slots_is_refused():
    with pytest.raises(InputError, match="no layer of slots"):
        probing.probe(nn.Conv2d(3, 4, 3), **PROPERTIES, cache=None)


@pytest.mark.slow
def test_a_property_is_a_metric_of_a_study(cli, cells_in_process):
    study = ["--study.arms=baseline,full", "--seeds=1", "--study.metric=colour_accuracy"]
    assert "colour_accuracy" in cli("study", *TINY, *study, "--out=study").ok().out
    evaluation = "study/cells/full-seed0/evaluation"
    with open(f"{evaluation}/summary.json") as file:
        mean = json.load(file)["colour_accuracy"]
    assert mean == pytest.approx(
        pd.read_csv(f"{evaluation}/per_image.csv")["colour_accuracy"].mean()
    )
