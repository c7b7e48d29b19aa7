"""The config of a training run, section by section."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, Literal, TypeVar, get_type_hints

from datamodules.options import OF_FILES, DataOptions
from datamodules.utils.errors import InputError, require
from mvba.config.architectures import check_architecture
from mvba.config.model_options import DEFAULT_ARCHITECTURE, ModelOptions, is_model_argument
from mvba.dotted import Settings, flatten
from mvba.postprocess.options import PostprocessOptions, named

T = TypeVar("T")
ARCHITECTURE = "model.architecture.class_path"
INIT_ARGS = "model.architecture.init_args"
DATASET = "data.dataset.class_path"


@dataclass
class OptimizerOptions:
    """The optimiser and its schedule.

    Args:
        name: muon uses Muon for weight matrices and Adam for the rest. auto takes the model's own
            `configure_optimizers` if it has one, and else muon.
        lr: Adam's peak learning rate.
        muon_factor: Muon's learning rate, as a multiple of lr.
        beta2: Adam's second beta.
        weight_decay: Decoupled weight decay, for adamw and muon; null for 0.01 under adamw, else 0.
        warmup_steps: Steps over which the learning rate rises from 0.
        schedule: After the warm-up, linear stays level and then falls in a line. cosine falls
            along half a cosine, over all the remaining steps.
        decay: The last share of the run, over which a linear schedule falls to 0; 0 for none.
        clip: Largest gradient norm; 0 for no limit.
        half_life: Steps over which the learning rate halves, again and again; 0 for never.
        half_life_from: The step at which that begins.
    """

    name: Literal["auto", "muon", "adam", "adamw"] = "auto"
    lr: float = 4e-3
    muon_factor: float = 5.0
    beta2: float = 0.99
    weight_decay: float | None = None
    warmup_steps: int = 50
    schedule: Literal["linear", "cosine"] = "linear"
    decay: float = 0.6
    clip: float = 1.0
    half_life: int = 0
    half_life_from: int = 0

    def __post_init__(self) -> None:
        for name in ("lr", "muon_factor"):
            require(0 < getattr(self, name) < float("inf"), f"optimizer.{name} must be above 0")
        for name in ("warmup_steps", "clip", "half_life", "half_life_from"):
            require(getattr(self, name) >= 0, f"optimizer.{name} cannot be negative")
        require(0 <= self.beta2 < 1, "optimizer.beta2 must be at least 0 and below 1")
        require(0 <= self.decay <= 1, "optimizer.decay must be from 0 to 1")
        require(0 <= (self.weight_decay or 0) <= 10, "optimizer.weight_decay must be from 0 to 10")


@dataclass
class TrainerOptions:
    """How long and where to train.

    Args:
        max_steps: Optimiser steps in the whole run.
        init_from: Start from the weights of this run folder, checkpoint or W&B run. Its model and
            image size are taken too, unless you give others.
        accumulate: Split each batch into this many passes, to save memory.
        checkpoint_every: Steps between checkpoints.
        checkpoint_minutes: Also save when this long has passed since the last checkpoint.
        keep_every: Steps between checkpoints that are kept, as step-N.ckpt; 0 for none.
        validate_every: Steps between validations.
        val_loss: val/loss is the model's training loss on the validation scenes, or else only the
            squared error of what it reconstructs.
        evaluate_on: The split that the last checkpoint is scored on. Use val while you tune, so
            that no test score can guide a choice.
        log_every: Steps between rows of metrics.csv.
        probe_every: Steps between measurements of binding in each stage; 0 for none.
        accelerator: auto takes CUDA, else MPS, else the CPU.
        devices: Devices on each node; more than one trains with DDP.
        num_nodes: Machines.
        precision: auto takes bf16 where the hardware has it. tf32 is fp32 with a GPU's faster,
            rounded matrix products.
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
    keep_every: int = 0
    validate_every: int = 500
    val_loss: Literal["training", "error"] = "training"
    evaluate_on: Literal["test", "val"] = "test"
    log_every: int = 25
    probe_every: int = 0
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    threads: int | None = None
    compile: bool = False
    cuda_graph: bool = True
    callbacks: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("keep_every", "probe_every"):
                require(value >= 0, f"trainer.{name} cannot be negative")
            elif type(value) in (int, float):
                require(value > 0, f"trainer.{name} must be above 0")

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes


@dataclass
class WandbOptions:
    """Weights & Biases. What is null here is left to the WANDB_* variables.

    Args:
        mode: auto is WANDB_MODE if set, else online when logged in, else offline.
        project: Project; mvba unless WANDB_PROJECT is set.
        entity: User or team.
        group: Group of runs.
        name: Name of the run; the run folder's unless WANDB_NAME is set.
        arm: What runs are grouped by, in W&B's config; null for the name of the model. A study
            sets it.
        tags: Tags of the run.
        artifacts: Upload the last and best checkpoints, every `trainer.checkpoint_minutes` and when
            training stops, so that `wandb://ENTITY/PROJECT/RUN` can resume or load the run.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    arm: str | None = None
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
    postprocess: PostprocessOptions = field(default_factory=PostprocessOptions)
    wandb: WandbOptions = field(default_factory=WandbOptions)

    def __post_init__(self) -> None:
        parts = self.trainer.processes * self.trainer.accumulate
        require(self.seed >= 0, "seed cannot be negative")
        require(
            self.data.batch_size % parts == 0,
            f"data.batch_size ({self.data.batch_size}) must be a multiple of trainer.devices x "
            f"num_nodes x accumulate ({parts})",
        )
        check_architecture(self.model)


def as_dict(options: Any) -> dict[str, Any]:
    """Returns a config or a section as files hold it, with a key for each argument of the model."""
    values = asdict(options)
    model = values if isinstance(options, ModelOptions) else values.get("model")
    if model:
        model |= model.pop("arguments")
    return values


def from_dict(kind: type[T], values: Mapping[str, Any]) -> T:
    """Builds a config from nested values, as the inverse of `as_dict`."""
    hints = get_type_hints(kind)
    arguments: dict[str, Any] = {}
    for key, value in values.items():
        if kind is ModelOptions and is_model_argument(f"model.{key}"):
            arguments.setdefault("arguments", {})[key] = value
        elif key in hints:
            arguments[key] = from_dict(hints[key], value) if is_dataclass(hints[key]) else value
        else:
            raise InputError(f"unknown option {key!r}")
    return kind(**arguments)


def config_from(stored: Mapping[str, Any]) -> Config:
    """Returns the config that a checkpoint or an evaluation holds."""
    return from_dict(Config, stored)


def merged(*layers: Settings) -> Settings:
    """Merges layers of settings, of which later ones win.

    A class's arguments add up, until a layer names another class.

    A root and a Dataset take each other's place.
    """
    settings: Settings = {}
    for layer in layers:
        if "postprocess" in layer:
            settings |= named(layer["postprocess"], settings)

        if layer.get("data.root") and settings.get(DATASET):
            settings |= {DATASET: None, "data.dataset.init_args": {}}
        if layer.get(DATASET) and settings.get("data.root"):
            settings |= {
                f"data.{name}": getattr(DataOptions(), name) for name in ("root", *OF_FILES)
            }
        for key in (key for key in layer if key.endswith(".class_path")):
            usual = DEFAULT_ARCHITECTURE if key == ARCHITECTURE else None
            if layer[key] != settings.get(key, usual):
                settings.pop(key.replace(".class_path", ".init_args"), None)
                if key == ARCHITECTURE:
                    settings = {k: x for k, x in settings.items() if not is_model_argument(k)}

        for key, value in layer.items():
            if key.endswith(".init_args"):
                settings[key] = settings.get(key, {}) | value
            elif key != "postprocess":
                settings[key] = value
    return settings


def settings_of(config: Any) -> Settings:
    """Returns a config's values by their dotted keys."""
    return dict(flatten(as_dict(config)))
