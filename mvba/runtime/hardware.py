"""Chooses the device, the precision and how processes find each other."""

import ctypes
import logging
import platform
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.profilers import PassThroughProfiler

from datamodules.options import DataOptions
from datamodules.utils.cores import usable_cores
from datamodules.utils.errors import require
from mvba.config.options import TrainerOptions
from mvba.runtime.launcher import launch
from probing.device import float32_precision, pick_device

# The names of two settings of glibc's allocator.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_SHARED_MEMORY = Path("/dev/shm")


def has_fast_bf16(device: str) -> bool:
    """Returns whether the hardware computes in bf16 itself.

    Emulated bf16 is several times slower than fp32.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def trainer_arguments(options: TrainerOptions, may_skip_weights: bool = False) -> dict[str, Any]:
    """Returns Lightning's arguments for the hardware that `options` ask for.

    DDP must be told if a step may give some weights no gradient, as a user's class may.
    """
    ddp = "ddp_find_unused_parameters_true" if may_skip_weights else "ddp"
    device = pick_device(options.accelerator, "trainer.accelerator")
    available = {"cuda": torch.cuda.device_count(), "mps": 1}.get(device, options.devices)
    require(
        options.devices <= available,
        f"trainer.devices is {options.devices}, but this machine has {available} ({device})",
    )
    bf16 = options.precision == "bf16" or (options.precision == "auto" and has_fast_bf16(device))
    return {
        "accelerator": device,
        "devices": options.devices,
        "num_nodes": options.num_nodes,
        "strategy": ddp if options.processes > 1 else "auto",
        "precision": "bf16-mixed" if bf16 else "32-true",
        "benchmark": device == "cuda",
    }


class NoProfiler(PassThroughProfiler):
    """Lightning's default builds a context for each hook of each callback, 60 times a step."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


def loader_workers(options: TrainerOptions, data: DataOptions) -> int:
    """Returns how many loader processes each GPU gets. A study sets a cell's share as `threads`.

    Workers hand their batches over in shared memory, of which Docker gives only 64 MB.
    """
    has_own_cores = launch().by == "srun"  # which binds each task
    cores = options.threads or usable_cores() // (1 if has_own_cores else options.devices)
    workers = max(0, min(8, cores - 1))
    if not _SHARED_MEMORY.is_dir():
        return workers

    batch_bytes = 4 * data.batch_size * data.image_size**2 / options.num_nodes  # colours and mask
    batches_in_flight = 4  # two are prefetched, by the training and the validation loader
    room = shutil.disk_usage(_SHARED_MEMORY).free // (batches_in_flight * batch_bytes)
    return min(workers, int(room))


def cluster(options: TrainerOptions) -> ClusterEnvironment:
    """Returns how the processes find each other. It raises if their number is not as configured."""
    by, _, tasks = launch()
    if by == "lightning":
        return LightningEnvironment()
    require(
        tasks == options.processes,
        f"{tasks} processes were started, but trainer.devices x num_nodes is {options.processes}",
    )
    # Lightning's own requeue keeps its own checkpoints; ours is in the job script.
    return SLURMEnvironment(auto_requeue=False) if by == "srun" else TorchElasticEnvironment()


@contextmanager
def tuned_process(threads: int | None = None, tf32: bool = False) -> Iterator[None]:
    """Sets torch up for speed, and quietens Lightning.

    Lightning's tips are about options that our config does not expose. A program that calls
    `mvba.train` gets its own settings back afterwards.
    """
    loggers = [logging.getLogger(f"lightning{end}") for end in ("", ".pytorch", ".fabric")]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", "Grad strides do not match")
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if tf32:
            stack.enter_context(float32_precision("tf32"))
        cudnn = torch.backends.cudnn
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)  # a Trainer sets it
        torch.set_flush_denormal(True)  # empty slots give denormals, which are slow on many CPUs
        stack.callback(torch.set_flush_denormal, False)
        if platform.libc_ver()[0] == "glibc":
            # Keep freed memory: else every step maps its large tensors anew, page by page.
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
            libc.mallopt(_M_MMAP_MAX, 0)
        yield
