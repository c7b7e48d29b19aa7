"""The whole model: encoder, Slot Attention, α, WHERE, WHAT, decoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.draws import stable_hash
from datamodules.errors import require
from mvba.metrics import PUBLISHED_MEAN, PUBLISHED_STD
from mvba.model.decoder import ConvDecoder, PixelDecoder
from mvba.model.encoder import Encoder
from mvba.model.enhancement import Alpha, Amplifier, Enhancer, PowerLaw
from mvba.model.layers import full_precision
from mvba.model.local_attention import LocalSlotAttention
from mvba.model.options import VARIANTS, ModelOptions, Recipe
from mvba.model.plugins import build_stage
from mvba.model.slot_attention import SlotAttention
from mvba.model.what import What
from mvba.model.where import Where, WhereReadout
from probing.device import evaluating

if TYPE_CHECKING:
    from mvba.stages import Stages

_CHUNK = 2**23  # hidden units of the decoder held at once by `decompose`


@dataclass
class Decomposition:
    """What a model makes of B images. A part that the model lacks is None."""

    reconstruction: Tensor | None  # B x 3 x H x W in [0, 1]
    masks: Tensor  # B x K x H x W, summing to 1 over slots
    slots: Tensor  # B x K x D, as the decoder receives them
    slot_images: Tensor | None  # B x K x 3 x H x W, before masking
    attention: Tensor  # B x K x h x w, from Slot Attention
    where: Tensor | None  # B x K x h x w
    alpha_where: Tensor | None  # B x K
    alpha_what: Tensor | None  # B x K
    features: Tensor | None = None  # B x C x h x w: a backbone's features, rebuilt


class Binding(NamedTuple):
    """The result of each stage before the decoder."""

    features: Tensor
    raw_slots: Tensor
    attention: Tensor
    where: Tensor | None
    alpha_where: Tensor | None
    alpha_what: Tensor | None
    slots: Tensor


class Rendering(NamedTuple):
    """The decoder's result at P pixels, in the units of the model's inputs."""

    binding: Binding
    values: Tensor  # B x K x C x P
    masks: Tensor  # B x K x P
    mixture: Tensor  # B x C x P


class PatchFeatures(Protocol):
    """A frozen backbone: images in [0, 1] to B x `channels` x `side` x `side` features."""

    channels: int
    side: int
    digest: str  # of its weights

    def __call__(self, images: Tensor) -> Tensor: ...


class MVBA(nn.Module):
    """All seven variants under any recipe. `decompose` is the way in for users."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        options: ModelOptions,
        recipe: Recipe,
        image_size: int = 64,
        seed: int = 0,
        backbone: PatchFeatures | None = None,
    ) -> None:
        super().__init__()
        self.options, self.recipe, self.image_size = options, recipe, image_size
        self.backbone, self.switches = backbone, VARIANTS[options.variant]
        channels, self.side = (backbone.channels, backbone.side) if backbone else (3, image_size)
        published = recipe.standardise == "published"
        mean, std = (PUBLISHED_MEAN, PUBLISHED_STD) if published else ((0.5,) * 3, (0.25,) * 3)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

        with _seeded(seed, "encoder"):
            self.encoder = Encoder(channels, self.side, recipe, on_pixels=backbone is None)
        dim, slot_dim = self.encoder.dim, options.slot_dim
        with _seeded(seed, "slot_attention"):
            kind = LocalSlotAttention if recipe.attention == "local" else SlotAttention
            self.slot_attention = kind(dim, options, recipe)
        where, what, learned = self.switches
        self.alphas, self.enhancements = nn.ModuleDict(), nn.ModuleDict()
        for stream in ["where"] * where + ["what"] * what:
            with _seeded(seed, f"{stream} enhancement"):
                self.enhancements[stream] = (
                    build_stage("enhancement", options.enhancement)
                    if options.enhancement.class_path
                    else PowerLaw()
                )
            if learned:
                with _seeded(seed, f"{stream} alpha"):
                    self.alphas[stream] = Alpha(slot_dim, recipe.alpha_min)
        self.alphas.requires_grad_(recipe.alpha is None)
        with _seeded(seed, "where"):
            self.where = self._stage("where", Where, dim, slot_dim) if where else None
        with _seeded(seed, "what"):
            self.what = self._stage("what", What, dim, slot_dim) if what else None
        with _seeded(seed, "readout"):
            self.readout = WhereReadout(dim, slot_dim) if where and not what else None
        with _seeded(seed, "decoder"):
            self.decoder: nn.Module = (
                ConvDecoder(slot_dim, channels, self.side)
                if recipe.decoder == "paper"
                else PixelDecoder(slot_dim, channels, self.side, recipe)
            )

    def _stage(self, name: str, default: type[Where | What], dim: int, slot_dim: int) -> nn.Module:
        custom = getattr(self.options, name)
        if custom.class_path:
            return build_stage(name, custom, feature_dim=dim, slot_dim=slot_dim)
        return default(dim, slot_dim, self.recipe)

    def prepare(self, images: Tensor) -> Tensor:
        """Images in [0, 1], at any size, to what the model takes in and rebuilds."""
        images = _resized(images, (self.image_size, self.image_size))
        return self.backbone(images) if self.backbone else (images - self.mean) / self.std

    def bind(self, inputs: Tensor) -> Binding:
        features = self.encoder(inputs)
        with full_precision(features):
            raw_slots, attention = self.slot_attention(features)
            enhance = {stream: self._enhancer(stream, raw_slots) for stream in self.enhancements}
        slots, where = raw_slots, None
        maps = attention
        if self.where is not None:
            where = maps = self.where(features, slots, attention, enhance["where"]).float()
        elif not self.recipe.build_on_slots:
            maps = torch.full_like(attention, 1 / attention.shape[1])
        if self.what is not None:
            slots = self.what(features, slots, maps, enhance["what"]).float()
        elif self.readout is not None:
            slots = self.readout(features, slots, maps)
        alpha = {stream: enhancer.alpha for stream, enhancer in enhance.items()}
        return Binding(
            features, raw_slots, attention, where, alpha.get("where"), alpha.get("what"), slots
        )

    def _enhancer(self, stream: str, slots: Tensor) -> Enhancer:
        kind = Amplifier if self.recipe.alpha_as == "gain" else Enhancer
        if self.switches.learned_alpha and self.recipe.alpha is None:
            return kind(self.enhancements[stream], self.alphas[stream](slots))
        alpha = self.recipe.alpha or 1.0
        return kind(self.enhancements[stream], slots.new_full(slots.shape[:2], alpha), alpha == 1)

    def forward(self, inputs: Tensor, pixels: Tensor | None = None) -> Rendering:
        """Rebuild prepared inputs at the pixels numbered B x P, or at all of them."""
        binding = self.bind(inputs)
        maps = binding.attention if binding.where is None else binding.where
        values, logits = self.decoder(binding.slots, maps, pixels)
        if self.backbone is None and self.recipe.decoder != "paper":
            # Unbounded, a slot could paint an object through a faint mask and so not own it.
            values = (1.1 * values.sigmoid() - 0.05 - self.mean[:, 0]) / self.std[:, 0]
        masks = logits.softmax(1)
        return Rendering(binding, values, masks, (masks[:, :, None] * values).sum(1))

    def as_backbone(self) -> "Stages":
        """How `probing.probe` reads this model."""
        from mvba.stages import Stages  # which imports this module

        return Stages("MVBA", self)

    def decompose(self, images: Tensor) -> Decomposition:
        """Split float images, B x 3 x H x W in [0, 1], into slots.

        Any size and any number will do. Results are at the images' size and on their device.
        """
        images = torch.as_tensor(images)
        require(
            images.ndim == 4 and images.shape[1] == 3 and images.numel(),
            f"images must be B x 3 x H x W, not {tuple(images.shape)}",
        )
        require(
            images.is_floating_point() and images.min() >= -0.01 and images.max() <= 1.01,
            "images must be floats in [0, 1]; divide 8-bit pixels by 255",
        )
        return self.decompose_prepared(images, self.prepare, (images.shape[2], images.shape[3]))

    @torch.no_grad()
    def decompose_prepared(
        self, batch: Tensor, prepare: Callable[[Tensor], Tensor], size: tuple[int, int]
    ) -> Decomposition:
        """`decompose` with another first step, for callers that already hold the inputs."""
        count = max(1, _CHUNK // (self.options.slots * self.side**2 * self.recipe.decoder_width))
        count *= 1 if self.mean.device.type == "cpu" else 32
        with evaluating(self):
            parts = [
                self._decompose(prepare(chunk.to(self.mean)), size, batch.device)
                for chunk in batch.split(count)
            ]
        names = [part.name for part in fields(parts[0]) if getattr(parts[0], part.name) is not None]
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)

    def _decompose(self, inputs: Tensor, size: tuple[int, int], to: torch.device) -> Decomposition:
        out: Rendering = self(inputs)
        grid = self.side, self.side

        def picture(values: Tensor) -> Tensor | None:
            if self.backbone:
                return None
            pixels = values.reshape(-1, 3, *grid) * self.std + self.mean
            return _resized(pixels, size).clamp(0, 1).view(*values.shape[:-1], *size)

        parts = {
            "reconstruction": picture(out.mixture),
            "masks": _resized(out.masks.unflatten(2, grid), size),
            "slot_images": picture(out.values),
            "features": out.mixture.unflatten(2, grid) if self.backbone else None,
        }
        for name in ("slots", "attention", "where", "alpha_where", "alpha_what"):
            parts[name] = getattr(out.binding, name)
        moved = {name: part if part is None else part.to(to) for name, part in parts.items()}
        return Decomposition(**moved)  # type: ignore[arg-type]


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=images.device.type != "mps")


@contextmanager
def _seeded(seed: int, stage: str) -> Iterator[None]:
    """Each stage draws from its own stream, so it starts alike in every variant that has it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stable_hash("weights", seed, stage))
        yield
