"""The config of a training run, section by section."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, Literal, TypeVar, get_type_hints

from datamodules.options import DataOptions
from datamodules.support.errors import InputError, require
from mvba.model.options import ModelOptions, Recipe, choose_parts

T = TypeVar("T")
Settings = dict[str, Any]
"""Dotted keys and checked values: one layer of a config."""
_BEFORE: Settings = {"experimental.retries": 0, "experimental.colour_noise": 0.0}
KEPT_KEYS = ("data.rules", *_BEFORE)
"""Their defaults have changed. The command that began a run or study goes on with its values."""


@dataclass
class OptimizerOptions:
    """The optimiser and its schedule.

    Args:
        name: muon uses Muon for weight matrices and Adam for the rest.
        lr: Adam's peak learning rate.
        muon_factor: Muon's learning rate, as a multiple of lr.
        beta2: Adam's second beta.
        warmup_steps: Steps over which the rate rises from 0.
        decay: The last share of the run, over which the rate falls to 0; 0 for a level rate.
        clip: Largest gradient norm; 0 for no limit.
    """

    name: Literal["muon", "adam"] = "muon"
    lr: float = 4e-3
    muon_factor: float = 5.0
    beta2: float = 0.99
    warmup_steps: int = 50
    decay: float = 0.6
    clip: float = 1.0

    def __post_init__(self) -> None:
        for name in ("lr", "muon_factor"):
            require(0 < getattr(self, name) < float("inf"), f"optimizer.{name} must be above 0")
        for name in ("warmup_steps", "clip"):
            require(getattr(self, name) >= 0, f"optimizer.{name} cannot be negative")
        require(0 <= self.beta2 < 1, "optimizer.beta2 must be at least 0 and below 1")
        require(0 <= self.decay <= 1, "optimizer.decay must be from 0 to 1")


@dataclass
class TrainerOptions:
    """How long and where to train.

    Args:
        max_steps: Optimiser steps in the whole run.
        init_from: Start from the weights of this run folder or checkpoint.
        accumulate: Split each batch into this many passes, to save memory.
        checkpoint_every: Steps between checkpoints.
        checkpoint_minutes: Also save when this long has passed since the last checkpoint.
        validate_every: Steps between validations.
        log_every: Steps between rows of metrics.csv.
        probe_every: Steps between measurements of binding in each stage; 0 for none.
        accelerator: auto takes CUDA, else MPS, else the CPU.
        devices: Devices on each node; more than one trains with DDP.
        num_nodes: Machines.
        precision: auto takes bf16 where the hardware has it.
        threads: CPU threads for each process; null leaves it to torch.
        cuda_graph: On one GPU, record a step once, check it and replay it. It is not used with
            compile, accumulate, or a class of your own that is not `replayable`.
        compile: Use torch.compile, which takes minutes to start.
        callbacks: Further Lightning callbacks: a list of classes, each alone or as `class_path`
            with `init_args`.
    """

    max_steps: int = 2000
    init_from: str | None = None
    accumulate: int = 1
    checkpoint_every: int = 250
    checkpoint_minutes: float = 10.0
    validate_every: int = 500
    log_every: int = 25
    probe_every: int = 0
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: int | None = None
    compile: bool = False
    cuda_graph: bool = True
    callbacks: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and name != "probe_every":
                require(value > 0, f"trainer.{name} must be above 0")
        require(self.probe_every >= 0, "trainer.probe_every cannot be negative")


@dataclass
class WandbOptions:
    """Weights & Biases. What is null here is left to the WANDB_* variables.

    Args:
        mode: auto is WANDB_MODE if set, else online when logged in, else offline.
        project: Project; mvba unless WANDB_PROJECT is set.
        entity: User or team.
        group: Group of runs.
        name: Name of the run; the run folder's unless WANDB_NAME is set.
        tags: Tags of the run.
        artifacts: Upload the last and best checkpoints when training ends.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    artifacts: bool = False


@dataclass
class Config:
    """A training run.

    Args:
        seed: Seed of the initial weights, the order of the scenes and all noise.
    """

    seed: int = 0
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    optimizer: OptimizerOptions = field(default_factory=OptimizerOptions)
    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    wandb: WandbOptions = field(default_factory=WandbOptions)
    experimental: Recipe = field(default_factory=Recipe)

    def __post_init__(self) -> None:
        trainer, recipe = self.trainer, self.experimental
        parts = trainer.devices * trainer.num_nodes * trainer.accumulate
        require(self.seed >= 0, "seed cannot be negative")
        require(
            self.data.batch_size % parts == 0,
            f"data.batch_size ({self.data.batch_size}) must be a multiple of trainer.devices x "
            f"num_nodes x accumulate ({parts})",
        )
        taken = {
            key for part in choose_parts(self.model, recipe).values() for key in part.init_args
        }
        require(
            "heads" not in taken or self.model.slot_dim % recipe.heads == 0,
            f"model.slot_dim must be a multiple of experimental.heads ({recipe.heads})",
        )
        require(
            "stride" not in taken or self.data.image_size % recipe.stride == 0,
            f"data.image_size must be a multiple of experimental.stride ({recipe.stride})",
        )


def from_dict(kind: type[T], values: Mapping[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`."""
    hints = get_type_hints(kind)
    if unknown := [key for key in values if key not in hints]:
        raise InputError(f"unknown option {unknown[0]!r}")
    return kind(
        **{
            key: from_dict(hints[key], value) if is_dataclass(hints[key]) else value
            for key, value in values.items()
        }
    )


def as_stored(settings: Settings) -> Settings:
    """A key that an earlier release did not store takes the value that gives its behaviour."""
    return {"data.rules": 1 if settings.get("data.root") else 2} | _BEFORE | settings


def config_from(stored: Mapping[str, Any]) -> Config:
    """Of a checkpoint or an evaluation."""
    return from_dict(Config, nested(as_stored(dict(flatten(stored)))))


def nested(*layers: Settings) -> dict[str, Any]:
    """The inverse of `flatten`. Later layers win."""
    found: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        *sections, name = key.split(".")
        node = found
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A mapping whose keys are the user's stays one value."""
    for key, value in values.items():
        is_whole = f"{prefix}{key}".lower().endswith(("init_args", "study.arms", "study.axes"))
        if isinstance(value, Mapping) and not is_whole:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_of(config: Any) -> Settings:
    return dict(flatten(asdict(config)))
