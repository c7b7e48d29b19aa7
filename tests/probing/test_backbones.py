import pickle
from pathlib import Path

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
    model, backbone = transformers.ViTModel.from_pretrained(tiny_vit), open_backbone(tiny_vit)
    inputs = normalised([0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    states = model(inputs, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
    cls, mean = backbone.embed(IMAGES, "auto"), backbone.embed(IMAGES, "mean")
    assert list(cls) == ["block1", "block2"]
    torch.testing.assert_close(cls["block1"], states[1][:, 0])
    torch.testing.assert_close(mean["block2"], states[2][:, 1:].mean(1))
    assert not torch.allclose(backbone.untrained(1).embed(IMAGES, "cls")["block2"], cls["block2"])


def test_an_image_is_enlarged_to_whole_patches_and_not_cropped(tiny_vit):
    image, backbone = torch.zeros(2, 3, 36, 36), open_backbone(tiny_vit)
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
    backbone, seen = open_backbone("test_vit", weights="w.safetensors"), []
    model.blocks[2].register_forward_hook(lambda *call: seen.append(call[2]))
    model(normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    cls, mean = backbone.embed(IMAGES, "auto"), backbone.embed(IMAGES, "mean")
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
