"""An MVBA model as a backbone to probe, stage by stage."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from mvba.model.layers import mean_under
from probing.backbones.base import Activation, Backbone, from_map


class Stages(Backbone):
    """`encoder` and `slot_attention`, then `where`, and `what` or `readout`, if it has them.

    WHERE yields only maps, so its layer is each slot joined to the features under its map.
    """

    module: Any  # an MVBA, which imports this file
    has_slots = True

    def is_spatial(self, layer: str) -> bool:
        return layer == "encoder"

    def settings(self) -> object:
        model = self.module
        options = {key: value for key, value in asdict(model.options).items() if key != "masks"}
        return options, asdict(model.recipe), model.backbone and model.backbone.digest

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        model = self.module
        out = model(model.prepare(inputs))
        layers = {"encoder": from_map(out.features), "slot_attention": Activation(out.raw_slots)}
        if out.where is not None:
            pooled = mean_under(out.where, out.features)
            layers["where"] = Activation(torch.cat([out.raw_slots, pooled], 2))
        if model.what is not None or model.readout is not None:
            layers["readout" if model.what is None else "what"] = Activation(out.slots)
        return layers

    def fresh_module(self) -> nn.Module:
        model, seed = self.module, torch.initial_seed()
        sizes, home = (model.options, model.recipe, model.image_size), model.makers["encoder"].home
        fresh: nn.Module = type(model)(*sizes, seed, model.backbone, home)
        return fresh
