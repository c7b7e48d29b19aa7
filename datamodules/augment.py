"""Flips and crops of training scenes. Each is a pure function of the seed and a clip's place."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batches import Batch
from datamodules.utils.random_streams import RandomStream

_SMALLEST_CROP = 0.7  # of the side


def augmented(batch: Batch, kinds: Collection[str], keys: Sequence[object]) -> Batch:
    """Returns the batch with random crops and flips.

    `keys` has a seed for each clip, whose frames and masks are all changed alike.
    """
    frames = len(batch.pixels) // len(keys)
    changes = [_Change(kinds, key) for key in keys]

    def changed(pictures: Tensor, mode: str) -> Tensor:
        clips = zip(changes, pictures.split(frames), strict=True)
        return torch.cat([change(clip.float(), mode) for change, clip in clips]).round()

    pixels = changed(batch.pixels.permute(0, 3, 1, 2), "bilinear")
    batch = batch._replace(pixels=pixels.permute(0, 2, 3, 1).to(torch.uint8).contiguous())
    if batch.masks is None:
        return batch
    masks = changed(batch.masks[:, None], "nearest-exact")[:, 0]
    return batch._replace(masks=masks.to(batch.masks.dtype))


def is_mirrored(key: object) -> bool:
    """Returns whether `flip` mirrors the clip that has this key."""
    return _Change(["flip"], key).is_flipped


class _Change:
    def __init__(self, kinds: Collection[str], key: object) -> None:
        rng = RandomStream("augment", key)
        self.is_flipped = rng.uniform() < 0.5 and "flip" in kinds
        self.share = rng.uniform(_SMALLEST_CROP, 1) if "crop" in kinds else 1
        self.top = rng.uniform(0, 1 - self.share)
        self.left = rng.uniform(0, 1 - self.share)

    def __call__(self, pictures: Tensor, mode: str) -> Tensor:
        """Crops and flips square pictures, T x C x H x W."""
        side = pictures.shape[3]
        top, left, length = (round(side * share) for share in (self.top, self.left, self.share))
        square = pictures[..., top : top + length, left : left + length]
        enlarged = F.interpolate(square, side, mode=mode)
        return enlarged.flip(3) if self.is_flipped else enlarged
