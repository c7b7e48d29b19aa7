"""Our own stages. They are built as a user's are: a new one is a class, and a row here."""

from typing import NamedTuple


class Part(NamedTuple):
    home: str  # below mvba.model
    options: str = ""  # the config keys that its constructor takes, besides the stage's sizes


PARTS = {
    "encoder": {
        "strided": Part("encoders.StridedEncoder", "width stride position_channels"),
        "paper": Part("encoders.PaperEncoder", "width position_channels"),
    },
    "attention": {
        "local": Part(
            "local_attention.LocalSlotAttention", "iterations dropout seeding locality rivalry"
        ),
        "clustered": Part(
            "clustered_attention.ClusteredSlotAttention", "iterations dropout join_above"
        ),
        "paper": Part("slot_attention.PaperSlotAttention", "iterations dropout heads"),
        "plain": Part("slot_attention.PlainSlotAttention", "iterations dropout heads"),
        "release": Part("slot_attention.ReleaseSlotAttention", "iterations dropout heads"),
    },
    "decoder": {
        "relative": Part("decoders.RelativeDecoder", "decoder_width standardise"),
        "broadcast": Part("decoders.BroadcastDecoder", "decoder_width standardise"),
        "paper": Part("decoders.ConvDecoder"),
    },
}
ON_PATCHES = Part("encoders.PatchEncoder", "width position_channels feature_dropout")
POWER_LAW = Part("enhancement.PowerLaw")
# By `experimental.mlps`.
WHERE = {
    "plain": Part("where.Where", "where_kernels where_channels build_on_slots"),
    "release": Part("where.ReleaseWhere", "where_kernels where_channels build_on_slots"),
}
WHAT = {
    "plain": Part("what.What", "binding_width build_on_slots"),
    "release": Part("what.ReleaseWhat", "binding_width build_on_slots dropout"),
}
