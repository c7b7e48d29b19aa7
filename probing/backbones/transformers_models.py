"""Vision models of the transformers library: ViT, DINO, DINOv2, CLIP, ResNet and their kin."""

import copy
import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel
from transformers.utils import constants

from datamodules.discovery.names import brief
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_json
from probing.backbones.axes import Axes, as_tokens, find_axes
from probing.backbones.base import Activation, Backbone, DualEncoder, stacked
from probing.backbones.extra_tokens import ExtraTokens
from probing.backbones.image_text_to_text import ImageTextToText
from probing.backbones.submodules import nameable
from probing.backbones.weights import Weights, is_head, refuse_misfits

_TOWERS = ("vision_model", "vision_encoder")
_INPUTS = {"pixel_values", "pixel_values_videos"}
_SWITCHES = ("interpolate_pos_encoding", "skip_predictor")
_UNREAD = ("pooler", "classifier", "head", "fc", "text_model", "projection", "logit", "mask_token")
# They borrow another family's processor, whose defaults are not those that they were trained with.
_IMAGENET = ("dino", "vit_mae", "vit_msn", "resnet", "regnet", "swin", "convnext", "deit", "hiera")


def open_transformers(
    name: str, address: str, weights: Weights | None, to_answer: bool = False
) -> Backbone:
    """Loads a model of transformers. It raises if a layer that is read would be random."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _fetch(AutoConfig, address)
    settings = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    answers = to_answer and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = transformers.AutoModelForImageTextToText if answers else AutoModel
    if weights is None:
        model, info = _fetch(loader, address, **settings)
        info["unexpected_keys"] = []  # the head or decoder that it was trained with
    else:
        with torch.device("meta"):
            empty = loader.from_config(config)
        state = weights.state(empty.state_dict())
        model, info = type(empty).from_pretrained(
            None, state_dict=state, ignore_mismatched_sizes=True, **settings
        )

    def read(keys: Any) -> list[str]:
        """Returns the keys that belong to the vision tower's layers."""
        return [
            key
            for key in keys
            if not any(word in key.split(".")[0] or key.endswith(word) for word in _UNREAD)
        ]

    # transformers fills what is missing with random numbers, and only warns.
    missing = sorted(info["missing_keys"])
    misshapen = sorted(entry[0] for entry in info["mismatched_keys"])
    refuse_misfits(
        weights or f"backbone {name}",
        missing=missing if answers else read(missing),
        unexpected=read(key for key in info["unexpected_keys"] if not is_head(key)),
        misshapen=misshapen if answers else read(misshapen),
    )
    backbone = adapt_transformers(name, model, address, to_answer)
    if isinstance(backbone, Transformers):  # the scale of the logits changes no cosine
        backbone.random_weights = [key for key in missing + misshapen if "logit_" not in key]
    return backbone


def adapt_transformers(name: str, model: Any, address: str, to_answer: bool) -> Backbone:
    """Wraps a loaded model of transformers, for its vision tower or to answer questions."""
    if to_answer and model.can_generate():
        try:
            processor = _fetch(transformers.AutoProcessor, address)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"backbone {name}: no processor ({first_line(error)})") from error
        require(hasattr(processor, "image_processor"), f"backbone {name}: not a vision model")
        return ImageTextToText(name, model, processor)
    if hasattr(model, "timm_model"):
        from probing.backbones.timm_models import adapt_timm

        return adapt_timm(name, model.timm_model, None)
    return Transformers(name, model, address)


def _fetch(kind: Any, address: str, **settings: Any) -> Any:
    """Calls `from_pretrained`, and uses what was downloaded before without asking the network."""
    try:
        return kind.from_pretrained(
            address, local_files_only=True, trust_remote_code=False, **settings
        )
    except (OSError, ValueError):
        return kind.from_pretrained(address, trust_remote_code=False, **settings)


def _saved_tokenizer(address: str) -> Any:
    """Loads a tokenizer as it was saved.

    AutoTokenizer would build a user's own anew, by the rules of the model's family.
    """
    settings = Path(address, "tokenizer_config.json")
    generic = transformers.PreTrainedTokenizerFast
    is_generic = settings.is_file() and read_json(settings).get("tokenizer_class") in (
        "PreTrainedTokenizerFast",
        "TokenizersBackend",
    )
    return _fetch(generic if is_generic else transformers.AutoTokenizer, address)


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def _input_units(name: str, processor: Any) -> tuple[Any, Any, list[int]]:
    """Returns the mean, spread and channel order, read off what the processor makes of plain
    colours.

    Its attributes do not tell: EfficientNet's divides twice, and MobileViT's flips to BGR.
    """
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (51, 102, 204)])
    images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in colours.tolist()]
    made = processor(images=images, return_tensors="pt").get("pixel_values", torch.empty(0))
    if made.ndim == 3:  # it has cut them into rows of patches, with the channels last
        made = made[:, 0, :3, None, None]
    unknown = f"backbone {name}: its image processor does more than scale each colour channel"
    require(made.ndim == 4 and made.shape[:2] == (5, 3), unknown)
    black, *rest, mixed = made[:, :, made.shape[2] // 2, made.shape[3] // 2].double().numpy()
    gains = (np.array(rest) - black).T  # its channel x ours
    order = np.abs(gains).argmax(1)
    std = 1 / gains[range(3), order]
    mean = -black * std
    require(np.allclose((colours[4][order] / 255 - mean) / std, mixed, 1e-3, 1e-3), unknown)
    stated: list[Any] = [getattr(processor, key, None) for key in ("image_mean", "image_std")]
    is_as_stated = np.shape(stated[0]) == (3,) and np.allclose(stated, [mean, std], atol=1e-5)
    return *(
        stated if is_as_stated else (mean.round(6).tolist(), std.round(6).tolist())
    ), order.tolist()


class Transformers(Backbone):
    """Each block or stage, before the final norm. A ViT's input embedding is left out, since its
    [CLS] is the same for every image.
    """

    module: Any
    random_weights: Sequence[str] = ()  # beyond its layers: those that the checkpoint did not hold

    def __init__(self, name: str, model: Any, address: str) -> None:
        towers = [getattr(model, key) for key in _TOWERS if hasattr(model, key)]
        parts = [x for x in (*towers, model.base_model, model) if _INPUTS & {*_arguments(x)}]
        require(parts, f"backbone {name}: not a vision model")
        super().__init__(name, parts[0])
        self.whole = model
        self.address = address
        self._takes = _arguments(self.module)
        self._axes: dict[int, dict[str, Axes]] = {}  # by the size of the images
        config = self.module.config
        patch = getattr(config, "patch_size", 1)
        self.patch = patch if isinstance(patch, int) else patch[0]
        self._path = next(name for name, part in model.named_modules() if part is self.module)
        has_cls = self._count("cls_token", "class_embedding")
        before = has_cls + self._count("distillation_token", "register_tokens")
        self.extra_tokens = ExtraTokens(before, self._count("detection_tokens"), bool(has_cls))
        if config.model_type.startswith("sam"):  # its position embedding has one size
            self.fixed_size = getattr(config, "image_size", None)
        self.processor = None
        try:
            self.processor = _fetch(AutoImageProcessor, address)
        except (OSError, ValueError):
            self._take_usual_units(config.model_type.removesuffix("_vision_model"))
        else:
            self.mean, self.std, self.order = _input_units(name, self.processor)

    def _take_usual_units(self, family: str) -> None:
        try:
            kinds = transformers.IMAGE_PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
            kind = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))
        except KeyError:
            kind = None
        if kind is None or family.startswith(_IMAGENET):
            self.mean = constants.IMAGENET_DEFAULT_MEAN
            self.std = constants.IMAGENET_DEFAULT_STD
        else:
            self.mean, self.std, self.order = _input_units(self.name, kind())
        self.notes = [
            f"{self.name} has no image processor, so it got its family's usual normalisation: "
            f"mean {self.mean}, std {self.std}."
        ]

    def submodules(self) -> dict[str, nn.Module]:
        """Returns those of the vision tower, by their names in it and in the whole model."""
        parts = super().submodules()
        return parts | {f"{self._path}.{name}": x for name, x in parts.items() if self._path}

    def settings(self) -> object:
        return self.module.config.to_json_string(), transformers.__version__

    def _count(self, *kinds: str) -> int:
        """Counts the learned tokens with these names. A pooling head's query is not a token."""
        tokens = [
            weight
            for key, weight in self.module.named_parameters()
            if key.endswith(kinds) and not key.startswith(("head.", "pooler."))
        ]
        return sum(weight.numel() // weight.shape[-1] for weight in tokens)

    def _pixel_arguments(self, inputs: Tensor) -> dict[str, Tensor]:
        """Returns the images as the model takes them.

        A tower for any proportions, as SigLIP 2's NaFlex, takes a row of patches.
        """
        if "pixel_values_videos" in self._takes:  # the image is held still for one tubelet
            frames = self.module.config.tubelet_size
            return {"pixel_values_videos": inputs[:, None].expand(-1, frames, -1, -1, -1)}
        if "spatial_shapes" not in self._takes:
            return {"pixel_values": inputs}
        squares = inputs.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = squares.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
        return {
            "pixel_values": patches,
            "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.long),
            "spatial_shapes": torch.tensor(
                [squares.shape[2:4]] * len(inputs), device=inputs.device
            ),
        }

    def _states(self, inputs: Tensor) -> dict[str, Tensor]:
        extra: dict[str, Any] = {key: True for key in _SWITCHES if key in self._takes}
        config = self.module.config
        count = math.prod(n // self.patch for n in inputs.shape[2:])
        with ExitStack() as stack:
            if config.model_type == "vit_mae":  # it hides and shuffles patches, in eval mode too
                stack.callback(setattr, config, "mask_ratio", config.mask_ratio)
                config.mask_ratio = 0.0
                extra["noise"] = torch.arange(count, device=inputs.device).expand(len(inputs), -1)
            out = self.module(**self._pixel_arguments(inputs), output_hidden_states=True, **extra)
        states = getattr(out, "reshaped_hidden_states", None) or getattr(out, "hidden_states", None)
        require(states, self._way_out("it gives no hidden states"))
        numbered = {f"stage{index}": state for index, state in enumerate(states or ())}
        if torch.equal(numbered["stage0"], inputs):  # some list the image as their first state
            del numbered["stage0"]
        return numbered

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        states = self._states(inputs)
        side = inputs.shape[2]
        if all(state.ndim == 4 for state in states.values()):
            if side not in self._axes:
                self._axes[side] = find_axes(states, self._states, inputs, self.name, None)
            return {
                name: Activation(as_tokens(state, self._axes[side][name].channels))
                for name, state in states.items()
            }
        before, after, has_cls = self.extra_tokens
        count = (side // self.patch) ** 2
        require(
            all(x.ndim == 3 and x.shape[1] == before + count + after for x in states.values()),
            self._way_out("its patches cannot be told from its other tokens"),
        )
        return {
            f"block{index}": Activation(
                state[:, before : before + count], state[:, 0] if has_cls else None
            )
            for index, state in enumerate(list(states.values())[1:], 1)
        }

    def _way_out(self, problem: str) -> str:
        return (
            f"backbone {self.name}: {problem}; wrap it in an nn.Module of your own whose forward "
            "takes images in [0, 1], and name its layers, which are among "
            f"{nameable(super().submodules())}"
        )

    def dual_encoder(self, task: str, side: int) -> DualEncoder:
        model = self.whole
        if not hasattr(model, "get_text_features"):
            return super().dual_encoder(task, side)
        require(
            not self.random_weights,
            f"{task}: {self.name} holds no weights for {brief(self.random_weights, 2)}, so its "
            "text tower or its projections would be random",
        )
        try:
            tokenizer = _saved_tokenizer(self.address)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{task}: {self.name}: no tokenizer ({first_line(error)})") from error
        # Without its files, transformers builds a tokenizer to which all words are unknown.
        has_words = len(tokenizer) > len(tokenizer.all_special_tokens)
        require(has_words, f"{task}: {self.name}: no tokenizer (its files are missing)")
        # SigLIP reads its last position, so it needs the padding that it was trained with.
        length = model.config.text_config.max_position_embeddings
        padding = "max_length" if "siglip" in model.config.model_type else "longest"
        config = self.module.config
        side = getattr(config, "image_size", None) or self.patch * math.isqrt(config.num_patches)

        def image(pictures: list[Image.Image]) -> Tensor:
            if self.processor:  # it resizes and crops a photograph as published scores do
                inputs = self.processor(images=pictures, return_tensors="pt").to(self.device)
            else:
                inputs = self._pixel_arguments(self._inputs(stacked(pictures, side)))
            features = model.get_image_features(**inputs)
            return getattr(features, "pooler_output", features)

        def text(texts: list[str]) -> Tensor:
            tokens = tokenizer(
                texts, padding=padding, max_length=length, truncation=True, return_tensors="pt"
            )
            features = model.get_text_features(**tokens.to(self.device))
            return getattr(features, "pooler_output", features)

        settings = f"{self.processor} {type(tokenizer).__name__} {tokenizer('a Red circle')}"
        return DualEncoder(model.to(self.device), image, text, side, settings)

    def fresh_module(self) -> nn.Module:
        fresh: nn.Module = type(self.module)(copy.deepcopy(self.module.config))
        return fresh
