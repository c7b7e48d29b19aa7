"""Tests a model, and writes the evaluation folder."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Callback, Trainer
from torch import Tensor

from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from datamodules.utils.files import write_file, write_json
from datamodules.utils.tables import write_table
from mvba.batch import ImageBatch
from mvba.callbacks.metrics import ReconstructionMetrics, Scoring, SegmentationMetrics, Step
from mvba.callbacks.slot_values import SlotValues
from mvba.callbacks.video_metrics import VideoMetrics
from mvba.config.architectures import model_name
from mvba.config.options import as_dict
from mvba.console import say
from mvba.evaluation.baselines import BaselineScorer
from mvba.evaluation.properties import property_accuracies
from mvba.metrics import LINKED_BY, RAW
from mvba.module import MVBAModule
from mvba.out_folder import EVALUATION
from mvba.postprocess.options import PostprocessOptions, in_words
from mvba.postprocess.tracked import CARRIED
from mvba.report.evaluation import against_baselines, with_raw, write_evaluation_report
from mvba.report.pictures import ALL_VALUES, picture_arrays
from mvba.storage.checkpoint import Checkpoint, logged_rows, origin_of, run_record
from mvba.storage.folder import EVALUATION_VERSION

_SHOWN = 3  # scenes in each group of the report
_LAST_COLUMNS = ("slot_mse", "feature_mse")


class _Finiteness(Scoring):
    """A NaN would pass for a mask, since `argmax` takes it."""

    is_logged = False

    def scores(self, step: Step, batch: ImageBatch) -> dict[str, Tensor]:
        parts = [step.out.masks, step.out.reconstruction, step.out.features]
        return {"sum": sum(part.flatten(1).sum(1) for part in parts if part is not None)}  # type: ignore[dict-item]


class Evaluation:
    """Give `callbacks` to a Trainer, call `test` on every rank, and then `write` on the first."""

    def __init__(
        self, module: MVBAModule, data: SceneDataModule, video: VideoMetrics | None = None
    ) -> None:
        self.module = module
        self.data = data
        self.is_video = data.options.frames > 1
        self._video = video or VideoMetrics()
        self._metrics = [ReconstructionMetrics(), SegmentationMetrics()]
        if self.is_video:
            self._metrics.append(self._video)
        self._slot_values = SlotValues()
        self._finiteness = _Finiteness()
        self.callbacks: list[Callback] = [*self._metrics, self._slot_values, self._finiteness]

    def test(self, trainer: Trainer, source: object) -> None:
        trainer.test(self.module, self.data, verbose=False)
        is_finite = np.isfinite(self._finiteness.loop_scores.table).all(axis=None)
        require(is_finite, f"{source}: the model's output is not finite")
        self.module.to(trainer.strategy.root_device)

        table = pd.concat([callback.loop_scores.table for callback in self._metrics], axis=1)
        in_order = sorted(table, key=lambda name: (name.startswith(RAW), name in _LAST_COLUMNS))
        self.table = table[in_order].rename_axis("index")

    def write(self, checkpoint: Checkpoint, source: Path | None, out: Path) -> None:
        """Writes the evaluation's files and its report.

        `checkpoint` is empty for a model that did not come from one of ours.
        """
        model = self.module.predictor
        if "properties" in self.data.options.extra_scores:
            self.table = self.table.join(property_accuracies(model, self.data))
            if model.postprocess.steps(is_video=False):
                raw = property_accuracies(
                    model.changed(postprocess=PostprocessOptions()), self.data
                )
                self.table = self.table.join(raw.add_prefix(RAW))

        scorer = BaselineScorer(self.data, self.module.device, model.postprocess)
        baselines, baseline_settings = scorer.score_all(model.model)
        summary, raw_summary = self._summaries(baselines)
        examples = _choose_examples(self.table)
        meta: dict[str, Any] = self._meta(checkpoint, source) | {
            "test_set_hash": scorer.test_set_hash,
            "floor_settings": baseline_settings,
            "floors_tuned_on": scorer.tuned_on,
            "examples": examples,
        }
        shown = sorted({index for group in examples.values() for index in group})
        arrays = io.BytesIO()
        np.savez_compressed(arrays, allow_pickle=False, **self._arrays(shown))
        history = pd.DataFrame(logged_rows(checkpoint) or {"step": pd.Series()})

        with EVALUATION.writing(out) as draft:
            write_table(draft / "per_image.csv", self._named(self.table).reset_index())
            write_json(draft / "summary.json", self.table.mean().to_dict())
            write_file(draft / "floors.csv", summary.to_csv())
            if meta["postprocess"]:
                write_file(draft / "floors_raw.csv", raw_summary.to_csv())
            write_file(draft / "history.csv", history.to_csv(index=False))
            write_file(draft / "examples.npz", arrays.getvalue())
            if len(self._video.loop_scores.table):
                write_table(draft / "per_clip.csv", self._per_clip())
            if leaks := self.data.leaks:
                left_out = pd.DataFrame(leaks.items(), columns=["file", "why"])
                write_table(draft / "left_out.csv", left_out)
            write_evaluation_report(draft, meta, self._video.strips)
            write_json(draft / "meta.json", meta)
        _print_scores(summary, raw_summary, meta["postprocess"])
        say(f"Report: {out / 'report.html'}")

    def _summaries(self, baselines: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Returns the model's means beside the baselines',
        with any post-processing and without it.
        """
        linkers = self._video.baselines.items()
        by_linker = {LINKED_BY + name: scores.table.mean() for name, scores in linkers}
        means = pd.DataFrame({"model": self.table.mean()}).rename_axis("metric")
        means = means.join(baselines).join(pd.DataFrame(by_linker))
        if len(means):
            means = means.dropna(axis=1, how="all")

        raw_names = [name for name in means.index if name.startswith(RAW)]
        summary = means.drop(raw_names)
        raw_summary = summary.copy()  # a score that has no raw form is the same without
        for name in raw_names:
            raw_summary.loc[name.removeprefix(RAW)] = means.loc[name]
        return summary, raw_summary

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        """Gives each row the name of its stored image or video."""
        if not self.data.stored:
            return table

        clips = self.data.clips("test")
        names = [clip.name for clip in clips] or self.data.names("test")
        return table.assign(file=[names[index] for index in table.index])[["file", *table]]

    def _per_clip(self) -> pd.DataFrame:
        """Returns the video scores of each clip, under the model's own way of linking and each
        other.
        """
        video = self._video
        names = [clip.name for clip in self.data.clips("test")]
        by_method = {video.method: video.loop_scores, **video.baselines}
        table = pd.concat({method: scores.table for method, scores in by_method.items()})
        table = table.rename_axis(["linked_by", "clip"]).reset_index()
        table = table.sort_values("clip", kind="stable")
        table.insert(0, "clip", [names[index] for index in table.pop("clip")])
        return table

    def _meta(self, checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
        model = self.module.predictor
        config = as_dict(self.module.config)
        findings = self.data.stored and self.data.stored.found
        warnings = list(findings.warnings.values()) if findings else []
        if self.data.leaks:
            warnings.append(f"Left out {self.data.in_words(self.data.leaks)}")
        skipped = self.table.isna().sum()
        is_tracked = len(self._video.loop_scores.table) > 0
        follows_objects = is_tracked and self._video.method == CARRIED
        return {
            "format_version": EVALUATION_VERSION,
            "model": model_name(self.module.config.model),
            "data": self.data.describe(),
            "split": self.data.test_on,
            "data_guesses": findings.guesses if findings else {},
            "data_warnings": warnings,
            "left_out": len(self.data.leaks),
            "images": len(self.table),
            "skipped": {key: int(count) for key, count in skipped.items() if count},
            "masks_from": model.masks_from,
            "postprocess": model.postprocess.steps(is_video=follows_objects),
            "tracking": self._video.method if is_tracked else None,
            "checkpoint": source.name if source else None,
            "step": checkpoint.get("global_step", 0),
            "stopped_early": checkpoint.get("stopped_early", False),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "training_seconds": checkpoint.get("callbacks", {}).get("History", {}).get("seconds"),
            "code": checkpoint.get("code", {}) | origin_of(model).get("code", {}),
            "trained": _training_of(checkpoint or {"config": config}, source),
            "config": config,
        }

    def _arrays(self, indices: list[int]) -> dict[str, Any]:
        """Returns what a report shows of these scenes, and the values of all slots in use."""
        module = self.module
        batch = module.transfer_batch_to_device(self.data.batch("test", indices), module.device, 0)
        raw, out = module.before_and_after(batch)
        arrays = picture_arrays(batch.images, out, batch.masks)
        if raw is not out:
            raw_arrays = picture_arrays(batch.images, raw)
            shown = raw_arrays.keys() & {"segments", "reconstruction"}
            arrays |= {RAW + name: raw_arrays[name] for name in sorted(shown)}
        for name, values in self._slot_values.values().items():
            arrays[ALL_VALUES + name] = values
        return {"index": np.array(indices), **arrays}


def _print_scores(summary: pd.DataFrame, raw_summary: pd.DataFrame, steps: list[str]) -> None:
    if not len(summary):
        say("No score applies: the model reconstructs nothing, and the images have no true masks.")
        return

    shown = with_raw(summary, raw_summary) if steps else summary
    say(shown.to_string(na_rep="", float_format="{:.4f}".format, index_names=False))
    say(f"Post-processing: {in_words(steps)}")
    for sentence, _ in against_baselines(summary, raw_summary if steps else None):
        say(sentence)


def _training_of(checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
    """Returns what the model was trained with and on, which the test's own config does not tell."""
    config = checkpoint["config"]
    fingerprint = run_record(checkpoint, source).info["data_fingerprint"] if source else None
    return {
        "config": config | {"data": checkpoint.get("data") or config["data"]},
        "data_fingerprint": fingerprint,
    }


def _choose_examples(table: pd.DataFrame) -> dict[str, list[int]]:
    """Returns the first scenes, which all runs share, and the typical and the worst ones."""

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
