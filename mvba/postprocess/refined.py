"""Wraps any model, and post-processes what it finds."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from mvba.models.decomposition import Decomposition, resized
from mvba.nn.layers import resize
from mvba.postprocess.options import PostprocessOptions
from mvba.postprocess.refinement import fit_masks


class BeforeAndAfter(NamedTuple):
    """Both are at the size of the images. Without post-processing they are one and the same."""

    raw: Decomposition
    refined: Decomposition


@dataclass
class Refined:
    model: Any  # a SlotModel, which imports this file
    options: PostprocessOptions

    def __call__(
        self, images: Tensor, inputs: dict[str, Tensor], state: Any = None
    ) -> BeforeAndAfter:
        found = self.model(inputs, state)
        restarted = found
        if self.options.restarts:
            restarted = self.model.restart(inputs, state, found, self.options.restarts)
        return self.at_size(images, found, restarted)

    def at_size(
        self, images: Tensor, found: Decomposition, restarted: Decomposition
    ) -> BeforeAndAfter:
        """Brings what the model found to the size of the images, and fits its masks to them."""
        raw = self._chosen(found, images)
        out = raw if restarted is found else self._chosen(restarted, images)
        if self.options.fits_masks:
            masks = fit_masks(out.segments, images, self.options, out.slot_images)
            out = _with_masks(out, masks)
        return BeforeAndAfter(raw, out)

    def _chosen(self, out: Decomposition, images: Tensor) -> Decomposition:
        return with_chosen_masks(resized(out, images.shape[2:]), self.model.masks_from)


def with_chosen_masks(out: Decomposition, masks_from: str) -> Decomposition:
    """Makes the attention's maps the masks, if `masks_from` says so."""
    maps = out.further_masks.get("attention", out.maps)
    if masks_from == "decoder" or maps is None:
        return out

    maps = resize(maps, out.masks.shape[2:])
    return _with_masks(out, maps / maps.sum(1, keepdim=True).clamp(min=1e-12))


def _with_masks(out: Decomposition, masks: Tensor) -> Decomposition:
    painted_masks = out.masks if out.painted_masks is None else out.painted_masks
    return replace(out, masks=masks, painted_masks=painted_masks, labels=None)
