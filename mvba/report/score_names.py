"""What the reports call each score, and how they explain it where it first appears."""

from mvba.metrics import RAW

_NAMES = {name: name.upper() for name in ("mse", "l1", "psnr", "ssim")}
_NAMES |= {f"paper_{key}": f"{name} (norm.)" for key, name in _NAMES.items()}
_NAMES |= {"slot_mse": "Slot MSE", "feature_mse": "Feature MSE", "ari": "ARI", "fg_ari": "FG-ARI"}
_NAMES |= {"miou": "mIoU", "mbo": "mBO", "count_accuracy": "Count acc.", "miss_rate": "Miss rate"}
_NAMES |= {"conjunction_error": "Conj. error", "mbo_class": "Class mBO", "miou_all": "mIoU (all)"}
_NAMES |= {"fg_ari_published": "FG-ARI (as published)"}
_NAMES |= {"video_fg_ari": "Video FG-ARI", "video_mbo": "Video mBO", "id_switches": "ID switches"}

_MEANINGS = {
    "mse": "is the mean squared error of the reconstruction, on pixels from 0 to 1. 0 is perfect.",
    "paper_mse": "is the mean squared error of the reconstruction, on standardised pixels as in "
    "the MVBA paper. 0 is perfect.",
    "feature_mse": "is the mean squared error on a backbone's features. 0 is perfect.",
    "ari": "says how well the segments group all pixels. 1 is perfect, and 0 is chance.",
    "fg_ari": "says how well the segments group the objects' pixels. 1 is perfect, 0 is chance.",
    "mbo": "is the overlap of each object with its best segment, on average. 1 is perfect.",
    "miou": "is the overlap of each object with a segment of its own, on average. 1 is perfect.",
    "video_fg_ari": "is FG-ARI on all frames at once, so an object must keep its slot.",
    "video_mbo": "is mBO on all frames at once, so an object must keep its slot.",
}


def heading(metric: str) -> str:
    """Returns a score's name as a paper would print it."""
    if metric.startswith(RAW):
        return f"{heading(metric.removeprefix(RAW))} (raw)"
    return _NAMES.get(metric, metric)


def meaning(metric: str) -> str:
    """Returns a sentence that explains one of the main scores, and "" for any other."""
    return f"{heading(metric)} {_MEANINGS[metric]}" if metric in _MEANINGS else ""
