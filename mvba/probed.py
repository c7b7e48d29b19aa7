"""One of our models as a backbone for `probing`."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.models.base import has
from mvba.nn.weights import seeded
from probing.backbones.base import Activation, Backbone, from_map
from probing.backbones.digests import source_digest


class ModelStages(Backbone):
    """Its layers are those that the model's `activations` names, or else its slots."""

    module: Any  # a Predictor, which imports this file
    has_slots = True

    def __init__(self, name: str, predictor: Any) -> None:
        super().__init__(name, predictor)
        self.scene_size = predictor.image_size

    def submodules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.module.model.named_modules() if name}

    def settings(self) -> object:
        backbone = self.module.backbone
        return [
            self.module.arguments,
            backbone and backbone.digest,
            self.module.masks_from,
            self.module.postprocess,
            source_digest("mvba/**/*.py"),
        ]

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        model = self.module.model
        layers = (
            model.activations(inputs)
            if has(model, "activations")
            else {"slots": model(inputs).slots}
        )
        require(
            all(x is not None for x in layers.values()),
            f"{self.module.title} has no layers to probe",
        )
        return {
            name: from_map(values) if values.ndim == 4 else Activation(values, are_slots=True)
            for name, values in layers.items()
        }

    def activations_and_masks(self, inputs: Tensor) -> tuple[dict[str, Activation], Tensor]:
        """Returns the slots as the decoder gets them, and their masks after any post-processing."""
        out = self.module.before_and_after(inputs, with_raw=False).refined
        layers = {} if out.slots is None else {"slots": Activation(out.slots, are_slots=True)}
        return layers, out.masks

    def masks(self, images: Tensor) -> Tensor:
        return self._call(self.activations_and_masks, images)[1]

    def fresh_module(self) -> nn.Module:
        model = self.module.model
        seed = torch.initial_seed()
        with seeded(seed, "model"):
            untrained = model.rebuilt(**{"seed": seed} if "seed" in model.arguments else {})
        fresh: nn.Module = self.module.changed(model=untrained, training_images=None)
        return fresh
