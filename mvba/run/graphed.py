"""Training on one GPU, with the whole step replayed as a CUDA graph.

A step is some 1,500 small kernels, and launching them one by one takes far longer than they run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import callbacks as stock
from torch import Tensor

from mvba.console import note, warn
from mvba.examples import as_examples
from mvba.model.clustered_attention import ClusteredSlotAttention
from mvba.model.layers import full_precision
from mvba.model.network import MVBA
from mvba.model.objective import objective
from mvba.module import Built, MVBAModule
from mvba.optimizer import Optimizer, clip_gradients
from mvba.run.replay import Arguments, NotReplayable, Step, checked_replay

_ONLOOKERS = (stock.EarlyStopping, stock.ModelCheckpoint, stock.LearningRateMonitor, stock.Timer)


def obstacle(built: Built, own_callbacks: Sequence[Any]) -> str | None:
    """A replay runs no Python, so a user's code that counts or branches would silently freeze."""
    trainer = built.config.trainer
    if trainer.devices * trainer.num_nodes * trainer.accumulate > 1:
        return "a step is shared among devices or passes"
    if built.model.is_taught or isinstance(built.model.slot_attention, ClusteredSlotAttention):
        return "this recipe clusters patches on the host"
    kinds = [maker.kind for maker in built.model.own_makers().values()]
    for kind in [*kinds, *map(type, own_callbacks)]:
        if not (getattr(kind, "replayable", False) or kind in _ONLOOKERS):
            return f"{kind.__name__} does not set `replayable = True`"
    return None


def whole_step(
    model: MVBA,
    optimizer: Optimizer,
    inputs: Tensor,
    jitter: Tensor | None,
    ramp: Tensor,
    *rates: Tensor,
) -> dict[str, Tensor]:
    """Loss, gradients, clipping and update. Returns the loss's figures."""
    optimizer.zero_grad()
    figures = objective(model, inputs, jitter, ramp)
    with full_precision(inputs):
        figures["loss"].backward()
        figures["grad_norm"] = clip_gradients(optimizer, optimizer.options.clip)
        optimizer.update(*rates)
    return {name: value.detach() for name, value in figures.items()}


class GraphedModule(MVBAModule):
    """Does all of a step in `training_step`, and leaves Lightning only to count it.

    If the graph fails its check before the first step, this is an ordinary `MVBAModule`.
    """

    replay: Step | None = None
    _is_checked = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._is_checked:
            return
        self._is_checked, (optimizer,) = True, self.trainer.optimizers
        assert isinstance(optimizer, Optimizer)
        trials = self._trials(self.inputs_of(as_examples(batch)))
        try:
            with self.trainer.precision_plugin.forward_context():
                step = partial(whole_step, self.model, optimizer)
                self.replay = checked_replay(step, self.model, optimizer, trials)
        except NotReplayable as reason:
            warn(f"training without the CUDA graph, which is slower: {reason}")

    def _trials(self, inputs: Tensor) -> list[Arguments]:
        """Each with other scenes, pixels, ramp and rates: any would show if it were frozen."""
        options, pixels, trials = self.config.optimizer, self.config.experimental.pixels, []
        for number, share in enumerate((0.1, 0.05, 0.025)):
            self._reseed("trial", number)
            jitter = torch.rand(len(inputs), pixels, device=self.device) if pixels else None
            values = 10 * share, share * options.lr, share * options.lr * options.muon_factor
            scenes = torch.empty_like(inputs).copy_(inputs.rot90(number, (2, 3)))
            trials.append([scenes, jitter, *(inputs.new_full((), x) for x in values)])
        return list(trials)

    def step_on(
        self, inputs: Tensor, jitter: Tensor | None, ramp: Tensor, lessons: Tensor | None
    ) -> dict[str, Tensor]:
        if self.replay is None:
            return super().step_on(inputs, jitter, ramp, lessons)
        rates = [ramp.new_full((), own["lr"]) for own in self.trainer.optimizers[0].param_groups]
        return self.replay(inputs, jitter, ramp, *rates)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.replay is None:
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if self.replay is None:
            optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        if self.replay is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        else:
            optimizer_closure()


def has_graphs(device: str) -> bool:
    return device == "cuda"


def module_for(
    built: Built, device: str, own_callbacks: Sequence[Any], quiet: bool = False
) -> MVBAModule:
    trainer = built.config.trainer
    if not (has_graphs(device) and trainer.cuda_graph) or trainer.compile:
        return MVBAModule(built)
    if reason := obstacle(built, own_callbacks):
        if not quiet:
            note(f"no CUDA graph, since {reason}; --trainer.compile true may be faster")
        return MVBAModule(built)
    return GraphedModule(built)
