"""One object: does a combination of concepts need directions of its own?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.synthetic.stimuli import Images
from probing.measures.arrays import Design
from probing.measures.binding import ALPHA, Measurement, measure
from probing.measures.holm import holm
from probing.measures.parallel import side_by_side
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

    def measured(layer: str) -> Measurement:
        about = f"{name}, layer {layer}"
        return measure(features[layer], design, about, *settings, max(1999, 100 * count))

    results = side_by_side(measured, list(features))
    for at, (found, layer) in enumerate(zip(results, features, strict=True), 1):
        rows.append({"backbone": name, "layer": layer, **vars(found), "depth": at / count})
        progress(f"{name}: linear probes", at, count)
    adjusted = holm([row["p"] for row in rows])
    return [row | {"p_holm": p, "bound": p <= ALPHA} for row, p in zip(rows, adjusted, strict=True)]
