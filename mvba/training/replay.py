"""Records a training step as a CUDA graph, and checks the recording before it is trusted."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import first_line

Tensors = dict[str, Tensor]
Step = Callable[[Tensors], Tensors]
"""Changes a model and its optimiser, and returns the losses. Shapes are the same in every call."""

_WARM_UP = 3  # ordinary calls, in which cuDNN picks its kernels and the optimiser makes its state
# How far two results may differ, as a share of what the step changed. GPU kernels add up in no
# fixed order, so the limit follows the gap between two ordinary steps, within these bounds.
_TIGHTEST_LIMIT = 0.01
_LOOSEST_LIMIT = 0.3
_WEIGHT_FACTOR = 0.9  # between two trials, so that a stale copy of the weights would show


class NotReplayable(Exception):
    """Says why, in a phrase."""


def record(step: Step, example: Tensors) -> Step:
    """Returns a stand-in for `step` that launches its kernels at once, and runs no Python."""
    inputs = {name: value.clone() for name, value in example.items()}
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # freeing an earlier run's graph during the capture would break it
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP):
                step(inputs)
            # The mode is thread_local, since a loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                losses = step(inputs)
                stacked = torch.stack([loss.float() for loss in losses.values()])
    except Exception:
        # A broken capture leaves the random generator waiting for its end. A whole one frees it.
        with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            torch.rand(1, device="cuda")
        raise
    finally:
        torch.cuda.synchronize()

    def replay(arguments: Tensors) -> Tensors:
        for name, kept in inputs.items():
            kept.copy_(arguments[name])
        graph.replay()
        return dict(zip(losses, stacked.clone(), strict=True))

    return replay


class Snapshot:
    """All that a step may change. It is put back in place, since a graph holds addresses."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.values = {x: x.detach().clone() for group in self._groups().values() for x in group}
        self.attributes = {part: dict(vars(part)) for part in model.modules()}
        self.buffers = {part: dict(part._buffers) for part in model.modules()}

    def _groups(self) -> dict[str, list[Tensor]]:
        """Groups the tensors that a step changes.

        Each learning rate's weights are compared apart, or large steps would hide others.
        """
        groups = {"buffers": list(self.model.buffers())}
        for number, group in enumerate(self.optimizer.param_groups, 1):
            groups[f"weights of group {number}"] = group["params"]
        for state in self.optimizer.state.values():
            for name, value in state.items():
                groups.setdefault(f"optimiser's {name}", []).append(value)
        return groups

    @torch.no_grad()
    def changes(self) -> Tensors:
        """Returns how each group of tensors has changed since the snapshot."""
        return {
            name: torch.cat([(x.float() - self.values.get(x, 0)).flatten() for x in group])
            for name, group in self._groups().items()
            if group
        }

    @torch.no_grad()
    def restore(self) -> None:
        for part in self.attributes:
            vars(part).update(self.attributes[part])
            part._buffers.update(self.buffers[part])
        for group in self._groups().values():
            for x in group:
                if x in self.values:
                    x.copy_(self.values[x])
                else:
                    x.zero_()  # as the optimiser starts
        self.optimizer.zero_grad()


def checked_replay(
    step: Step, model: nn.Module, optimizer: torch.optim.Optimizer, trials: Sequence[Tensors]
) -> Step:
    """Returns the recorded step, if it does what `step` does on each of the `trials` in turn.

    The trials must differ in every argument. The model and optimiser are left as they were.
    """
    start = Snapshot(model, optimizer)
    try:
        # The ordinary steps come first, since the graph keeps a step's memory for itself.
        expectations = []
        for seed, arguments in enumerate(trials):
            expectations.append(_expect(step, arguments, seed, Snapshot(model, optimizer)))
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(_WEIGHT_FACTOR)
        start.restore()
        replay = record(step, trials[0])
        for expectation in expectations:
            _compare(replay, expectation)
    except NotReplayable:
        raise
    except Exception as error:  # CUDA reports a failed capture in many ways
        cause = error.__context__ or error  # ending a broken capture raises an error of its own
        raise NotReplayable(f"it could not be recorded ({first_line(cause)})") from error
    finally:
        start.restore()
    return replay


class _Expectation(NamedTuple):
    """What an ordinary step gave, and how far a replay of it may differ."""

    arguments: Tensors
    seed: int
    before: Snapshot
    outcome: Tensors
    limits: dict[str, float]


def _outcome(step: Step, arguments: Tensors, seed: int, before: Snapshot) -> Tensors:
    """Takes one step, and returns its losses and the changes that it made."""
    before.restore()
    torch.manual_seed(seed)
    results = step(arguments) | before.changes()
    return {name: value.float().cpu() for name, value in results.items()}


def _expect(step: Step, arguments: Tensors, seed: int, before: Snapshot) -> _Expectation:
    ordinary = _outcome(step, arguments, seed, before)
    repeated = _outcome(step, arguments, seed, before)
    limits = {}
    for name, value in ordinary.items():
        size = float(value.norm())
        noise = float((repeated[name] - value).norm())
        limits[name] = min(max(_TIGHTEST_LIMIT * size, 4 * noise), _LOOSEST_LIMIT * size)
    return _Expectation(arguments, seed, before, ordinary, limits)


def _compare(replay: Step, expected: _Expectation) -> None:
    replayed = _outcome(replay, expected.arguments, expected.seed, expected.before)
    for name, value in expected.outcome.items():
        gap = float((replayed[name] - value).norm())
        if not gap <= expected.limits[name] + 1e-12:  # NaN fails too
            raise NotReplayable(f"a replayed step differs from an ordinary one in the {name}")
