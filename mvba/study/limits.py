"""Flags a metric that has no room to show a difference between two arms."""

from collections.abc import Iterable

from mvba.metrics import is_share

_RARE = 0.01


def limits(
    metric: str,
    a: float,
    b: float,
    baselines: Iterable[float],
    lower_is_better: bool,
    margin: float,
) -> list[str]:
    """Says whether the means `a` and `b` are at the metric's floor or its ceiling.

    At the floor, neither beats a baseline by the margin. At the ceiling, a gain of the margin over
    `a` would pass 1, or both arms almost never err.
    """
    sign = -1 if lower_is_better else 1
    share = margin / 100
    flags = []
    if any(max(sign * a, sign * b) <= sign * score + share * abs(score) for score in baselines):
        flags.append("floor")
    has_no_room = max(a, b) < _RARE if lower_is_better else a * (1 + share) > 1
    if is_share(metric) and has_no_room:
        flags.append("ceiling")
    return flags
