"""Records a training step as a CUDA graph, and checks the recording before it is trusted."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from datamodules.support.errors import first_line

Arguments = Sequence[Tensor | None]
Step = Callable[..., dict[str, Tensor]]
"""Changes a model and its optimiser, and returns figures. Shapes are the same in every call."""

_WARM_UP = 3  # ordinary calls, in which cuDNN picks its kernels and the optimiser makes its state
# How far two results may differ, as a share of what the step changed. GPU kernels add up in no
# fixed order, so the limit follows the gap between two ordinary steps, within these bounds.
_LEAST, _MOST = 0.01, 0.3


class NotReplayable(Exception):
    """Says why, in a phrase."""


def record(step: Step, example: Arguments) -> Step:
    """A stand-in for `step` that launches its kernels at once, and runs none of its Python."""
    inputs, stream = [None if x is None else x.clone() for x in example], torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP):
                step(*inputs)
            # thread_local, since a loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = step(*inputs)
                names, joined = list(result), torch.stack([x.float() for x in result.values()])
    except Exception:
        # A broken capture leaves the random generator waiting for its end. A whole one frees it.
        with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            torch.rand(1, device="cuda")
        raise
    finally:
        torch.cuda.synchronize()

    def replay(*given: Tensor | None) -> dict[str, Tensor]:
        for kept, new in zip(inputs, given, strict=True):
            if kept is not None and new is not None:
                kept.copy_(new)
        graph.replay()
        return dict(zip(names, joined.clone(), strict=True))

    return replay


class Snapshot:
    """All that a step may change. It is put back in place, since a graph holds addresses."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.values = {x: x.detach().clone() for group in self.groups().values() for x in group}
        self.attributes = [
            (part, dict(vars(part)), dict(part._buffers)) for part in model.modules()
        ]

    def groups(self) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {"weights": list(self.model.parameters())}
        found["buffers"] = list(self.model.buffers())
        for state in self.optimizer.state.values():
            for name, value in state.items():
                found.setdefault(f"optimiser's {name}", []).append(value)
        return found

    @torch.no_grad()
    def changes(self) -> dict[str, Tensor]:
        """Of each group, since the snapshot."""
        return {
            name: torch.cat([(x.float() - self.values.get(x, 0)).flatten() for x in group])
            for name, group in self.groups().items()
            if group
        }

    @torch.no_grad()
    def restore(self) -> None:
        for part, attributes, buffers in self.attributes:
            vars(part).update(attributes)
            part._buffers.update(buffers)
        for x in (x for group in self.groups().values() for x in group):
            x.copy_(self.values[x]) if x in self.values else x.zero_()  # as the optimiser starts
        self.optimizer.zero_grad()


def checked_replay(
    step: Step, model: nn.Module, optimizer: torch.optim.Optimizer, trials: Sequence[Arguments]
) -> Step:
    """The recorded step, if it does what `step` does on each of the `trials` in turn.

    The trials must differ in every argument. Model and optimiser are left as they were.
    """
    start = Snapshot(model, optimizer)
    try:
        try:
            replay = record(step, trials[0])
            start.restore()
            for number, given in enumerate(trials):
                _compare(step, replay, given, number, Snapshot(model, optimizer))
        except NotReplayable:
            raise
        except Exception as error:  # CUDA reports a failed capture in many ways
            raise NotReplayable(f"it could not be recorded ({first_line(error)})") from error
    finally:
        start.restore()
    return replay


def _compare(step: Step, replay: Step, given: Arguments, seed: int, before: Snapshot) -> None:
    def outcome(function: Step) -> dict[str, Tensor]:
        before.restore()
        torch.manual_seed(seed)
        return {name: x.float() for name, x in function(*given).items()} | before.changes()

    replayed, first, second = outcome(replay), outcome(step), outcome(step)
    for name, due in first.items():
        size, noise = float(due.norm()), float((second[name] - due).norm())
        gap = float((replayed[name] - due).norm())
        if not gap <= min(max(_LEAST * size, 4 * noise), _MOST * size) + 1e-12:
            raise NotReplayable(f"a replayed step differs from an ordinary one in the {name}")
