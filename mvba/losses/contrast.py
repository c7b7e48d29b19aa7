"""The contrast of slots over time, after SlotContrast (Manasyan and others, 2025)."""

import torch.nn.functional as F
from torch import Tensor

_TEMPERATURE = 0.1
_FULL_AREA = 0.01  # a slot that holds this share of a frame counts in full


def contrast_cost(slots: Tensor, maps: Tensor, frames: int) -> Tensor:
    """Asks each slot to be more like itself in the next frame than like any other of the batch.

    Slots are BT x K x D, and maps BT x K x h x w, one clip after another. The first slot is left
    out, since all backgrounds are alike. So are empty slots, by degrees.
    """

    def by_frame(x: Tensor) -> Tensor:
        """Reshapes BT x K x ... to T x B(K - 1) x ..., without the background's slot."""
        return x[:, 1:].unflatten(0, (-1, frames)).transpose(0, 1).flatten(1, 2)

    directions = by_frame(F.normalize(slots, dim=2))
    cosines = directions[:-1] @ directions[1:].mT
    finds_itself = (cosines / _TEMPERATURE).log_softmax(2).diagonal(dim1=1, dim2=2)
    areas = by_frame(maps.detach().mean((2, 3)))
    weights = (areas[:-1] / _FULL_AREA).clamp(max=1)
    return -(weights * finds_itself).mean()
