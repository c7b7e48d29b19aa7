"""The contract between a model and the rest of the suite.

A model takes images and returns a `Decomposition`. It may also have any of these methods, which
the suite looks for by name. A model that lacks one leaves it out, or sets it to None.

    loss(images, step)        the `loss` to minimise, and other scalars to log
    random_numbers(count)     what `loss` draws for `count` images, as its argument of that name
    render(out)               decodes the slots of a decomposition again
    activations(images)       the layers to probe, as maps B x C x h x w or slots B x K x D
    restart(images, state, out, rounds)   starts slots anew where the error is largest
    forward_clip(frames)      splits all frames of a video at once
    configure_optimizers()    as in Lightning

A user's own nn.Module needs none of this, since `mvba/building/custom.py` wraps it.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from torch import Tensor, nn

from mvba.models.decomposition import Decomposition
from mvba.nn.layers import resize

if TYPE_CHECKING:
    from mvba.nn.frozen import FrozenBackbone

Features = dict[str, Tensor]
"""What `embed` returns, with a row for each image. "patches" is B x C x h x w."""

Inputs = Tensor | Features
"""Images, B x 3 x H x W in [0, 1]. A model on a frozen backbone also takes their features."""

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def keeps_arguments(constructor: Constructor) -> Constructor:
    """Makes a constructor keep its arguments, defaults included, as the model's `arguments`."""
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def construct(model: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        del bound.arguments["self"]
        vars(model).setdefault("arguments", bound.arguments)  # those of a subclass come first
        constructor(model, *args, **kwargs)

    return cast(Constructor, construct)


class SlotModel(nn.Module):
    """A model that splits images into slots.

    Attributes:
        arguments: Those of its constructor, from which a checkpoint builds it again.
        image_size: The side to which it resizes images.
        slot_count: The number of its slots.
        backbone: The frozen backbone whose patch features it reconstructs, if not pixels.
        carries_slots: Whether `forward` also takes the `state` that it gave for the frame before.
        clip_frames: Above 1, its loss takes clips of so many frames, one clip after another.
    """

    arguments: dict[str, Any]

    def __init__(
        self, image_size: int, slots: int, backbone: "FrozenBackbone | None" = None
    ) -> None:
        super().__init__()
        self.image_size = image_size
        self.slot_count = slots
        self.backbone = backbone
        self.carries_slots = False
        self.clip_frames = 1

    def forward(self, images: Inputs) -> Decomposition:
        """Splits a batch of images. The masks may have any size."""
        raise NotImplementedError

    def prepare(self, images: Inputs) -> Tensor:
        """Returns what the model encodes and reconstructs: resized pixels, or patch features."""
        if self.backbone:
            return self.features_of(images)["patches"]
        assert isinstance(images, Tensor)
        return resize(images, (self.image_size, self.image_size))

    def embed(self, images: Tensor) -> Features:
        """Does the frozen backbone's work, which the suite caches."""
        assert self.backbone is not None
        return {"patches": self.backbone(images)}

    def features_of(self, images: Inputs) -> Features:
        """Embeds images, unless their features were given in their place."""
        return self.embed(images) if isinstance(images, Tensor) else images

    def rebuilt(self, **changes: Any) -> Self:
        """Builds an untrained model of this kind, with some arguments changed."""
        backbone: dict[str, Any] = {"backbone": self.backbone} if self.backbone else {}
        return type(self)(**(self.arguments | backbone | changes))


def has(model: nn.Module, method: str) -> bool:
    """Returns whether a model has one of the optional methods."""
    return callable(getattr(model, method, None))
