"""One object: does a combination of concepts need directions of its own?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.drawn.stimuli import Images
from probing.measures.arrays import Design
from probing.measures.binding import ALPHA, measure
from probing.measures.holm import holm
from probing.options import ProbeOptions
from probing.result import Row
from probing.tasks.base import PooledTask, Progress, quiet


@dataclass
class ObjectTask(PooledTask):
    images: Images
    design: Design
    table = "layers"

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]:
        return layer_rows(name, features, self.design, options, progress)


def layer_rows(
    name: str,
    features: Mapping[str, Any],
    design: Design,
    options: ProbeOptions,
    progress: Progress = quiet,
) -> list[Row]:
    """`bound` is corrected over the layers, by Holm's method."""
    rows, count = list[Row](), len(features)
    settings = options.seed, options.l2, options.surrogates, options.mlp
    for at, (layer, values) in enumerate(features.items(), 1):
        found = measure(values, design, f"{name}, layer {layer}", *settings, max(1999, 100 * count))
        rows.append({"backbone": name, "layer": layer, **vars(found), "depth": at / count})
        progress(f"{name}: linear probes", at, count)
    adjusted = holm([row["p"] for row in rows])
    return [row | {"p_holm": p, "bound": p <= ALPHA} for row, p in zip(rows, adjusted, strict=True)]
