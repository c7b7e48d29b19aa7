"""A module is probed as it is used: with its [CLS] token, its normalisation and all its layers."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import nn

import probing
from datamodules import InputError
from probing.backbones import open_backbone
from probing.measures.behaviour import auc_pseudo_values

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}


class Transformer(nn.Module):
    def __init__(self, learned, are_first):
        super().__init__()
        self.are_first = are_first
        self.cls_and_registers = nn.Parameter(torch.randn(1, learned, 6))
        self.embed = nn.Conv2d(3, 6, 8, 8)
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)])
        self.unused = nn.Linear(6, 6)

    def forward(self, images):
        parts = [self.cls_and_registers.expand(len(images), -1, -1)]
        parts.insert(self.are_first, self.embed(images).flatten(2).mT)
        return self.blocks[0](torch.cat(parts, 1))


@pytest.mark.parametrize(("learned", "are_first"), [(1, True), (5, True), (1, False)])
def test_learned_tokens_are_no_patches(learned, are_first):
    model = Transformer(learned, are_first).eval()
    layer = open_backbone(model).run(IMAGES)["blocks.0"]
    with torch.no_grad():
        tokens = model(IMAGES)
    torch.testing.assert_close(layer.patches, tokens[:, learned:] if are_first else tokens[:, :16])
    torch.testing.assert_close(layer.cls, tokens[:, 0 if are_first else 16])


def test_a_layer_that_is_left_out_is_named():
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())
    result = probing.probe(model, tasks=["patches"], patch_images=16, pair_steps=1, image_size=64)
    assert any("leaves out 1 of" in note for note in result.notes)
    backbone = open_backbone(Transformer(1, True))
    backbone.run(IMAGES)
    assert "unused" in backbone.notes[0]
    with pytest.raises(InputError, match=r"never calls unused.*embed"):
        open_backbone(Transformer(1, True), ["unused"]).run(IMAGES)


class Stating(nn.Module):
    image_mean = (0.1, 0.2, 0.3)
    image_std = (0.5, 0.5, 0.25)

    def __init__(self, applies_it):
        super().__init__()
        self.applies_it = applies_it
        self.conv = nn.Conv2d(3, 4, 8, 8)

    def normalised(self, images):
        mean, std = torch.tensor([self.image_mean, self.image_std])[..., None, None]
        return (images - mean) / std

    def forward(self, images):
        return self.conv(self.normalised(images) if self.applies_it else images)


@pytest.mark.parametrize("applies_it", [False, True])
def test_a_stated_normalisation_is_applied_once(applies_it):
    model = Stating(applies_it)
    expected = model.conv(model.normalised(IMAGES)).flatten(2).mT
    torch.testing.assert_close(open_backbone(model).run(IMAGES)["conv"].patches, expected)


def sam():
    vision = SIZES | {"image_size": 32, "output_channels": 8, "mlp_dim": 8, "window_size": 2}
    prompts = {"hidden_size": 16, "image_size": 32, "patch_size": 8}
    decoder = {"hidden_size": 16, "mlp_dim": 8, "num_attention_heads": 2}
    config = transformers.SamConfig(
        vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder
    )
    return transformers.SamModel(config)


def v_jepa():
    predictor = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    return transformers.VJEPA2Model(transformers.VJEPA2Config(crop_size=32, **SIZES, **predictor))


def blip():
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.Blip2Config(
        vision_config=SIZES | {"image_size": 32, "intermediate_size": 8},
        qformer_config=small | {"intermediate_size": 8},
        text_config=small | {"model_type": "opt", "ffn_dim": 8, "word_embed_proj_dim": 8},
    )
    return transformers.Blip2ForConditionalGeneration(config)


@pytest.mark.slow
@pytest.mark.parametrize("build", [sam, v_jepa, blip])
def test_the_vision_tower_of_a_larger_model_is_read(build):
    build().save_pretrained("model")
    layers = open_backbone("./model").run(IMAGES)
    assert [tuple(x.patches.shape) for x in layers.values()][-2:] == [(3, 16, 24)] * 2


def test_any_submodule_of_a_named_model_is_a_layer(tiny_vit):
    whole = open_backbone(tiny_vit)
    name = next(name for name in whole.submodules() if name.endswith("1.attention"))
    seen = []
    whole.submodules()[name].register_forward_hook(lambda _, __, output: seen.append(output))
    expected = whole.run(IMAGES)["block1"]
    attention = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
    layers = open_backbone(tiny_vit, ["block1", name]).run(IMAGES)
    assert list(layers) == ["block1", name]
    torch.testing.assert_close(layers["block1"].patches, expected.patches)
    torch.testing.assert_close(layers[name].patches, attention[:, 1:])
    torch.testing.assert_close(layers[name].cls, attention[:, 0])


def test_pseudo_values_average_to_the_auc():
    random = np.random.default_rng(0)
    is_positive = random.random(60) < 0.4
    scores = (random.normal(size=60) + is_positive).round(1)
    values = auc_pseudo_values(scores, is_positive, random.integers(0, 25, 60))
    assert values.mean() == pytest.approx(roc_auc_score(is_positive, scores))
