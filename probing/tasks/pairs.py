"""Several objects: can a probe tell whether two images hold the same ones?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.pairs import CONTROLS
from datamodules.sample import Pairs
from datamodules.synthetic.stimuli import Images
from probing.measures.behaviour import pair_scores
from probing.measures.parallel import side_by_side
from probing.options import ProbeOptions
from probing.result import Row
from probing.tasks.base import PooledTask, Progress


@dataclass
class PairTask(PooledTask):
    images: Images
    objects: int | None  # None for a user's pairs
    variants: dict[str, tuple[Pairs, Pairs]]  # to train on, and to test on
    table = "pairs"

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]:
        rows, settings = [], (options.pair_rank, options.pair_steps, options.seed)
        splits = list(self.variants.values())
        results = side_by_side(lambda own: pair_scores(features, own[0], own[1], *settings), splits)
        for done, (scores, variant) in enumerate(zip(results, self.variants, strict=True), 1):
            test = self.variants[variant][1]
            about = {"backbone": name, "variant": variant, "objects": self.objects}
            about |= {"control": variant in CONTROLS, "test_pairs": len(test.a)}
            task = f"pairs, {variant}" + f", {self.objects} objects" * bool(self.objects)
            about |= {} if variant in CONTROLS else {"task": task}
            for at, (layer, found) in enumerate(scores.items(), 1):
                rows.append({"layer": layer, "depth": at / len(scores), **about, **found})
            progress(f"{name}: pair probes", done, len(self.variants))
        return rows
