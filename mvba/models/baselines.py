"""Methods that segment an image with no training. Every evaluation sets them beside the model."""

import copy
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from datamodules.utils.errors import require
from mvba.losses.teacher import WARD_POWER
from mvba.models.base import Features, Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition, from_labels
from mvba.nn import clustering
from mvba.nn.frozen import DEFAULT_BACKBONE, FrozenBackbone
from mvba.nn.layers import coordinates, tokens


class Baseline(SlotModel):
    """A subclass writes `segment`, and lists in `candidates` the settings that are worth a try."""

    reads = "patches"  # which of its backbone's features, if it has a backbone
    follows_pixels = False  # whether its segments fit the pixels without post-processing

    def segment(self, values: Tensor) -> Tensor:
        """Returns labels B x H x W or soft masks B x K x h x w, on the CPU."""
        raise NotImplementedError

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        """Returns this method under each setting, by a phrase for the report.

        The default comes first.
        """
        return {"": self}

    def changed(self, **settings: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(settings)
        return other

    def forward(self, images: Inputs) -> Decomposition:
        values = self.features_of(images)[self.reads] if self.backbone else self.prepare(images)
        segments = self.segment(values.cpu()).to(values.device)
        return from_labels(segments) if segments.ndim == 3 else Decomposition(masks=segments)


class ColourComponents(Baseline):
    """Connected regions of exactly equal colour."""

    follows_pixels = True
    tolerance = 0

    @keeps_arguments
    def __init__(self, image_size: int = 64) -> None:
        super().__init__(image_size, slots=1)

    def segment(self, values: Tensor) -> Tensor:
        colours = (255 * values).round().to(torch.int16, memory_format=torch.contiguous_format)
        count, _, height, width = colours.shape

        # At twice the size, the cell between two pixels is set where they are alike.
        joined = np.zeros((count, 2 * height - 1, 2 * width - 1), bool)
        joined[:, ::2, ::2] = True
        joined[:, ::2, 1::2] = colours.diff(dim=3).abs_().amax(1).numpy() <= self.tolerance
        joined[:, 1::2, ::2] = colours.diff(dim=2).abs_().amax(1).numpy() <= self.tolerance
        labels = [ndimage.label(image)[0][::2, ::2] - 1 for image in joined]
        return torch.from_numpy(np.stack(labels)).long()


class ColourRegions(ColourComponents):
    """Connected regions whose neighbouring pixels differ by at most `tolerance` in each channel."""

    @keeps_arguments
    def __init__(self, image_size: int = 64, tolerance: int = 32) -> None:
        super().__init__(image_size)
        self.tolerance = tolerance

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        return {f"tolerance {n}": self.changed(tolerance=n) for n in (32, 8, 16, 64, 120)}


class ColourKMeans(Baseline):
    """K-means on each pixel's colour, and its coordinates times `place_weight`."""

    @keeps_arguments
    def __init__(self, image_size: int = 64, slots: int = 5, place_weight: float = 0.2) -> None:
        super().__init__(image_size, slots)
        self.place_weight = place_weight

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        return {f"place {x}": self.changed(place_weight=x) for x in (0.2, 0.05, 0.5, 1)}

    def segment(self, values: Tensor) -> Tensor:
        count, _, height, width = values.shape
        places = coordinates(height, width, values.device).view(1, height, width, 2)
        places = self.place_weight * places.expand(count, -1, -1, -1)
        points = torch.cat([values.permute(0, 2, 3, 1), places], 3)  # B x H x W x 5
        step = max(1, height // 20)  # the centres need only a sample
        some_points = points[:, step // 2 :: step, step // 2 :: step]
        centres = clustering.k_means(some_points.flatten(1, 2), self.slot_count)
        return clustering.nearest_centre(points.flatten(1, 2), centres).view(count, height, width)


class PatchClustering(Baseline):
    """Clusters a backbone's patches at unit length, and turns the clusters into soft masks."""

    centre: Tensor | float = 0.0  # is taken from every patch first

    @keeps_arguments
    def __init__(
        self,
        image_size: int = 224,
        backbone: str | FrozenBackbone = DEFAULT_BACKBONE,
        slots: int = 5,
    ) -> None:
        backbone = FrozenBackbone.of(backbone, image_size)
        super().__init__(image_size, slots, backbone)
        self.grid_size = backbone.grid_size
        require(
            backbone.has_attention or self.reads == "patches",
            f"model.backbone: {backbone.name} has no attention among all its patches to cluster",
        )

    def cluster(self, points: Tensor, count: int) -> Tensor:
        """Points B x N x C -> labels B x N."""
        raise NotImplementedError

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        if self.reads == "attention":
            return {"": self}
        candidates = {"as they are": self}
        if sample is not None:
            mean = F.normalize(sample.cpu(), dim=1).mean((0, 2, 3), keepdim=True)
            candidates["centred"] = self.changed(centre=mean)
        return candidates

    def embed(self, images: Tensor) -> Features:
        """Returns the backbone's features.

        All these baselines ask for the same, so that the backbone runs once for them.
        """
        assert self.backbone is not None
        if not self.backbone.has_attention:
            return super().embed(images)

        patches, attention = self.backbone.with_attention(images)
        return {"patches": patches, "attention": attention}

    def segment(self, values: Tensor) -> Tensor:
        points = values  # the rows of the attention have unit length already
        if self.reads == "patches":
            patches = F.normalize(F.normalize(values, dim=1) - self.centre, dim=1)
            points = tokens(patches).contiguous()

        count = min(self.slot_count, points.shape[1])
        logits = clustering.cluster_logits(points, self.cluster(points, count), count)
        return logits.softmax(1).unflatten(2, (self.grid_size, self.grid_size))


class FeatureKMeans(PatchClustering):
    """K-means on the features."""

    def cluster(self, points: Tensor, count: int) -> Tensor:
        return clustering.nearest_centre(points, clustering.k_means(points, count))


class FeatureLinkage(PatchClustering):
    """Average linkage of the features, by cosine and place."""

    place_weight = clustering.PLACE_WEIGHT

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        """Adds, on a fine grid, the settings with the lower weight of place
        that `photos_fine` has.
        """
        candidates = super().candidates(sample)
        if self.grid_size >= 32:
            for phrase, method in list(candidates.items()):
                lighter = ", ".join(filter(None, [phrase, "a third of the weight on place"]))
                candidates[lighter] = method.changed(place_weight=self.place_weight / 3)
        return candidates

    def cluster(self, points: Tensor, count: int) -> Tensor:
        return clustering.average_linkage(
            points, self.grid_size, count, place_weight=self.place_weight
        )


class FeatureWard(PatchClustering):
    """Ward clustering of the features. A cluster's size counts to the power `power`."""

    power = 1.0

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        return {
            f"{phrase}, size to the power {power}": method.changed(power=power)
            for phrase, method in super().candidates(sample).items()
            for power in (1.0, 0.5)
        }

    def cluster(self, points: Tensor, count: int) -> Tensor:
        labels = [clustering.ward(x, self.grid_size, [count], self.power) for x in points.numpy()]
        return torch.tensor(labels)[:, 0]


class AttentionLinkage(FeatureLinkage):
    """Average linkage of what each patch attends to in the backbone's last block."""

    reads = "attention"


class AttentionWard(FeatureWard):
    """Ward clustering of what each patch attends to. It is the `photos` model's teacher."""

    reads = "attention"
    power = WARD_POWER

    def candidates(self, sample: Tensor | None) -> dict[str, Self]:
        return {f"size to the power {self.power}": self}
