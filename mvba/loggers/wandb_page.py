"""Chooses which logged numbers get a chart on a W&B page. The others are logged, but hidden."""

from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER, is_of_further_masks

_MAIN_SCORES = ("mse", "feature_mse", "fg_ari", "mbo", "video_fg_ari", "video_mbo")
_QUANTILES = ("_p10", "_median", "_p90")


def is_hidden(key: str) -> bool:
    """Returns whether a scalar gets no chart. One that a user's callback logs always gets one."""
    section, _, name = key.partition("/")
    if section == "train":
        return name != "loss"
    if section in ("val", "test"):
        is_score = name in LOWER_IS_BETTER | HIGHER_IS_BETTER or is_of_further_masks(name)
        return (is_score or name.endswith(_QUANTILES)) and name not in _MAIN_SCORES
    return section in ("binding", "lr") or key.startswith("lr_")
