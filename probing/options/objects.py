"""The options of the task `objects`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class ObjectOptions:
    """The options of the task `objects`.

    Args:
        concepts: Two or more of colour, shape, size, position, texture, or of your label columns;
            null for colour and shape, or all your columns.
        groups: The column of your labels that names each row's stimulus. Its repeats count as one.
        single_images: One-object images in all; at least 12 of each combination are drawn.
        surrogates: Additive surrogates for the null band; 0 for none.
        mlp: Also measure ΔAcc with MLP probes.
    """

    concepts: list[str] | None = None
    groups: str | None = None
    single_images: int = bounded(1728, 1, 10**6)
    surrogates: int = bounded(5, 0, 1000)
    mlp: bool = True
