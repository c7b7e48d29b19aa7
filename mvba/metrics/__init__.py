"""Scores for each image. docs/metrics.md defines them."""

VISIBLE_AREA = 0.0025
"""The share of an image from which a segment or an object is counted."""

PROPERTY_KEYS = ("colour_accuracy", "shape_accuracy", "material_accuracy", "class_accuracy")

VIDEO_KEYS = (
    *("video_fg_ari", "video_ari", "video_miou", "video_mbo"),
    *("frame_fg_ari", "frame_ari", "frame_miou", "frame_mbo"),
    *("id_switches", "kept_after_hiding"),
)

LOWER_IS_BETTER = frozenset(
    {"mse", "l1", "paper_mse", "paper_l1", "slot_mse", "feature_mse"}
    | {"conjunction_error", "miss_rate", "id_switches"}
)
HIGHER_IS_BETTER = frozenset(
    {"psnr", "ssim", "paper_psnr", "paper_ssim", "ari", "fg_ari", "miou", "mbo", "count_accuracy"}
    | {"mbo_class", "miou_all"}
    | set(PROPERTY_KEYS)
    | set(VIDEO_KEYS) - LOWER_IS_BETTER
)

__all__: list[str] = []
