"""Tests a model, and writes the evaluation folder."""

import io
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Callback, Trainer

from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import write_file, write_json
from mvba.callbacks.alphas import AlphaHistograms
from mvba.callbacks.metrics import ReconstructionMetrics, SegmentationMetrics
from mvba.checkpoint import Checkpoint, origin_of
from mvba.console import say
from mvba.evaluation.baselines import BaselineScorer
from mvba.evaluation.properties import property_accuracies
from mvba.evaluation.video_metrics import VideoMetrics
from mvba.folder import EVALUATION_VERSION, RunFolder
from mvba.models.build import model_name, refinement_of
from mvba.module import MVBAModule
from mvba.report.evaluation import against_baselines, write_evaluation_report
from mvba.report.pictures import picture_arrays

_SHOWN = 3  # scenes in each group of the report
_LAST_COLUMNS = ("slot_mse", "feature_mse")


class Evaluation:
    """Give `callbacks` to a Trainer, call `test` on every rank, and then `write` on the first."""

    def __init__(self, module: MVBAModule, data: SceneDataModule) -> None:
        self.module = module
        self.data = data
        self._video = VideoMetrics()
        self._metrics = [ReconstructionMetrics(), SegmentationMetrics()]
        if data.options.frames > 1:
            self._metrics.append(self._video)
        self._alphas = AlphaHistograms(module.model.alpha_streams, module.model.slot_count)
        self.callbacks: list[Callback] = [*self._metrics]
        if module.model.alpha_streams:
            self.callbacks.append(self._alphas)

    def test(self, trainer: Trainer, source: object) -> None:
        results = trainer.test(self.module, self.data, verbose=False)
        loss = results[0].get("test/loss", 0.0) if results else 0.0
        require(math.isfinite(loss), f"{source}: the model's output is not finite")
        self.module.to(trainer.strategy.root_device)
        table = pd.concat([callback.loop_scores.table for callback in self._metrics], axis=1)
        self.table = table[sorted(table, key=lambda name: name in _LAST_COLUMNS)]

    def write(self, checkpoint: Checkpoint, source: Path | None, out: Path) -> None:
        """`checkpoint` is empty for a model that did not come from one of ours."""
        module = self.module
        scorer = BaselineScorer(self.data, module.features, refinement_of(module.config))
        if "properties" in self.data.options.extra_scores:
            self.table = self.table.join(property_accuracies(module.model, self.data))
        baselines, baseline_settings = scorer.score_all(module.model)
        baselines = baselines.join(self._video.baseline_means(), how="outer")
        summary = pd.DataFrame({"model": self.table.mean()}).rename_axis("metric")
        summary = summary.join(baselines).dropna(axis=1, how="all") if len(summary) else summary
        examples = _choose_examples(self.table)
        meta = self._meta(checkpoint, source) | {
            "test_set_hash": scorer.test_set_hash,
            "floor_settings": baseline_settings,
            "examples": examples,
        }
        shown = sorted({index for group in examples.values() for index in group})
        arrays = io.BytesIO()
        np.savez_compressed(arrays, allow_pickle=False, **self._arrays(shown))
        history = checkpoint.get("callbacks", {}).get("History", {}).get("rows") or {"step": []}

        # meta.json vouches for the other files, so it goes first and comes back last.
        try:
            (out / "meta.json").unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{out}: cannot write there ({first_line(error)})") from error
        write_file(out / "per_image.csv", self.table.to_csv())
        write_json(out / "summary.json", self.table.mean().to_dict())
        write_file(out / "floors.csv", summary.to_csv())
        write_file(out / "history.csv", pd.DataFrame(history).to_csv(index=False))
        write_file(out / "examples.npz", arrays.getvalue())
        if self.data.stored:
            write_json(out / "images.json", dict(enumerate(self.data.names("test"))))
        write_evaluation_report(out, meta)
        write_json(out / "meta.json", meta)

        if len(summary):
            say(summary.to_string(na_rep="", float_format="{:.4f}".format, index_names=False))
        else:
            say("No score applies: the model rebuilds nothing, and the images have no true masks.")
        for sentence, _ in against_baselines(summary):
            say(sentence)
        say(f"Report: {out / 'report.html'}")

    def _meta(self, checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
        model = self.module.model
        config = asdict(self.module.config)
        findings = self.data.stored and self.data.stored.found
        skipped = self.table.isna().sum()
        return {
            "format_version": EVALUATION_VERSION,
            "model": model_name(self.module.config.model),
            "data": self.data.describe(),
            "data_guesses": findings.guesses if findings else {},
            "data_warnings": list(findings.warnings.values()) if findings else [],
            "images": len(self.table),
            "skipped": {key: int(count) for key, count in skipped.items() if count},
            "masks_from": model.masks_from,
            "checkpoint": source.name if source else None,
            "step": checkpoint.get("global_step", 0),
            "stopped_early": checkpoint.get("stopped_early", False),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "training_seconds": checkpoint.get("callbacks", {}).get("History", {}).get("seconds"),
            "code": (checkpoint or origin_of(model)).get("code", {}),
            "trained": _training_of(checkpoint or {"config": config}, source),
            "config": config,
        }

    def _arrays(self, indices: list[int]) -> dict[str, Any]:
        """What a report shows of these scenes, and the α of all slots in use."""
        module = self.module
        batch = module.transfer_batch_to_device(self.data.batch("test", indices), module.device, 0)
        arrays = picture_arrays(batch.images, vars(module.decompose_batch(batch)), batch.masks)
        for stream in self._alphas.streams:
            arrays[f"all_alpha_{stream}"] = self._alphas.values(stream)
        return {"index": np.array(indices), **arrays}


def _training_of(checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
    """What the model was trained with and on, which the test's own config does not tell."""
    config = checkpoint["config"]
    run = RunFolder(source.absolute().parent.parent) if source else None
    fingerprint = run.info()["data_fingerprint"] if run and run.exists() else None
    return {
        "config": config | {"data": checkpoint.get("data") or config["data"]},
        "data_fingerprint": checkpoint.get("data_fingerprint", fingerprint),
    }


def _choose_examples(table: pd.DataFrame) -> dict[str, list[int]]:
    """The first scenes, which all runs share, and the typical and the worst ones."""

    def in_order_of(column: str) -> list[int]:
        if column not in table:
            return []
        return list(table[column].dropna().sort_values(kind="stable").index.tolist())

    by_error = in_order_of("mse") or in_order_of("feature_mse")
    by_masks = in_order_of("fg_ari")
    ranked = by_error or by_masks or table.index.tolist()
    middle = max(0, (len(ranked) - _SHOWN) // 2)
    return {
        "worst_masks": by_masks[:_SHOWN],
        "first": table.index[:_SHOWN].tolist(),
        "typical": ranked[middle : middle + _SHOWN],
        "worst": by_error[::-1][:_SHOWN],
    }
