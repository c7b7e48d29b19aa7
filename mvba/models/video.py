"""Video as a scan over an image model: each frame's slots start from those of the frame before.

This adds no weights. A model that is trained on clips is still an image model, and learns to make
use of what is carried.
"""

import torch
from torch import Tensor, nn

from mvba.models.base import SlotModel
from mvba.models.decomposition import Decomposition, concatenated, map_parts
from mvba.nn.carrying import Previous


def scan(attention: nn.Module, features: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """Runs an attention layer through a batch of clips, with gradients.

    The features are BT x C x h x w, one clip after another. So are the slots and maps it returns.
    """
    steps: list[Previous] = []
    for frame in features.unflatten(0, (-1, frames)).unbind(1):
        slots, maps = attention(frame, previous=steps[-1] if steps else None)
        steps.append(Previous(frame, slots, maps))
    slots = torch.stack([step.slots for step in steps], 1)  # B x T x K x D
    maps = torch.stack([step.maps for step in steps], 1)
    return slots.flatten(0, 1), maps.flatten(0, 1)


class CarriedSlots:
    """Splits one video. Each call takes its next few frames, so that memory stays bounded."""

    def __init__(self, model: SlotModel) -> None:
        self.model = model
        self.previous: Previous | None = None

    def __call__(self, frames: Tensor, inputs: Tensor | None = None) -> Decomposition:
        """Takes T x 3 x H x W in [0, 1], and the model's inputs if the caller has them."""
        model = self.model
        pieces = []
        with model.inference():
            for number, frame in enumerate(frames.split(1)):
                image = frame.to(model.mean)
                prepared = model.prepare(image) if inputs is None else inputs[number, None]
                out, self.previous = model.infer_after(prepared, self.previous)
                out = model.refine(out, image)
                pieces.append(map_parts(out, lambda part: part.to(frames.device)))
        return concatenated(pieces)
