"""Scores for each image. docs/metrics.md defines them."""

RAW = "raw_"
"""Before a score's name, it stands for that score without any post-processing."""

LINKED_BY = "frames linked by "
"""Before a linker's name, it heads the scores of a model's own segments under that linker."""

SEGMENTATION_KEYS = ("ari", "fg_ari", "miou", "mbo", "count_accuracy")
PROPERTY_KEYS = ("colour_accuracy", "shape_accuracy", "material_accuracy", "class_accuracy")
VIDEO_KEYS = (
    *("video_fg_ari", "video_ari", "video_miou", "video_mbo"),
    *("frame_fg_ari", "frame_ari", "frame_miou", "frame_mbo"),
    *("id_switches", "kept_after_hiding"),
)

_LOWER = {"mse", "l1", "paper_mse", "paper_l1", "slot_mse", "feature_mse"}
_LOWER |= {"conjunction_error", "miss_rate", "id_switches"}
_HIGHER = {"psnr", "ssim", "paper_psnr", "paper_ssim", "mbo_class", "miou_all", "fg_ari_published"}
_HIGHER |= {*SEGMENTATION_KEYS, *PROPERTY_KEYS, *VIDEO_KEYS} - _LOWER
_SHARES = {"conjunction_error", "miss_rate"} | _HIGHER - {"psnr", "paper_psnr"}

LOWER_IS_BETTER = frozenset(_LOWER | {RAW + name for name in _LOWER})
HIGHER_IS_BETTER = frozenset(_HIGHER | {RAW + name for name in _HIGHER})


def is_of_further_masks(name: str) -> bool:
    """Returns whether a name is like `fg_ari_attention`,
    the score of a model's `masks_attention`.
    """
    return name.startswith(tuple(f"{key}_" for key in SEGMENTATION_KEYS))


def is_share(name: str) -> bool:
    """Returns whether a score is at most 1, so that papers give it in points of a hundredth."""
    return name.removeprefix(RAW) in _SHARES or is_of_further_masks(name)


__all__: list[str] = []
