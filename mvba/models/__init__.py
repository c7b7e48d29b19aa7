"""The shipped models. Each is a plain module that takes images, and needs no config.

model = MVBA(variant="full", image_size=64)
out = model(images)  # B x 3 x H x W in [0, 1] -> a Decomposition
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from mvba.models.dinosaur import Dinosaur
    from mvba.models.fast import Fast
    from mvba.models.mvba import MVBA
    from mvba.models.photos import Photos
    from mvba.models.slot_attention import SlotAttentionAutoencoder
    from mvba.models.synchrony import ComplexAutoEncoder

__all__ = ["MVBA", "ComplexAutoEncoder", "Dinosaur", "Fast", "Photos", "SlotAttentionAutoencoder"]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "dinosaur": ["Dinosaur"],
        "fast": ["Fast"],
        "mvba": ["MVBA"],
        "photos": ["Photos"],
        "slot_attention": ["SlotAttentionAutoencoder"],
        "synchrony": ["ComplexAutoEncoder"],
    },
)
