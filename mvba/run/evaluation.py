"""Tests a checkpoint, and writes the evaluation folder."""

import io
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Trainer

from datamodules.scenes import SceneDataModule
from datamodules.support.errors import InputError, first_line, require
from datamodules.support.files import write_file, write_json
from mvba.callbacks.health import AlphaHistograms
from mvba.callbacks.metrics import ReconstructionMetrics, SegmentationMetrics
from mvba.checkpoint import Checkpoint
from mvba.console import say
from mvba.module import MVBAModule
from mvba.report.evaluation import against_floors, write_evaluation_report
from mvba.report.pictures import picture_arrays
from mvba.run.floors import floor_means, test_set_hash
from mvba.run.folder import EVALUATION_VERSION, RunFolder

_SHOWN = 3
_LAST_COLUMNS = ("slot_mse", "feature_mse")


class Evaluation:
    """Give `callbacks` to a Trainer, call `test` on every rank, and then `write` on the first."""

    def __init__(self, module: MVBAModule, data: SceneDataModule) -> None:
        self.module, self.data = module, data
        self._alphas = AlphaHistograms(list(module.model.enhancements), module.config.model.slots)
        self.callbacks = [ReconstructionMetrics(), SegmentationMetrics(), self._alphas]

    def test(self, trainer: Trainer, source: object) -> None:
        (found,) = trainer.test(self.module, self.data, verbose=False)
        require(math.isfinite(found["test/loss"]), f"{source}: the model's output is not finite")
        self.module.to(trainer.strategy.root_device)
        table = pd.concat([callback.tally.table for callback in self.callbacks[:2]], axis=1)
        self.table = table[sorted(table, key=lambda name: name in _LAST_COLUMNS)]

    def write(self, checkpoint: Checkpoint, source: Path, out: Path) -> None:
        table, data = self.table, self.data
        floors, floor_settings = floor_means(self.module, data)
        summary = pd.DataFrame({"model": table.mean()}).rename_axis("metric").assign(**floors)
        history = checkpoint.get("callbacks", {}).get("History", {})
        meta = {
            "format_version": EVALUATION_VERSION,
            "test_set_hash": test_set_hash(data),
            "data": data.describe(),
            "data_guesses": data.stored.found.guesses if data.stored else {},
            "data_warnings": list(data.stored.found.warnings.values()) if data.stored else [],
            "images": len(table),
            "skipped": {key: int(count) for key, count in table.isna().sum().items() if count},
            "floor_settings": floor_settings,
            "masks_from": self.module.model.masks_from,
            "checkpoint": source.name,
            "step": checkpoint["global_step"],
            "stopped_early": checkpoint.get("stopped_early", False),
            "parameters": sum(p.numel() for p in self.module.parameters()),
            "training_seconds": history.get("seconds"),
            "code": checkpoint.get("code", {}),
            "examples": (shown := _choose_examples(table)),
            "trained": _training_of(checkpoint, source),
            "config": asdict(self.module.config),
        }
        arrays = io.BytesIO()
        indices = sorted({index for group in shown.values() for index in group})
        np.savez_compressed(arrays, allow_pickle=False, **self._arrays(indices))
        # meta.json vouches for the other files, so it goes first and comes back last.
        try:
            (out / "meta.json").unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{out}: cannot write there ({first_line(error)})") from error
        write_file(out / "per_image.csv", table.to_csv())
        write_json(out / "summary.json", summary["model"].to_dict())
        write_file(out / "floors.csv", summary.to_csv())
        rows = pd.DataFrame(history.get("rows") or {"step": []})
        write_file(out / "history.csv", rows.to_csv(index=False))
        write_file(out / "examples.npz", arrays.getvalue())
        if data.stored:
            names = pd.Series(map(data.stored.splits["test"].name, table.index))
            write_json(out / "images.json", names.to_dict())
        write_evaluation_report(out, meta)
        write_json(out / "meta.json", meta)
        say(summary.to_string(na_rep="", float_format="{:.4f}".format, index_names=False))
        for sentence, _ in against_floors(summary):
            say(sentence)
        say(f"Report: {out / 'report.html'}")

    def _arrays(self, indices: list[int]) -> dict[str, Any]:
        """What a report shows of these scenes, and the α of all slots in use."""
        module = self.module
        batch = module.transfer_batch_to_device(self.data.batch("test", indices), module.device, 0)
        found = picture_arrays(batch.images, vars(module.decompose_examples(batch)[1]), batch.masks)
        for stream in self._alphas.streams:
            found[f"all_alpha_{stream}"] = self._alphas.values(stream)
        return {"index": np.array(indices), **found}


def _training_of(checkpoint: Checkpoint, source: Path) -> dict[str, Any]:
    """What the model was trained with and on, which the test's own config does not tell."""
    config, run = checkpoint["config"], RunFolder(source.absolute().parent.parent)
    fingerprint = run.info()["data_fingerprint"] if run.exists() else None
    return {
        "config": config | {"data": checkpoint.get("data") or config["data"]},
        "data_fingerprint": checkpoint.get("data_fingerprint", fingerprint),
    }


def _choose_examples(table: pd.DataFrame) -> dict[str, list[int]]:
    """The first scenes, which all runs share, and those at the median and the end by error."""
    by_error = table["mse" if "mse" in table else "feature_mse"].sort_values(kind="stable").index
    middle = max(0, (len(by_error) - _SHOWN) // 2)
    by_masks = (
        table["fg_ari"].dropna().sort_values(kind="stable").index if "fg_ari" in table else []
    )
    return {
        "worst_masks": list(map(int, by_masks[:_SHOWN])),
        "first": table.index[:_SHOWN].tolist(),
        "typical": by_error[middle : middle + _SHOWN].tolist(),
        "worst": by_error[::-1][:_SHOWN].tolist(),
    }
