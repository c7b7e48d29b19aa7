"""Vision models of the transformers library: ViT, DINO, DINOv2, CLIP, ResNet and their kin."""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel
from transformers.utils import constants

from datamodules.support.errors import require
from probing.backbones.base import Activation, Backbone, from_map
from probing.backbones.identity import describe
from probing.backbones.weights import State, require_fit, unwrapped

_UNREAD = ("pooler", "classifier", "head", "fc", "text_model", "projection", "logit", "mask_token")


def open_transformers(name: str, address: str, state: State | None, source: object) -> Backbone:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _fetch(AutoConfig, address)
    settings = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    if state is None:
        model, info = _fetch(AutoModel, address, **settings)
        info["unexpected_keys"] = []  # the head or decoder that it was trained with
    else:
        kind = transformers.MODEL_MAPPING[type(config)]
        model, info = kind.from_pretrained(
            None, state_dict=unwrapped(state), ignore_mismatched_sizes=True, **settings
        )

    def read(keys: Any) -> list[str]:
        return [
            key
            for key in keys
            if not any(word in key.split(".")[0] or key.endswith(word) for word in _UNREAD)
        ]

    # transformers fills what is missing with random numbers, and only warns.
    require_fit(
        source or f"backbone {name}",
        missing=read(info["missing_keys"]),
        unexpected=read(info["unexpected_keys"]),
        misshapen=read(entry[0] for entry in info["mismatched_keys"]),
    )
    return Transformers(name, model, address)


def _fetch(kind: Any, address: str, **settings: Any) -> Any:
    """What was downloaded before is used without asking the network."""
    try:
        return kind.from_pretrained(
            address, local_files_only=True, trust_remote_code=False, **settings
        )
    except (OSError, ValueError):
        return kind.from_pretrained(address, trust_remote_code=False, **settings)


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


class Transformers(Backbone):
    """Each block or stage, before the final norm. A ViT's input embedding is left out, since its
    [CLS] is the same for every image.
    """

    module: Any

    def __init__(self, name: str, model: Any, address: str) -> None:
        parts = [getattr(model, "vision_model", model.base_model), model]
        parts = [part for part in parts if "pixel_values" in _arguments(part)]
        require(parts, f"backbone {name}: not a vision model")
        super().__init__(name, parts[0])
        config, self._takes = self.module.config, _arguments(self.module)
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # MAE hides patches even in eval mode
        patch = getattr(config, "patch_size", 1)
        self.patch = patch if isinstance(patch, int) else patch[0]
        try:
            processor = _fetch(AutoImageProcessor, address)
            if getattr(processor, "do_normalize", False):
                self.mean, self.std = processor.image_mean, processor.image_std
        except (OSError, ValueError):
            family = config.model_type.split("_")[0]
            usual = {
                "clip": "OPENAI_CLIP",
                "vit": "IMAGENET_STANDARD",
                "siglip": "IMAGENET_STANDARD",
            }
            prefix = usual.get(family, "IMAGENET_DEFAULT")
            self.mean, self.std = (getattr(constants, f"{prefix}_{x}") for x in ("MEAN", "STD"))
            self.notes = [
                f"{name} has no image processor, so it got its family's usual normalisation: "
                f"mean {self.mean}, std {self.std}."
            ]

    def settings(self) -> object:
        return self.module.config.to_json_string(), transformers.__version__

    def code(self) -> object:
        """The library's version stands for its code, whose attributes change as it runs."""
        parts = self.module.modules()
        return [describe(p) for p in parts if not type(p).__module__.startswith("transformers.")]

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        extra = {key: True for key in ["interpolate_pos_encoding"] if key in self._takes}
        out = self.module(pixel_values=inputs, output_hidden_states=True, **extra)
        states = getattr(out, "reshaped_hidden_states", None) or out.hidden_states
        if states[0].ndim == 4:
            return {f"stage{at}": from_map(state) for at, state in enumerate(states)}
        prefix = states[0].shape[1] - math.prod(side // self.patch for side in inputs.shape[2:])
        require(prefix >= 0, f"backbone {self.name}: cannot tell its patches from its other tokens")
        return {
            f"block{at}": Activation(state[:, prefix:], state[:, 0] if prefix else None)
            for at, state in enumerate(states[1:], 1)
        }

    def fresh_module(self) -> nn.Module:
        fresh: nn.Module = type(self.module)(self.module.config)
        return fresh
