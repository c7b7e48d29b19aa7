"""Means of the training losses over the steps since the last logged row."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class RunningMeans:
    """The sums stay on the device, so that no step waits for it.

    torchmetrics' MeanMetric would take ten times the operations, and a checkpoint would not hold
    its state.
    """

    def __init__(self) -> None:
        self._start_at(0)

    def _start_at(self, step: int) -> None:
        self.first_step = step
        self.sums: dict[str, Any] = {}
        self.counts: dict[str, int] = {}

    def add(self, values: Mapping[str, Tensor], step: int, every: int) -> dict[str, Tensor]:
        """Returns their means so far. A row was logged before each step that `every` divides."""
        if step != self.first_step and step % every == 0:
            self._start_at(step)
        for name, value in values.items():
            self.sums[name] = value + self.sums.get(name, 0.0)
            self.counts[name] = self.counts.get(name, 0) + 1
        return {name: self.sums[name] / self.counts[name] for name in values}

    def state_dict(self) -> dict[str, Any]:
        sums = {name: float(total) for name, total in self.sums.items()}
        return {"first_step": self.first_step, "sums": sums, "counts": dict(self.counts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.first_step = state["first_step"]
        self.sums = dict(state["sums"])
        self.counts = dict(state["counts"])
