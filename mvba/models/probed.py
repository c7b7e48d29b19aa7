"""One of our models as a backbone for `probing`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from probing.backbones.base import Activation, Backbone
from probing.backbones.digests import source_digest


class ModelStages(Backbone):
    """Its layers are those that the model's own `activations` names."""

    module: Any  # a SlotModel, which imports this file
    has_slots = True

    def __init__(self, name: str, module: Any) -> None:
        super().__init__(name, module)
        self.scene_size = module.image_size

    def settings(self) -> object:
        backbone = self.module.backbone
        blueprint = self.module.blueprint
        return [
            blueprint and blueprint.sections(),
            backbone and backbone.digest,
            self.module.masks_from,
            self.module.postprocess,
            source_digest("mvba/**/*.py"),
        ]

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        return dict(self.module.activations(self.module.inputs_from(inputs)))

    def activations_and_masks(self, inputs: Tensor) -> tuple[dict[str, Activation], Tensor]:
        """The slots as the decoder gets them, and their masks after any post-processing."""
        out = self.module.before_and_after(inputs, with_raw=False).refined
        layers = {} if out.slots is None else {"slots": Activation(out.slots, are_slots=True)}
        return layers, out.masks

    def masks(self, images: Tensor) -> Tensor:
        return self._call(self.activations_and_masks, images)[1]

    def fresh_module(self) -> nn.Module:
        if self.module.blueprint is None:
            return super().fresh_module()
        fresh: nn.Module = replace(self.module.blueprint, seed=torch.initial_seed()).build()
        return fresh
