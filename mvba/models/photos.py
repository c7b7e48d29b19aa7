"""`photos`, the model for photographs: `fast` on a frozen backbone's patches, with a teacher.

The teacher clusters the backbone's own attention, and the encoder and the maps learn how often two
patches fall together. Slots start from clusters of the encoder's features.
"""

import inspect
from typing import Literal

from torch import Tensor

from datamodules.utils.errors import require
from mvba.losses.teacher import pseudo_labels_from, teacher_loss
from mvba.models.base import Features, Inputs, keeps_arguments
from mvba.models.decomposition import Decomposition
from mvba.models.fast import CorrectingWhat, CorrectingWhere, Fast
from mvba.nn import binding
from mvba.nn.clustered_attention import ClusteredSlotAttention
from mvba.nn.decoders import RelativeDecoder
from mvba.nn.encoders import PatchEncoder
from mvba.nn.frozen import DEFAULT_BACKBONE, FrozenBackbone
from mvba.nn.layers import Grouping
from mvba.nn.stages import Stage, is_ours


class Photos(Fast):
    """`Fast` with a teacher, on a backbone that must be a vision transformer.

    It takes the stages and the `seed` of `MVBA`.

    Args:
        variant: One of the seven variants of `MVBA`.
        image_size: The side to which images are resized.
        frames: Frames of a training clip, for `carry`.
        backbone: The frozen vision transformer whose patch features are reconstructed.
        slots: Number of slots.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        width: Channels of the encoder.
        binding_width: Hidden size of the MLPs in WHAT.
        decoder_width: Hidden size of the decoder.
        feature_dropout: The share of the backbone's channels that the encoder loses in training.
        join_above: Clusters whose cosine is above this share one slot; 1 to use every slot.
        place_weight: How much the distance between two patches keeps them out of one cluster.
        guide_weight: Outside training, keeps two patches out of one cluster when the backbone
            attends to them differently.
        teacher_cost: Weight of the loss term for grouping patches unlike the backbone's attention.
        pixels: Patches sampled from each image for the loss; 0 for all.
        edge_share: Share of those samples that goes to edges.
        segment_cost: Weight of the loss term for splitting a region among slots.
        blur_cost: Weight of the loss term for sharing a patch among slots.
        cost_ramp: Steps over which those two loss terms and the contrast grow to full weight.
        carry: In a clip, cluster patches more readily if they shared a slot in the frame before.
        contrast_cost: Weight of the loss term that keeps a carried slot alike in the next frame.
        alpha: Give every slot this α, in place of its variant's learned α or 1. Of two numbers,
            the first is for WHERE and the second for WHAT.
        alpha_min: The lowest α that can be learned. It starts near 1.6 and stays under 3.
        alpha_as: Use α as the exponent, or as a plain gain on the normalised signal.
    """

    backbone: FrozenBackbone

    @keeps_arguments
    def __init__(
        self,
        variant: str = "full",
        image_size: int = 224,
        frames: int = 1,
        backbone: str | FrozenBackbone = DEFAULT_BACKBONE,
        slots: int = 7,
        slot_dim: int = 64,
        iterations: int = 1,
        width: int = 64,
        binding_width: int = 64,
        decoder_width: int = 64,
        feature_dropout: float = 0.25,
        join_above: float = 0.7,
        place_weight: float = 0.15,
        guide_weight: float = 0.0,
        teacher_cost: float = 10.0,
        pixels: int = 32,
        edge_share: float = 0.0,
        segment_cost: float = 0.0,
        blur_cost: float = 0.0,
        cost_ramp: int = 300,
        carry: bool = False,
        contrast_cost: float = 0.0,
        alpha: binding.FixedAlpha = None,
        alpha_min: float = 1.0,
        alpha_as: Literal["power", "gain"] = "power",
        encoder: Stage = PatchEncoder,
        attention: Stage = ClusteredSlotAttention,
        exponent: Stage = binding.Alpha,
        enhancement: Stage = binding.PowerLaw,
        where: Stage = CorrectingWhere,
        what: Stage = CorrectingWhat,
        decoder: Stage = RelativeDecoder,
        loss: Stage | None = None,
        seed: int | None = None,
    ) -> None:
        require(feature_dropout < 1, "model.feature_dropout must be below 1")
        backbone = FrozenBackbone.of(backbone, image_size)
        require(
            backbone.has_attention or not (teacher_cost or guide_weight),
            f"model.teacher_cost: {backbone.name} has no attention among all its patches "
            "to learn from; use a vision transformer, or --config features",
        )
        # `Fast` gets the arguments that it shares with this model. The stages take the others.
        of_fast = inspect.signature(Fast).parameters
        shared = {name: value for name, value in self.arguments.items() if name in of_fast}
        shared["backbone"] = backbone
        super().__init__(**shared)
        self.teacher_cost = teacher_cost
        keeps_the_grid = is_ours(encoder)
        self.is_guided = guide_weight > 0 and keeps_the_grid and self.attention_takes("guide")

    def embed(self, images: Tensor) -> Features:
        if not (self.teacher_cost or self.is_guided):
            return super().embed(images)

        patches, attention = self.backbone.with_attention(images)
        features = {"patches": patches}
        if self.teacher_cost:
            features["pseudo_labels"] = pseudo_labels_from(attention, self.side)
        if self.is_guided:
            features["attention"] = attention
        return features

    def bind(self, images: Inputs, state: Grouping | None = None) -> Decomposition:
        inputs = self.features_of(images)
        features = self.encoder(inputs["patches"]).float()
        return self.correct(self.group(features, previous=state, guide=inputs.get("attention")))

    def with_further_terms(
        self, losses: dict[str, Tensor], inputs: Inputs, out: Decomposition, pixels: Tensor | None
    ) -> dict[str, Tensor]:
        if not self.teacher_cost:
            return losses

        assert out.maps is not None
        pseudo_labels = self.features_of(inputs)["pseudo_labels"]
        teacher = teacher_loss(out.state.features, out.maps, pseudo_labels, pixels)
        total = losses["loss"] + self.teacher_cost * teacher
        return losses | {"loss": total, "teacher_cost": teacher}
