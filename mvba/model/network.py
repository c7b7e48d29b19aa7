"""The whole model: encoder, Slot Attention, α, WHERE, WHAT, decoder."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.support.draws import stable_hash
from datamodules.support.errors import require
from mvba.model.decoders import paint
from mvba.model.enhancement import Alpha, Amplifier, Enhancer
from mvba.model.layers import full_precision
from mvba.model.local_attention import LocalSlotAttention
from mvba.model.options import PIXEL_UNITS, VARIANTS, ModelOptions, Recipe, choose_parts
from mvba.model.outputs import Binding, Decomposition, Painting, Rendering, joined
from mvba.model.probed import Stages
from mvba.model.retries import better_places
from mvba.model.sharpening import along_edges, posterior
from mvba.model.stages import Maker, on_trial, place_of
from mvba.model.teacher import lessons_from
from mvba.model.weights import draw_as_released, load_with_other_slots
from mvba.model.where import WhereReadout
from probing.device import evaluating

_CHUNK = 2**19  # slots x pixels that `decompose` decodes at once on a CPU


class PatchFeatures(Protocol):
    """A frozen backbone: images in [0, 1] to B x `channels` x `side` x `side` features."""

    channels: int
    side: int
    digest: str  # of its weights

    def __call__(self, images: Tensor) -> Tensor: ...

    def with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]: ...


class MVBA(nn.Module):
    """All seven variants under any recipe. `decompose` and `decode` are the ways in for users.

    `home` is a further folder in which to look for the user's classes.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        options: ModelOptions,
        recipe: Recipe,
        image_size: int = 64,
        seed: int = 0,
        backbone: PatchFeatures | None = None,
        home: str | None = None,
    ) -> None:
        super().__init__()
        self.options, self.recipe, self.image_size, self.seed = options, recipe, image_size, seed
        self.backbone, self.switches = backbone, VARIANTS[options.variant]
        self.masks_from = "attention" if options.masks == "attention" else "decoder"
        self.channels, self.side = (
            (backbone.channels, backbone.side) if backbone else (3, image_size)
        )
        for name, values in zip(("mean", "std"), PIXEL_UNITS[recipe.standardise], strict=True):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        self.makers = {n: Maker(n, part, home) for n, part in choose_parts(options, recipe).items()}

        canvas = {"channels": self.channels, "side": self.side}
        self.encoder = self._build("encoder", **canvas)
        with self._trial() as inputs:
            self.feature_dim, *self.grid = self.encoder(inputs).shape[1:]
        sizes = {"feature_dim": self.feature_dim, "slot_dim": options.slot_dim}
        self.slot_attention = self._build_attention()
        where, what, learned = self.switches
        self.alphas, self.enhancements = nn.ModuleDict(), nn.ModuleDict()
        for stream in ["where"] * where + ["what"] * what:
            self.enhancements[stream] = self._build("enhancement", f"{stream} enhancement")
            if learned:
                with _seeded(seed, f"{stream} alpha"):
                    alpha = Alpha(options.slot_dim, recipe.alpha_min, recipe.mlps == "release")
                    self.alphas[stream] = self._drawn(alpha)
                    alpha.set_start()
        self.alphas.requires_grad_(recipe.alpha is None)
        self.where = self._build("where", **sizes) if where else None
        self.what = self._build("what", **sizes) if what else None
        with _seeded(seed, "readout"):
            self.readout = self._drawn(WhereReadout(**sizes)) if where and not what else None
        self.decoder = self._build("decoder", slot_dim=options.slot_dim, **canvas)
        self.loss = self._build("loss") if "loss" in self.makers else None
        self._try_own_stages()

    def prepare(self, images: Tensor) -> Tensor:
        """Images in [0, 1], at any size, to what the model takes in and rebuilds."""
        images = _resized(images, (self.image_size, self.image_size))
        return self.backbone(images) if self.backbone else (images - self.mean) / self.std

    @property
    def is_taught(self) -> bool:
        return bool(self.backbone and self.recipe.teacher_cost)

    def with_lessons(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """`prepare`, and the teacher's labels if the recipe has one."""
        if not (self.backbone and self.is_taught):
            return self.prepare(images), None
        inputs, rows = self.backbone.with_attention(_resized(images, (self.image_size,) * 2))
        return inputs, lessons_from(rows, self.side)

    def forward(self, inputs: Tensor) -> Binding:
        """Prepared inputs through every stage before the decoder."""
        return self._bind(self.encoder(inputs).float())

    def _retried(self, inputs: Tensor) -> Binding:
        """`forward`, and then the recipe's retries."""
        bound, attention = self(inputs), self.slot_attention
        if type(attention) is LocalSlotAttention and self.recipe.retries:
            places = attention.first_places(bound.features)
            for _ in range(self.recipe.retries):
                before, places = (
                    places,
                    better_places(inputs, bound, places, self._bind, self.paint),
                )
                if torch.equal(before, places):
                    break
                bound = self._bind(bound.features, places)
        return bound

    def _bind(self, features: Tensor, *places: Tensor) -> Binding:
        with full_precision(features):
            raw_slots, attention = self.slot_attention(features, *places)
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

    def paint(self, slots: Tensor, maps: Tensor, pixels: Tensor | None = None) -> Painting:
        """Rebuild the inputs at the pixels numbered B x P, or at all of them."""
        values, logits = paint(self.decoder, slots, maps, pixels)
        masks = logits.softmax(1)
        return Painting(values, masks, (masks[:, :, None] * values).sum(1))

    def decompose(self, images: Tensor, slots: int | None = None) -> Decomposition:
        """Split float images, B x 3 x H x W in [0, 1], into `slots` slots, or the model's own.

        Any size and any number will do. Results are at the images' size and on their device.
        """
        images = checked_images(images)
        model = self if slots is None else self.with_slots(slots)
        size = images.shape[2], images.shape[3]
        return self.with_masks(model.decompose_prepared(images, self.prepare, size), images)

    def with_masks(
        self, out: Decomposition, images: Tensor | None, source: str | None = None
    ) -> Decomposition:
        """From one with the decoder's masks. The attention's are the maps that the decoder gets.

        Either kind is then fitted to `images`, as far as the recipe asks.
        """
        masks, recipe = out.masks, self.recipe
        if (source or self.masks_from) == "attention":
            maps = _resized(out.attention if out.where is None else out.where, masks.shape[2:])
            masks = maps / maps.sum(1, keepdim=True).clamp(min=1e-12)
        if images is not None and recipe.colour_noise and out.slot_images is not None:
            masks = posterior(masks, out.slot_images, images.to(masks), recipe.colour_noise)
        if images is not None and recipe.smoothing:
            masks = along_edges(masks, images, recipe.smoothing)
        return out if masks is out.masks else replace(out, masks=masks, painted_masks=out.masks)

    @torch.no_grad()
    def decompose_prepared(
        self, batch: Tensor, prepare: Callable[[Tensor], Tensor], size: tuple[int, int]
    ) -> Decomposition:
        """`decompose` for callers that hold the inputs; decoder's masks."""
        parts = []
        with evaluating(self), full_precision(self.mean):
            for chunk in batch.split(self._chunk(self.options.slots)):
                binding = self._retried(prepare(chunk.to(self.mean)))
                parts.append(self._decomposition(binding._asdict(), size, batch.device))
        return joined(parts)

    @torch.no_grad()
    def decode(self, out: Decomposition) -> Decomposition:
        """Paint a decomposition's `slots` again, such as after `dataclasses.replace`.

        The decoder also gets each slot's map, `where` or else `attention`. Under the `fast` recipe
        the map gives an object's place and size, and the slot its colour and outline. An edited
        scene has no image to fit its masks to, so it gets them as they are painted.
        """
        maps, name = (out.attention, "attention") if out.where is None else (out.where, "where")
        due = (*maps.shape[:2], self.options.slot_dim)
        require(
            out.slots.shape == due,
            f"slots must be B x K x D, {due} to go with `{name}`, not {tuple(out.slots.shape)}",
        )
        size, count, parts = (out.masks.shape[2], out.masks.shape[3]), self._chunk(due[1]), []
        with evaluating(self), full_precision(self.mean):
            for first in range(0, len(maps), count):
                rows = {
                    key: value if value is None else value[first : first + count]
                    for key, value in vars(out).items()
                }
                parts.append(self._decomposition(rows, size, out.slots.device))
        fresh = self.with_masks(joined(parts), None)
        if out.painted_masks is None:
            return fresh
        painted = fresh.masks if fresh.painted_masks is None else fresh.painted_masks
        values = "features" if self.backbone else "slot_images"
        pairs = (painted, out.painted_masks), (getattr(fresh, values), getattr(out, values))
        gaps = torch.stack([(new - old).abs().flatten(1).amax(1) for new, old in pairs]).amax(0)
        masks = out.masks.where(gaps[:, None, None, None] < 1e-3, fresh.masks)
        return replace(fresh, masks=masks, painted_masks=painted)

    def with_slots(self, count: int) -> "MVBA":
        """This model with another number of slots. It shares all stages but the attention."""
        require(type(count) is int and 2 <= count <= 128, "slots must be from 2 to 128")
        if count == self.options.slots:
            return self
        other = copy.copy(self)
        other._modules, other.options = dict(self._modules), replace(self.options, slots=count)
        other.slot_attention = other._build_attention().to(self.mean).train(self.training)
        other._try_own_stages()
        weights, title = self.slot_attention.state_dict(), self.makers["attention"].title
        if fresh := load_with_other_slots(other.slot_attention, weights, count, title):
            warnings.warn(f"the added slots' {', '.join(fresh)} were never trained", stacklevel=2)
        return other

    def as_backbone(self) -> Stages:
        """How `probing.probe` reads this model."""
        return Stages("MVBA", self)

    def own_makers(self) -> dict[str, Maker]:
        """Of the stages that are the user's."""
        return {
            name: self.makers[name] for name in self.options.own_stages() if name in self.makers
        }

    def _chunk(self, slots: int) -> int:
        count = max(1, _CHUNK // (slots * self.side**2))
        return count if self.mean.device.type == "cpu" else 32 * count

    def _decomposition(
        self, bound: dict[str, Any], size: tuple[int, int], to: torch.device
    ) -> Decomposition:
        maps = bound["attention" if bound["where"] is None else "where"]
        out = self.paint(bound["slots"].to(self.mean), maps.to(self.mean))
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
            parts[name] = bound[name]
        moved = {name: part if part is None else part.to(to) for name, part in parts.items()}
        return Decomposition(**moved)  # type: ignore[arg-type]

    def _build(self, name: str, stream: str | None = None, /, **sizes: int) -> nn.Module:
        with _seeded(self.seed, stream or name):
            stage = self.makers[name].build(**sizes)
            return stage if name in self.own_makers() else self._drawn(stage, name == "encoder")

    def _drawn(self, stage: nn.Module, is_encoder: bool = False) -> nn.Module:
        if self.recipe.first_weights == "release":
            draw_as_released(stage, is_encoder)
        return stage

    def _build_attention(self) -> nn.Module:
        sizes = {"feature_dim": self.feature_dim, "slot_dim": self.options.slot_dim}
        return self._build("attention", "slot_attention", slots=self.options.slots, **sizes)

    @contextmanager
    def _trial(self) -> Iterator[Tensor]:
        """Inputs on which the user's stages that exist so far must keep to their forms."""
        count = 2 + (self.options.slots == 2)  # or batch and slots could be swapped unseen
        sizes = {"B": count, "K": self.options.slots, "D": self.options.slot_dim}
        sizes |= {"C": self.channels, "H": self.side, "W": self.side}
        sizes |= dict(zip("hw", getattr(self, "grid", ()), strict=False))
        stages: dict[nn.Module, Maker] = {}
        for name, maker in self.own_makers().items():
            if (built := getattr(self, place_of(name), None)) is not None:
                stages |= dict.fromkeys(built.values() if name == "enhancement" else [built], maker)
        with (
            torch.no_grad(),
            evaluating(self),
            _seeded(self.seed, "trial"),
            on_trial(stages, sizes),
        ):
            yield torch.randn(count, self.channels, self.side, self.side).to(self.mean)

    def _try_own_stages(self) -> None:
        if not self.own_makers():
            return
        with self._trial() as inputs:
            binding = self(inputs)
            out = self.paint(binding.slots, binding.maps)
            if self.loss is not None:
                weights = torch.ones_like(out.masks[:, 0])
                self.loss(
                    Rendering(inputs, binding.slots, binding.maps, out.masks, weights, lambda: out)
                )


def checked_images(images: Any) -> Tensor:
    images = torch.as_tensor(images)
    require(
        images.ndim == 4 and images.shape[1] == 3 and images.numel(),
        f"images must be B x 3 x H x W, not {tuple(images.shape)}",
    )
    require(
        images.is_floating_point() and images.min() >= -0.01 and images.max() <= 1.01,
        "images must be floats in [0, 1]; divide 8-bit pixels by 255, and do not normalise them",
    )
    return torch.as_tensor(images)


def _resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=images.device.type != "mps")


@contextmanager
def _seeded(seed: int, stage: str) -> Iterator[None]:
    """Each stage draws from its own stream, so it starts alike in every variant that has it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stable_hash("weights", seed, stage))
        yield
