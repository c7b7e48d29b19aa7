"""One of our models as a backbone for `probing`."""

from typing import Any

import torch
from torch import Tensor, nn

from probing.backbones.base import Activation, Backbone


class ModelStages(Backbone):
    """Its layers are those that the model's own `activations` names."""

    module: Any  # a SlotModel, which imports this file
    has_slots = True

    def __init__(self, name: str, module: Any) -> None:
        super().__init__(name, module)
        self.scene_size = module.image_size

    def settings(self) -> object:
        backbone = self.module.backbone
        return self.module.built_from, backbone and backbone.digest

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        return dict(self.module.activations(self.module.prepare(inputs)))

    def activations_and_masks(self, inputs: Tensor) -> tuple[dict[str, Activation], Tensor]:
        """The slots as the decoder gets them. Unlike the stages, they are from after restarts."""
        out = self.module.decompose_batch(inputs)
        layers = {} if out.slots is None else {"slots": Activation(out.slots, are_slots=True)}
        return layers, out.masks

    def fresh_module(self) -> nn.Module:
        if self.module.rebuild is None:
            return super().fresh_module()
        fresh: nn.Module = self.module.rebuild(seed=torch.initial_seed())
        return fresh
