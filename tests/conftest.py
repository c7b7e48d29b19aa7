import os
import socket
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

DEAF = socket.socket()  # ours, and it never listens
DEAF.bind(("127.0.0.1", 0))
DEAF_PORT = DEAF.getsockname()[1]

# Set before anything imports these libraries: no test may reach a hub or a W&B account.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_"))]:
    del os.environ[name]
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_BASE_URL": f"http://127.0.0.1:{DEAF_PORT}"}

from tests.processes import Forked, start_forkserver  # noqa: E402
from tests.support import ROOT, SHARED, TINY, InProcess  # noqa: E402


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *words):
        """One line that holds all these words, and a failing status."""
        assert self.status != 0
        assert len(self.err.strip().splitlines()) == 1, self.err
        for word in words:
            assert str(word) in self.err
        return self


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MVBA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:  # or the next test's file of that name would not load
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Rendering a report's figures takes half of a tiny run's time.

    So they are built and then left blank, except in the tests that are marked `rendered`.
    """
    if not request.node.get_closest_marker("rendered"):
        from mvba.report import page, probe
        from mvba.study import results

        for module in (page, probe, results):
            monkeypatch.setattr(module, "figure_bytes", lambda figure, kind: b"")


@pytest.fixture
def cli(capsys):
    """The `mvba` command, in this process to save its start-up time."""
    from mvba.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def forkserver():
    start_forkserver()


@pytest.fixture
def spawn(forkserver):
    """The `mvba` command as a process. Those still alive when the test ends are killed."""
    started = []

    def start(*arguments, env=None):
        started.append(Forked(arguments, env))
        return started[-1]

    yield start
    for process in started:
        process.kill_group()
        process.communicate()


@pytest.fixture
def forked_cells(forkserver, monkeypatch):
    """A study's cells are processes of their own, but need not import torch."""
    monkeypatch.setattr("mvba.study.launch.Popen", Forked.as_cell)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished tiny run. Copy it before changing it."""
    from mvba.cli import main

    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *TINY, "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the MVBA authors' published data is not in ../shared/data")
    return SHARED / "data"


def unpacked(path, folder) -> Path:
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder / path.name.partition(".")[0]


@pytest.fixture(scope="session")
def published(shared_data, tmp_path_factory) -> Path:
    return unpacked(shared_data / "simple_objects.tar.xz", tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The folder of a two-block ViT, saved as transformers saves it."""
    import torch
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    folder = tmp_path_factory.mktemp("models") / "tiny-vit"
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = ViTConfig(
        num_hidden_layers=2, image_size=48, patch_size=8, initializer_range=0.2, **sizes
    )
    ViTModel(config).save_pretrained(folder)
    ViTImageProcessor(image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.6, 0.7]).save_pretrained(folder)
    return folder


class Crash(BaseException):
    pass


@pytest.fixture
def crash_at(cli, monkeypatch):
    """Trains `run`, and breaks off without saving after that step."""
    from mvba.callbacks.checkpoints import Checkpointer

    def train(step, *options, base=TINY):
        on_step = Checkpointer.after_step

        def crashing(self, trainer, is_last):
            on_step(self, trainer, is_last)
            if trainer.global_step == step:
                raise Crash

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(Checkpointer, "after_step", crashing)
            cli("train", *base, "--out", "run", *options)

    return train


@pytest.fixture(scope="session")
def coco_sample(shared_data, tmp_path_factory) -> Path:
    return unpacked(shared_data / "coco_sample.tar", tmp_path_factory.mktemp("coco"))


@pytest.fixture
def cells_in_process(monkeypatch):
    """A study's cells run in this process, which saves the start of one for each."""
    monkeypatch.setattr("mvba.study.launch.Popen", InProcess)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A stand-in for W&B, to which this process and those that it starts are logged in."""
    import wandb

    from tests.wandb_server import WandbServer

    stand_in = WandbServer()
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    variables = {
        "HOME": str(tmp_path),
        "NO_PROXY": "127.0.0.1",
        "WANDB_BASE_URL": stand_in.url,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.05",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wandb.teardown()
    yield stand_in
    stand_in.answering.set()
    stand_in.storing.set()
    wandb.teardown()
    stand_in.stop()
    assert not stand_in.unknown
