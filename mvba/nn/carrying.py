"""What an attention layer needs in order to carry its slots from one frame to the next."""

from typing import NamedTuple

from torch import Tensor

CARRIED = -1
"""The place of a slot that goes on from the frame before, and does not start anew at a cell."""


class Previous(NamedTuple):
    """What the attention took and gave in the frame before."""

    features: Tensor  # B x C x h x w
    slots: Tensor  # B x K x D
    maps: Tensor  # B x K x h x w
