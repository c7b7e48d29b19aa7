"""The CUDA graph's logic, with stand-ins for the recording. test_gpu.py checks a real one."""

from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping

import mvba
from mvba.building.build import build_predictor
from mvba.config.resolving import resolve
from mvba.module_arguments import Built
from mvba.training import graphed, replay
from tests.support import LEVEL, TINY, assert_same_course, assert_same_run

RUN = ["train", *TINY, *LEVEL, "--optimizer.clip=0.5", "--model.attention.init_args.dropout=0.2"]
RUN += ["--optimizer.weight_decay=0.1"]


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    from mvba.cli import main

    folder = tmp_path_factory.mktemp("ordinary") / "run"
    assert main([*RUN, "--trainer.max_steps=12", f"--out={folder}"]) == 0
    return folder


@pytest.fixture
def train_with(cli, monkeypatch):
    """Six steps and six more, recorded by `wrap`. As on a GPU, recording changes the model."""

    def train(wrap, *options):
        def record(step, example):
            step(example)
            return wrap(step, example)

        monkeypatch.setattr(graphed, "has_graphs", lambda _: True)
        monkeypatch.setattr(replay, "record", record)
        first = cli(*RUN, *options, "--trainer.max_steps=6", "--out=run").ok()
        return first.err, cli("train", "--resume=run", "--trainer.max_steps=12").ok().err

    return train


@pytest.mark.slow
def test_a_true_replay_is_used_and_equals_lightnings_step(train_with, ordinary):
    calls = []
    said = train_with(lambda step, _: lambda *given: calls.append(1) or step(*given))
    assert said == ("", "") and len(calls) == 2 * (3 + 6)
    assert_same_course(ordinary, "run", tolerance=1e-4)


def fails_to_capture(step, example):
    raise RuntimeError("operation not permitted when stream is capturing\nand more lines")


def fails_to_launch(step, example):
    return lambda *_: 1 / 0


def freezes(name):
    return lambda step, example: lambda given: step(given | {name: example[name]})


def freezes_noise(step, example):
    return lambda given: torch.manual_seed(0) and step(given)


def forgets_the_update(step, example):
    still = {"adam_rate": torch.zeros(()), "muon_rate": torch.zeros(())}
    return lambda given: step(given | still)


def gives_nan(step, example):
    return lambda given: step(given | {"images": given["images"] * torch.nan})


def keeps_a_stale_weight(step, example):
    """As autocast's cache would: one layer computes with the weight that it had when recorded."""
    layer = step.args[0].decoder.colour
    stale = layer.weight.detach().clone()

    def use_stale(_layer, inputs, output):
        return output + inputs[0] @ (stale - layer.weight.detach()).T

    def replayed(given):
        with layer.register_forward_hook(use_stale):
            return step(given)

    return replayed


FAULTS = [fails_to_capture, fails_to_launch, freezes_noise, forgets_the_update, gives_nan]
FAULTS += [keeps_a_stale_weight]
ARGUMENTS = ["images", "random_numbers", "step", "adam_rate", "muon_rate"]
FROZEN = [pytest.param(freezes(name), id=name) for name in ARGUMENTS]


@pytest.mark.parametrize("fault", [*FAULTS, *FROZEN])
@pytest.mark.slow
def test_a_faulty_replay_leaves_no_trace(fault, train_with, ordinary):
    cause = "could not be recorded" if fault in (fails_to_capture, fails_to_launch) else "differs"
    for said in train_with(fault):
        assert said.count("\n") == 1 and "without the CUDA graph" in said and cause in said
    a, b = (torch.load(Path(r, "checkpoints/last.ckpt"))["state_dict"] for r in (ordinary, "run"))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.slow
def test_a_stage_that_counts_in_python_is_caught_and_its_count_put_back(train_with, cli):
    Path("idea.py").write_text(
        "import torch\nclass Annealed(torch.nn.Module):\n    replayable = True\n"
        "    def __init__(self):\n        super().__init__()\n        self.calls = 0\n"
        "    def forward(self, rendering):\n        self.calls += self.training\n"
        "        return self.calls * rendering.slots.square().mean()\n"
    )

    def record(step, example):
        stage = step.args[0].loss_term
        recorded = stage.calls
        return lambda *given: setattr(stage, "calls", recorded) or step(*given)

    own = "--model.loss=idea.py:Annealed"
    assert "differs" in train_with(record, own)[0]
    cli(*RUN, own, "--trainer.cuda_graph=false", "--trainer.max_steps=6", "--out=plain").ok()
    cli("train", "--resume=plain", "--trainer.max_steps=12").ok()
    assert_same_run("plain", "run")


class Stage(torch.nn.Module):
    def forward(self, x, alpha):
        return x * alpha


class FitStage(Stage):
    replayable = True


@pytest.mark.parametrize(
    ("settings", "callbacks", "is_replayed", "words"),
    [
        ({}, [], True, ""),
        ({"model.enhancement.class_path": f"{__file__}:FitStage"}, [], True, ""),
        ({}, [EarlyStopping("val/loss")], True, ""),
        ({"trainer.cuda_graph": False}, [], False, ""),
        ({"trainer.compile": True}, [], False, ""),
        ({"trainer.accumulate": 2}, [], False, "shared among devices or passes"),
        ({"trainer.devices": 2}, [], False, "shared among devices or passes"),
        ({"model.enhancement.class_path": f"{__file__}:Stage"}, [], False, "Stage does not set"),
        ({}, [Callback()], False, "Callback does not set"),
    ],
)
def test_when_a_step_is_replayed(settings, callbacks, is_replayed, words, capsys):
    config = resolve(settings)
    built = Built(config, build_predictor(config))
    assert type(graphed.module_for(built, "cpu", callbacks)) is mvba.MVBAModule
    on_gpu = graphed.module_for(built, "cuda", callbacks)
    assert type(on_gpu) is (graphed.GraphedModule if is_replayed else mvba.MVBAModule)
    said = capsys.readouterr().out
    if words:
        assert said.startswith("note: no CUDA graph, since") and words in said
    else:
        assert said == ""
