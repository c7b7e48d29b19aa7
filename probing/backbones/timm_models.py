"""timm's models, read through `forward_intermediates`."""

import difflib
import inspect
from collections.abc import Sequence
from typing import Any

import timm
from torch import Tensor, nn

from datamodules.utils.errors import InputError
from probing.backbones.base import Activation, Backbone, from_map
from probing.backbones.extra_tokens import ExtraTokens
from probing.backbones.hooked import Hooked
from probing.backbones.weights import Weights, load_strictly


def open_timm(
    name: str, address: str, layers: Sequence[str] | None, weights: Weights | None
) -> Backbone:
    """Loads a model of timm, with its pretrained weights or with the given ones."""
    if ":" not in address and not timm.is_model(address):
        close = difflib.get_close_matches(address, timm.list_models(), 1)
        raise InputError(
            f"backbone {name}: not a folder, a timm model or an owner/name on the Hugging Face Hub"
            + (f"; did you mean {close[0]}?" if close else "")
        )
    model = timm.create_model(address, pretrained=weights is None)
    if weights is not None:
        state = weights.state(model.state_dict())
        head = model.pretrained_cfg.get("classifier")
        classes = len(state.get(f"{head if isinstance(head, str) else head[0]}.weight", ()))
        if classes != model.num_classes:  # a fine-tuned head has its own size, or is gone
            model = timm.create_model(address, num_classes=classes)
        load_strictly(model, state, weights)
    if hasattr(model, "dynamic_img_size") and not model.dynamic_img_size:
        # Built anew so that it resamples its position embedding to the image's size.
        flexible = timm.create_model(address, num_classes=model.num_classes, dynamic_img_size=True)
        flexible.load_state_dict(model.state_dict())
        model = flexible
    return adapt_timm(name, model, layers)


def _stages(model: Any) -> list[str]:
    info: Any = getattr(model, "feature_info", [])
    entries = info.get_dicts() if _gives_maps(model) else getattr(info, "info", info)
    return [entry["module"] for entry in entries]


def _gives_maps(model: Any) -> bool:
    """Returns whether it was made with `features_only`, and so returns its stages' maps."""
    return hasattr(getattr(model, "feature_info", None), "out_indices") and not hasattr(
        model, "forward_head"
    )


def adapt_timm(name: str, model: Any, layers: Sequence[str] | None) -> Backbone:
    """Wraps a timm model as a backbone.

    Layers other than its own stages are read by hooks, with the same inputs and readout.
    """
    named = set(layers or [])
    is_inner = not named <= set(_stages(model)) and named <= dict(model.named_modules()).keys()
    backbone: Backbone = Timm(name, model)
    if is_inner or not (hasattr(model, "forward_intermediates") or _gives_maps(model)):
        backbone = hooked = Hooked(name, model, layers)
        hooked.may_have_slots = False
        has_cls = getattr(model, "cls_token", None) is not None
        hooked.extra_tokens = ExtraTokens(getattr(model, "num_prefix_tokens", 0), 0, has_cls)
        hooked.channels = 3 if getattr(model, "output_fmt", "") == "NHWC" else None
    config = model.pretrained_cfg
    backbone.mean = config["mean"]
    backbone.std = config["std"]
    inner = getattr(model, "model", model)  # `features_only` wraps a ViT
    if getattr(inner, "dynamic_img_size", False):
        backbone.patch = inner.patch_embed.patch_size[0]
    elif config.get("fixed_input_size"):
        built_for = getattr(getattr(inner, "patch_embed", None), "img_size", None)
        backbone.fixed_size = (built_for or config["input_size"])[-1]
    return backbone


class Timm(Backbone):
    """Each block or stage, before the final norm."""

    module: Any

    def settings(self) -> object:
        return timm.__version__

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        layers = self._maps(inputs) if _gives_maps(self.module) else self._intermediates(inputs)
        names = _stages(self.module)
        if len(set(names)) != len(layers):
            names = [f"block{number}" for number in range(1, len(layers) + 1)]
        return dict(zip(names, layers, strict=True))

    def _maps(self, inputs: Tensor) -> list[Activation]:
        returned = self.module(inputs)
        maps = returned.values() if isinstance(returned, dict) else returned
        if str(getattr(self.module, "output_fmt", "")).endswith("NHWC"):
            maps = [features.movedim(3, 1) for features in maps]
        return [from_map(features) for features in maps]

    def _intermediates(self, inputs: Tensor) -> list[Activation]:
        forward = self.module.forward_intermediates
        takes_prefix = "return_prefix_tokens" in inspect.signature(forward).parameters
        if not takes_prefix or getattr(self.module, "cls_token", None) is None:
            return [from_map(features) for features in forward(inputs, intermediates_only=True)]
        pairs = forward(inputs, intermediates_only=True, return_prefix_tokens=True)
        return [from_map(features)._replace(cls=prefix[:, 0]) for features, prefix in pairs]

    def fresh_module(self) -> nn.Module:
        architecture = self.module.pretrained_cfg["architecture"]
        flexible = {"dynamic_img_size": True} if self.patch > 1 else {}
        fresh: nn.Module = timm.create_model(architecture, **flexible)
        shapes = [[p.shape for p in m.parameters()][:-2] for m in (fresh, self.module)]
        return fresh if shapes[0] == shapes[1] else super().fresh_module()
