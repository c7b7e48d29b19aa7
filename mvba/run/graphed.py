"""Training on one GPU, with the whole step recorded once as a CUDA graph.

A step is some 2,000 small kernels, and launching them one by one takes far longer than they run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mvba.config.options import Config
from mvba.model.layers import full_precision
from mvba.model.network import MVBA
from mvba.model.objective import objective
from mvba.model.options import STAGES
from mvba.module import Built, MVBAModule
from mvba.optimizer import Optimizer

WARM_UP = 3  # ordinary calls, in which cuDNN picks its kernels and the optimiser makes its state


def can_replay(config: Config, device: str) -> bool:
    """A replay runs no Python, so a user's stage that counts or branches would silently freeze."""
    trainer = config.trainer
    is_whole = trainer.devices * trainer.num_nodes * trainer.accumulate == 1
    is_ours = not any(getattr(config.model, name).class_path for name in STAGES)
    return device == "cuda" and trainer.cuda_graph and not trainer.compile and is_whole and is_ours


class Replay:
    """Stands in for a function of CUDA tensors. Their shapes must stay the same in every call."""

    def __init__(self, function: Callable[..., dict[str, Tensor]]) -> None:
        self._function, self._calls = function, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *given: Tensor | None) -> dict[str, Tensor]:
        self._calls += 1
        if self._calls <= WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*given)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == WARM_UP + 1:
            self._inputs = [None if x is None else x.clone() for x in given]
            # thread_local, since the loader's thread pins memory meanwhile.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._result = self._function(*self._inputs)
        for kept, new in zip(self._inputs, given, strict=True):
            if kept is not None and new is not None:
                kept.copy_(new)
        self._graph.replay()
        return {name: value.clone() for name, value in self._result.items()}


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
    loss = objective(model, inputs, jitter, ramp)
    with full_precision(inputs):
        loss["loss"].backward()
        if optimizer.options.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), optimizer.options.clip)
        optimizer.update(*rates)
    return {name: value.detach() for name, value in loss.items()}


class GraphedModule(MVBAModule):
    """Does all of a step in `training_step`, and leaves Lightning only to count it."""

    def on_train_start(self) -> None:
        super().on_train_start()
        self._optimizer = self.trainer.optimizers[0]
        self._replay = Replay(partial(whole_step, self.model, self._optimizer))

    def step_on(self, inputs: Tensor, jitter: Tensor | None, ramp: Tensor) -> dict[str, Tensor]:
        rates = [ramp.new_full((), group["lr"]) for group in self._optimizer.param_groups]
        return self._replay(inputs, jitter, ramp, *rates)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        pass

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer_closure()


def module_for(built: Built, device: str, own_callbacks: list[Any]) -> MVBAModule:
    is_replayed = can_replay(built.config, device) and not own_callbacks
    return (GraphedModule if is_replayed else MVBAModule)(built)
