"""What a loss term of the user's own gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from mvba.nn.decoders import Decoded


@dataclass
class Rendering:
    """What a loss term of your own gets. Every part carries gradients.

    Training may decode only a sample of the pixels. Reading `masks` or `reconstruction` then
    decodes all of them, which costs time. `sampled_masks` is free, and with `weights` a mean over
    its pixels is unbiased.
    """

    inputs: Tensor  # B x C x H x W: standardised pixels, or a backbone's features
    slots: Tensor  # B x K x D, as the decoder receives them
    maps: Tensor  # B x K x h x w, likewise
    sampled_masks: Tensor  # B x K x P
    weights: Tensor  # B x P
    decode_all: Callable[[], Decoded]  # decodes every pixel

    @cached_property
    def _all_pixels(self) -> Decoded:
        return self.decode_all()

    @property
    def masks(self) -> Tensor:
        """B x K x H x W, summing to 1 over slots."""
        return self._all_pixels.masks.unflatten(2, self.inputs.shape[2:])

    @property
    def reconstruction(self) -> Tensor:
        """B x C x H x W, in the units of `inputs`."""
        return self._all_pixels.mixture.unflatten(2, self.inputs.shape[2:])


def with_own_term(
    losses: dict[str, Tensor], loss_term: nn.Module, rendering: Rendering
) -> dict[str, Tensor]:
    """Adds a user's term to the loss, and logs it under the name of its class."""
    term = loss_term(rendering)
    return losses | {
        "loss": losses["loss"] + term,
        f"loss_{type(loss_term).__name__}": term.float(),
    }
