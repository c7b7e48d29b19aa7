"""A small random model of each family is read as its own library reads it, or refused by name."""

import pytest
import timm
import torch
import transformers
from torch import nn

import probing
from datamodules import InputError
from probing.backbones import open_backbone

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"intermediate_size": 32, "image_size": 64, "patch_size": 16}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 12, 24, 40]}
WINDOWS = {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 12, "window_size": 4}
WINDOWS |= {"image_size": 64}
# Each family's settings, and the tokens that its hidden states have before the patches.
TRANSFORMERS = {
    "aimv2_vision_model": (VIT, 0),
    "beit": (VIT, 1),
    "bit": (STAGES | {"embedding_size": 8, "num_groups": 1}, 0),
    "clip_vision_model": (VIT, 1),
    "convnext": (STAGES, 0),
    "convnextv2": (STAGES, 0),
    "data2vec-vision": (VIT, 1),
    "deit": (VIT, 2),
    "dinov2": (VIT, 1),
    "dinov2_with_registers": (VIT, 5),
    "dinov3_vit": (VIT | {"num_register_tokens": 2}, 3),
    "focalnet": (STAGES | {"embed_dim": 8, "image_size": 64}, 0),
    "ijepa": (VIT, 0),
    "mobilenet_v1": ({"depth_multiplier": 0.25}, 0),
    "mobilenet_v2": ({"depth_multiplier": 0.25}, 0),
    "poolformer": (STAGES, 0),
    "regnet": (STAGES | {"groups_width": 4}, 0),
    "resnet": (STAGES, 0),
    "segformer": (STAGES | {"num_attention_heads": [1, 1, 1, 1]}, 0),
    "siglip_vision_model": (VIT, 0),
    "swin": (WINDOWS, 0),
    "swinv2": (WINDOWS, 0),
    "vit": (VIT, 1),
    "vit_msn": (VIT, 1),
}
REFUSED = {"pvt": {"depths": [1, 1, 1, 1], "image_size": 64}, "bert": VIT | {"vocab_size": 9}}
TIMM = [
    *("test_byobnet", "test_convnext", "test_efficientnet", "test_mambaout", "test_nfnet"),
    *("test_resnet", "test_vit", "test_vit2", "test_vit3", "efficientvit_b0", "ghostnet_050"),
    *("lcnet_035", "mobilenetv3_small_050", "mobilevit_xxs", "pvt_v2_b0", "regnetx_002"),
    *("edgenext_xx_small", "xcit_nano_12_p16_224", "deit_tiny_distilled_patch16_224"),
]


def normalised(images, mean, std):
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def assert_same_layers(vectors, expected):
    assert len(vectors) == len(expected)
    for ours, theirs in zip(vectors.values(), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * float(theirs.abs().max()))


def built(family, settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))


@pytest.mark.parametrize("family", TRANSFORMERS)
@torch.no_grad()
def test_a_model_of_transformers(family):
    settings, prefix = TRANSFORMERS[family]
    model = built(family, settings).eval()
    backbone = open_backbone(model)
    images = torch.rand(2, 3, 64, 64)
    inputs = normalised(images, backbone.mean, backbone.std)
    out = model(pixel_values=inputs, output_hidden_states=True)
    states = getattr(out, "reshaped_hidden_states", None) or out.hidden_states
    if states[0].ndim == 4:
        expected = [state.mean((2, 3)) for state in states]
    else:
        expected = [state[:, prefix:].mean(1) for state in states[1:]]
    assert_same_layers(backbone.embed(images, "mean"), expected)


@pytest.mark.parametrize("family", REFUSED)
def test_a_layout_that_is_not_known_is_refused_by_name(family):
    model = built(family, REFUSED[family])
    with pytest.raises(InputError, match=type(model).__name__):
        open_backbone(model).embed(torch.rand(2, 3, 64, 64), "mean")


@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_a_model_of_timm(name):
    model = timm.create_model(name, features_only=True).eval()
    config = model.pretrained_cfg
    images = torch.rand(2, 3, *config["input_size"][1:])
    maps = model(normalised(images, config["mean"], config["std"]))
    channels = model.feature_info.channels()
    expected = [
        x.mean((2, 3)) if x.shape[1] == count else x.mean((1, 2))
        for x, count in zip(maps, channels, strict=True)
    ]
    assert_same_layers(open_backbone(model).embed(images, "mean"), expected)


def test_timms_model_inside_transformers_gets_timms_normalisation():
    model = transformers.TimmWrapperModel(
        transformers.TimmWrapperConfig(architecture="test_resnet")
    )
    images = torch.rand(2, 3, 64, 64)
    expected = open_backbone(model.timm_model).embed(images, "mean")
    torch.testing.assert_close(open_backbone(model).embed(images, "mean"), expected)


def test_a_part_that_gives_no_features_is_passed_over():
    class Head(nn.Module):
        def forward(self, features):
            return {"loss": features.mean()}

    backbone = open_backbone(nn.Sequential(nn.Conv2d(3, 4, 3), Head()))
    assert list(backbone.embed(torch.rand(2, 3, 32, 32), "auto")) == ["0"]


class NanText(nn.Conv2d):
    def encode_image(self, images):
        return self(images).mean((2, 3))

    def encode_text(self, texts):
        return torch.full((len(texts), 4), torch.nan)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "encode_text gives NaN"),
        ({"caption_trials": 4.5}, "caption_trials"),
        ({"caption_objects": [1.0]}, "caption_objects"),
        ({"readout": "max"}, "readout"),
    ],
)
def test_captions_refuse_nan_and_options_of_the_wrong_kind(settings, cause):
    light = {"tasks": ["captions"], "image_size": 32, "caption_trials": 4, "cache": None}
    with pytest.raises(InputError, match=cause):
        probing.probe(NanText(3, 4, 3), **light | settings)
