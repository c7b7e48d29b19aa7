"""Training on one GPU, with the whole step replayed as a CUDA graph.

A step is some 1,500 small kernels, and launching them one by one takes far longer than they run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import callbacks as stock

from mvba.batch import ImageBatch, as_batch
from mvba.console import note, warn
from mvba.models.base import has
from mvba.module import MVBAModule, StepShare, losses_of
from mvba.module_arguments import Built
from mvba.optim import Optimizer, clip_gradients
from mvba.training.replay import NotReplayable, Step, Tensors, checked_replay

# Lightning's own callbacks that neither read gradients nor change how the model runs.
_HARMLESS = (stock.EarlyStopping, stock.ModelCheckpoint, stock.LearningRateMonitor, stock.Timer)
_RATES = ("adam_rate", "muon_rate")
_TRIALS = ((1000, 0.1), (100, 0.05), (1, 0.025))  # a step's number, and a share of the peak rates


def obstacle(built: Built, custom_callbacks: Sequence[Any]) -> str | None:
    """Says why a step cannot be replayed, if there is a reason.

    A replay runs no Python, so a user's code that counts or branches would silently freeze.
    """
    trainer = built.config.trainer
    if trainer.processes * trainer.accumulate > 1:
        return "a step is shared among devices or passes"
    if built.config.optimizer.name == "auto" and has(built.predictor, "configure_optimizers"):
        return "the model has an optimiser of its own"

    kinds = [spec.kind for spec in built.predictor.custom_classes.values()]
    for kind in [*kinds, *map(type, custom_callbacks)]:
        if not (getattr(kind, "replayable", False) or kind in _HARMLESS):
            return f"{kind.__name__} does not set `replayable = True`"
    return None


def whole_step(model: Any, optimizer: Optimizer, bf16: bool, arguments: Tensors) -> Tensors:
    """Computes the loss and its gradients, clips them and updates the weights."""
    device = arguments["step"].device
    for_model = {name: value for name, value in arguments.items() if name not in _RATES}
    optimizer.zero_grad()
    # A graph would go on using the casts of the weights that autocast keeps.
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
        losses = losses_of(model.loss, for_model)
    with torch.autocast(device.type, enabled=False):
        losses["loss"].backward()
        losses["grad_norm"] = clip_gradients(optimizer, optimizer.options.clip)
        optimizer.update(*(arguments[name] for name in _RATES))
    return {name: loss.detach() for name, loss in losses.items()}


class GraphedModule(MVBAModule):
    """Does all of a step in `training_step`, and leaves Lightning only to count it.

    If the graph fails its check before the first step, this is an ordinary `MVBAModule`.
    """

    replay: Step | None = None
    _is_checked = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        (optimizer,) = self.trainer.optimizers
        assert isinstance(optimizer, Optimizer)
        step = partial(whole_step, self.model, optimizer, self.trainer.precision == "bf16-mixed")
        try:
            self.replay = checked_replay(step, self.model, optimizer, self._trials(as_batch(batch)))
        except NotReplayable as reason:
            warn(f"training without the CUDA graph, which is slower: {reason}")

    def teardown(self, stage: str) -> None:
        """Frees the graph now. If it were collected during a later capture, that would break."""
        self.replay = None
        super().teardown(stage)

    def _trials(self, batch: ImageBatch) -> list[Tensors]:
        """Returns the arguments of trial steps.

        Each has other scenes, noise, step and learning rates, so that a frozen one would show.
        """
        options = self.config.optimizer
        trials = []
        for turns, (step, rate_share) in enumerate(_TRIALS):
            arguments = self.loss_arguments(batch, StepShare(step))
            for name in batch.features or ["images"]:
                inputs = arguments[name]
                arguments[name] = torch.empty_like(inputs).copy_(inputs.roll(turns, -1))
            adam_rate = rate_share * options.lr
            trials.append(
                arguments | self._as_tensors([adam_rate, adam_rate * options.muon_factor])
            )
        return trials

    def _as_tensors(self, rates: list[float]) -> Tensors:
        tensors = [torch.full((), rate, device=self.device) for rate in rates]
        return dict(zip(_RATES, tensors, strict=True))

    def compute_losses(self, arguments: Tensors) -> Tensors:
        if self.replay is None:
            return super().compute_losses(arguments)
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        return self.replay(arguments | self._as_tensors(rates))

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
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
    """Says whether this kind of device can replay a CUDA graph."""
    return device == "cuda"


def module_for(
    built: Built, device: str, custom_callbacks: Sequence[Any], quiet: bool = False
) -> MVBAModule:
    """Returns the LightningModule for a run, which replays a CUDA graph where it can."""
    trainer = built.config.trainer
    if not (has_graphs(device) and trainer.cuda_graph) or trainer.compile:
        return MVBAModule(built)
    if reason := obstacle(built, custom_callbacks):
        if not quiet:
            note(f"no CUDA graph, since {reason}; --trainer.compile true may be faster")
        return MVBAModule(built)
    return GraphedModule(built)
