"""The seven variants of the MVBA paper's ablation. This file is free of torch."""

from typing import NamedTuple

from datamodules.utils.errors import require


class Variant(NamedTuple):
    """One of the seven models of the MVBA paper's ablation."""

    where: bool
    what: bool
    learned_alpha: bool

    @property
    def streams(self) -> list[str]:
        return [name for name in ("where", "what") if getattr(self, name)]


VARIANTS = {
    "baseline": Variant(where=False, what=False, learned_alpha=False),
    "spatial_fixed": Variant(where=True, what=False, learned_alpha=False),
    "feature_fixed": Variant(where=False, what=True, learned_alpha=False),
    "full_fixed": Variant(where=True, what=True, learned_alpha=False),
    "spatial": Variant(where=True, what=False, learned_alpha=True),
    "feature": Variant(where=False, what=True, learned_alpha=True),
    "full": Variant(where=True, what=True, learned_alpha=True),
}


def variant_named(name: str) -> Variant:
    """Returns the variant of this name, or raises with the list of names."""
    require(name in VARIANTS, f"model.variant: {name!r} is not one of {', '.join(VARIANTS)}")
    return VARIANTS[name]


def stage_names(variant_name: str) -> list[str]:
    """Lists the stages that a variant has, and that can therefore be replaced."""
    variant = variant_named(variant_name)
    names = ["encoder", "attention", "decoder", "loss", *variant.streams]
    if variant.streams:
        names.append("enhancement")
    if variant.learned_alpha:
        names.append("exponent")
    return names
