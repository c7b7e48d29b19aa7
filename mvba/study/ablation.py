"""The MVBA paper's own study: its seven variants, their order, and how it compares them."""

from mvba.nn import variants

VARIANTS = tuple(variants.VARIANTS)
FACTORIAL_ARMS = ["baseline", "spatial", "feature", "full"]  # neither stream, each, and both
GROUPS = ("architecture only", "enhancement effect", "enhanced models", "cross-type", "other")

_LEARN_ALPHA = [name for name, variant in variants.VARIANTS.items() if variant.learned_alpha]
_CONTRASTS = (("full_fixed", "full"), ("feature", "full"), ("spatial", "full"))


def usual_contrasts(arms: list[str]) -> list[tuple[str, str]]:
    """Returns those of the paper's claims that these arms can test."""
    return [pair for pair in _CONTRASTS if {*pair} <= {*arms}]


def in_paper_order(names: list[str]) -> list[str]:
    """Variants are sorted among the places that they hold; other names stay where they are."""
    variants = iter(name for name in VARIANTS if name in names)
    return [next(variants) if name in VARIANTS else name for name in names]


def paper_group(a: str, b: str) -> str:
    """Returns which of the four groups of the paper's Tables 2 to 5 holds this pair of arms."""
    if not {a, b} <= {*VARIANTS}:
        return "other"
    if b not in _LEARN_ALPHA:
        return "architecture only"
    if a == f"{b}_fixed":
        return "enhancement effect"
    return "enhanced models" if a in ("baseline", *_LEARN_ALPHA) else "cross-type"
