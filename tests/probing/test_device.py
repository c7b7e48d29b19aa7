from types import SimpleNamespace

import pytest
import torch

from datamodules import InputError
from probing.device import pick_device


def test_a_gpu_that_is_too_old_for_this_torch_is_named(monkeypatch):
    gpu = SimpleNamespace(name="Tesla V100", major=7, minor=0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    with pytest.raises(InputError, match=r"Tesla V100 has compute capability 7\.0.*needs 7\.5"):
        pick_device()
    assert pick_device("cpu") == "cpu"

    gpu.minor = 5
    assert pick_device() == "cuda"
