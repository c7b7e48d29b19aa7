"""Chooses the device, the precision and how processes find each other."""

import ctypes
import os
import platform
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from datamodules.errors import require
from mvba.config import TrainerOptions
from probing.device import pick_device


def has_fast_bf16(device: str) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def trainer_arguments(options: TrainerOptions) -> dict[str, Any]:
    """Lightning's arguments for the hardware that `options` ask for."""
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
        "strategy": "ddp" if options.devices * options.num_nodes > 1 else "auto",
        "precision": "bf16-mixed" if bf16 else "32-true",
        "benchmark": device == "cuda",
    }


def cluster(options: TrainerOptions) -> ClusterEnvironment:
    tasks, wanted = (
        int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)),
        options.devices * options.num_nodes,
    )
    if TorchElasticEnvironment.detect():
        tasks, environment = int(os.environ["WORLD_SIZE"]), TorchElasticEnvironment()
    elif tasks > 1:
        # Lightning's own requeue keeps its own checkpoints; ours is in the job script.
        environment = SLURMEnvironment(auto_requeue=False)  # type: ignore[assignment]
    else:
        return LightningEnvironment()
    require(
        tasks == wanted,
        f"{tasks} processes were started, but trainer.devices x num_nodes is {wanted}",
    )
    return environment


def tune_process(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # empty slots give denormals, which are slow on many CPUs
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory: else every step maps its large tensors anew, page by page.
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)
