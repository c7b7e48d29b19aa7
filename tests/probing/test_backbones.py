import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from datamodules import InputError
from probing.backbones import open_backbone

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


def normalised(mean, std, images=IMAGES):
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def test_a_transformers_vit_with_its_own_normalisation(tiny_vit):
    model = transformers.ViTModel.from_pretrained(tiny_vit)
    backbone = open_backbone(tiny_vit)
    inputs = normalised([0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    states = model(inputs, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
    cls = backbone.embed(IMAGES, "auto")
    mean = backbone.embed(IMAGES, "mean")
    assert list(cls) == ["block1", "block2"]
    torch.testing.assert_close(cls["block1"], states[1][:, 0])
    torch.testing.assert_close(mean["block2"], states[2][:, 1:].mean(1))
    assert not torch.allclose(backbone.untrained(1).embed(IMAGES, "cls")["block2"], cls["block2"])


def test_an_image_is_enlarged_to_whole_patches_and_not_cropped(tiny_vit):
    image = torch.zeros(2, 3, 36, 36)
    backbone = open_backbone(tiny_vit)
    image[1, :, -2:] = 1
    first, second = backbone.embed(image, "mean")["block1"]
    assert not torch.allclose(first, second, atol=1e-3)


def test_clip_gives_its_vision_tower():
    vision = {**SIZES, "image_size": 32, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES, vision_config=vision))
    model.eval().save_pretrained("clip")
    inputs = normalised([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
    expected = model.vision_model(pixel_values=inputs, output_hidden_states=True).hidden_states[2][
        :, 0
    ]
    backbone = open_backbone("clip")
    torch.testing.assert_close(backbone.embed(IMAGES, "auto")["block2"], expected)
    assert "no image processor" in backbone.notes[0]


@pytest.mark.parametrize("family", ["dinov2_with_registers", "dinov3_vit", "deit"])
def test_extra_tokens_are_not_taken_for_patches(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, image_size=32, patch_size=8)
    layers = open_backbone(transformers.AutoModel.from_config(config)).run(IMAGES)
    assert layers["block1"].patches.shape == (3, 16, 16)


def test_a_transformers_cnn_is_read_by_stage():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    backbone = open_backbone(transformers.ResNetForImageClassification(config))
    assert [x.shape[1] for x in backbone.embed(IMAGES, "auto").values()] == [8, 8, 16]
    with pytest.raises(InputError, match="has no cls"):
        backbone.embed(IMAGES, "cls")


def test_fine_tuned_transformers_weights_load_strictly(tiny_vit):
    tuned = transformers.ViTForImageClassification(
        transformers.AutoConfig.from_pretrained(tiny_vit)
    )
    tuned.save_pretrained("tuned")
    expected = tuned.vit.embeddings.cls_token
    torch.save({"state_dict": {f"model.{k}": v for k, v in tuned.state_dict().items()}}, "w.ckpt")
    for weights in ("w.ckpt", "tuned/model.safetensors"):
        assert torch.equal(
            open_backbone(tiny_vit, weights=weights).module.embeddings.cls_token, expected
        )
    for state, message in [
        ({k: v for k, v in tuned.state_dict().items() if "cls_token" not in k}, "1 missing"),
        (tuned.state_dict() | {"vit.adapter.weight": torch.ones(1)}, "1 unexpected"),
        (tuned.state_dict() | {"vit.embeddings.cls_token": torch.ones(1)}, "1 misshapen"),
    ]:
        torch.save(state, "bad.pt")
        with pytest.raises(InputError, match=f"bad.pt.*{message}"):
            open_backbone(tiny_vit, weights="bad.pt")


def test_a_timm_vit_from_fine_tuned_weights():
    model = timm.create_model("test_vit", num_classes=7, dynamic_img_size=True).eval()
    save_file(model.state_dict(), "w.safetensors")
    backbone = open_backbone("test_vit", weights="w.safetensors")
    seen = []
    model.blocks[2].register_forward_hook(lambda *call: seen.append(call[2]))
    model(normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    cls = backbone.embed(IMAGES, "auto")
    mean = backbone.embed(IMAGES, "mean")
    assert list(cls) == [f"blocks.{at}" for at in range(6)]
    torch.testing.assert_close(cls["blocks.2"], seen[0][:, 0])
    torch.testing.assert_close(mean["blocks.2"], seen[0][:, 1:].mean(1))
    assert not torch.allclose(
        backbone.untrained(1).embed(IMAGES, "cls")["blocks.2"], cls["blocks.2"]
    )


def test_a_timm_cnn_object_keeps_its_mode():
    model = timm.create_model("test_resnet")
    found = open_backbone(model).embed(IMAGES, "auto")
    assert model.training and model.bn1.num_batches_tracked == 0
    inputs = normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    torch.testing.assert_close(found["layer4"], model.eval().forward_features(inputs).mean((2, 3)))


def test_an_own_module_is_read_before_a_later_layer_works_in_place():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten())
    found = open_backbone(model, ["2", "0"]).embed(IMAGES, "auto")
    assert list(found) == ["0", "2"]
    torch.testing.assert_close(found["0"], model[0](IMAGES).mean((2, 3)))
    with pytest.raises(InputError, match="no layer 'head'; it has 0, 1, 2"):
        open_backbone(model, ["head"])


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.filterwarnings("ignore")
def test_weights_are_never_unpickled():
    Path("w.pt").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(InputError, match=r"w\.pt"):
        open_backbone(nn.Linear(1, 1), weights="w.pt")
    assert not Path("ran").exists()


VIT = {**SIZES, "image_size": 32, "patch_size": 8}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2}
EFFICIENT = {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320}
MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
SAM = {**VIT, "output_channels": 8, "window_size": 2, "global_attn_indexes": [1], "mlp_dim": 16}
FAMILIES = {  # config, image processor, and the patches B x N x C of the model's last state
    "vit": (VIT, "ViT", lambda x: x[:, 1:]),
    "deit": (VIT, "DeiT", lambda x: x[:, 2:]),
    "beit": (VIT, "Beit", lambda x: x[:, 1:]),
    "dinov2": (VIT, "Bit", lambda x: x[:, 1:]),
    "dinov2_with_registers": (VIT, "Bit", lambda x: x[:, 5:]),
    "clip_vision_model": (VIT, "CLIP", lambda x: x[:, 1:]),
    "siglip_vision_model": (VIT, "Siglip", lambda x: x),
    "yolos": (
        VIT | {"image_size": [32, 32], "num_detection_tokens": 9},
        "Yolos",
        lambda x: x[:, 1:-9],
    ),
    "swin": (SWIN, "ViT", lambda x: x),
    "sam_vision_model": (SAM, "ViT", lambda x: x.flatten(1, 2)),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [4, 4], "depths": [1, 1]}, "ConvNext", None),
    "efficientnet": (EFFICIENT, "EfficientNet", None),
    "mobilevit": (MOBILE, "MobileViT", None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_its_own_processor_and_forward_pass(family):
    sizes, kind, patches = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    processor = getattr(transformers, f"{kind}ImageProcessor")()
    model.eval().save_pretrained("model"), processor.save_pretrained("model")
    pixels = (255 * IMAGES).byte()
    seen = []
    whole = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
    inputs = processor(images=list(pixels), **whole)["pixel_values"]
    state = model(pixel_values=inputs, output_hidden_states=True).hidden_states[-1]
    backbone = open_backbone("model")
    backbone.module.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    *_, last = backbone.run(pixels / 255).values()
    torch.testing.assert_close(seen[0]["pixel_values"], inputs, atol=1e-3, rtol=1e-4)
    expected = patches(state) if patches else state.flatten(2).mT
    torch.testing.assert_close(
        last.patches, expected, atol=1e-3 * expected.abs().max().item(), rtol=1e-3
    )
    assert last.cls is None or torch.allclose(last.cls, state[:, 0], atol=1e-4)


def test_an_unknown_token_layout_is_refused():
    model = transformers.ViTModel(transformers.ViTConfig(**VIT))
    model.embeddings.register_forward_hook(lambda *call: torch.cat([call[2], call[2][:, :3]], 1))
    with pytest.raises(InputError, match="cannot be told from its other tokens"):
        open_backbone(model).run(IMAGES)


def test_a_users_mae_keeps_its_patches_in_place_and_its_mask_ratio():
    mae = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT))
    vit = transformers.ViTModel(transformers.ViTConfig(**VIT))
    vit.load_state_dict(mae.state_dict(), strict=False)
    backbone = open_backbone(mae)
    state = torch.get_rng_state()
    expected = vit.eval()(normalised(backbone.mean, backbone.std), output_hidden_states=True)
    torch.testing.assert_close(
        backbone.run(IMAGES)["block2"].patches, expected.hidden_states[2][:, 1:]
    )
    assert mae.config.mask_ratio == 0.75 and torch.equal(state, torch.get_rng_state())


class Turned(nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.turn = turn

    def forward(self, x):
        return self.turn(x)


@pytest.mark.parametrize("channels", [4, 6, 16])  # as many as the map has rows, or cells
@pytest.mark.parametrize(
    "turn",
    [
        lambda x: x,
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.flatten(2),
        lambda x: x.flatten(2).mT,
    ],
)
def test_channels_are_found_on_any_axis(turn, channels):
    model = nn.Sequential(nn.Conv2d(3, channels, 8, 8), Turned(turn))
    found = open_backbone(model).run(IMAGES)
    torch.testing.assert_close(found["1"].patches, model[0](IMAGES).flatten(2).mT)


def test_axes_that_cannot_be_told_apart_are_refused():
    with pytest.raises(InputError, match="which axis"):
        open_backbone(nn.Sequential(Turned(lambda x: x[:, :, :3, :3]))).run(IMAGES)


def test_naming_a_timm_layer_changes_nothing_else():
    vit = timm.create_model("test_vit", img_size=32, patch_size=8)
    for readout in ("auto", "mean"):
        expected = open_backbone(vit).embed(IMAGES, readout)["blocks.2"]
        for layers in (["blocks.2"], ["patch_embed", "blocks.2", "blocks.3.mlp"]):
            torch.testing.assert_close(
                open_backbone(vit, layers).embed(IMAGES, readout)["blocks.2"], expected
            )
    sizes = {"img_size": 32, "embed_dim": 8, "window_size": 4, "depths": [1], "num_heads": [2]}
    swin = timm.create_model("swin_tiny_patch4_window7_224", **sizes)
    expected = open_backbone(swin).embed(IMAGES, "auto")["layers.0"]
    inner = open_backbone(swin, ["layers.0.blocks.0"]).embed(IMAGES, "auto")
    torch.testing.assert_close(inner["layers.0.blocks.0"], expected)


def test_weights_are_chosen_from_a_training_checkpoint():
    own = nn.Sequential(nn.Conv2d(3, 2, 1))
    models = {}
    before = own[0].weight.clone()
    for name in ("student", "teacher"):
        models[name] = nn.Sequential(nn.Conv2d(3, 2, 1)).state_dict(prefix="module.backbone.")
        models[name]["module.head.weight"] = torch.ones(3)
    extras = {"args": argparse.Namespace(lr=1.0), "best": np.float64(0.5), "epoch": 3}
    torch.save(models | extras, "dino.pth")
    torch.save({"model": models["student"], "model_ema": models["teacher"]}, "timm.pth")
    with pytest.raises(InputError, match=r"student.*teacher.*weights_key"):
        open_backbone(own, weights="dino.pth")
    with pytest.raises(InputError, match="no 'ema'"):
        open_backbone(own, weights="dino.pth", weights_key="ema")
    for file, key, name in [
        ("dino.pth", "teacher", "teacher"),
        ("dino.pth", "student", "student"),
        ("timm.pth", "EMA", "teacher"),
        ("timm.pth", None, "student"),
    ]:
        found = open_backbone(own, weights=file, weights_key=key)
        assert torch.equal(found.module[0].weight, models[name]["module.backbone.0.weight"])
        assert file in found.notes[0]
    assert torch.equal(own[0].weight, before)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return x.tanh()


def test_a_buffer_that_a_pass_changes_is_put_back():
    model = Counting()
    found = open_backbone(model).embed(IMAGES, "mean")["output"]
    torch.testing.assert_close(found, IMAGES.tanh().mean((2, 3)))
    assert model.seen == 0
