"""Scores for each image. docs/metrics.md defines them."""

# Of the published training images, by channel.
PUBLISHED_MEAN = (0.8837, 0.8652, 0.8769)
PUBLISHED_STD = (0.19238, 0.23000, 0.21499)

LOWER_IS_BETTER = frozenset(
    {"mse", "l1", "paper_mse", "paper_l1", "slot_mse", "feature_mse"}
    | {"conjunction_error", "miss_rate"}
)
HIGHER_IS_BETTER = frozenset(
    {"psnr", "ssim", "paper_psnr", "paper_ssim", "ari", "fg_ari", "miou", "mbo", "count_accuracy"}
)

__all__: list[str] = []
