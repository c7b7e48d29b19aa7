"""What of the graphed step can be checked without a GPU. test_gpu.py checks the replay itself."""

import pytest

from mvba.config.reading import build
from mvba.run import graphed
from tests.support import LEVEL, TINY, assert_same_course


def test_the_whole_step_equals_lightnings_across_a_resume(cli, monkeypatch):
    run = ["train", *TINY, *LEVEL, "--optimizer.clip=0.5"]
    cli(*run, "--trainer.max_steps=12", "--out=ordinary").ok()
    recorded = []
    monkeypatch.setattr(graphed, "can_replay", lambda *_: True)
    monkeypatch.setattr(graphed, "Replay", lambda step: recorded.append(step) or step)
    cli(*run, "--trainer.max_steps=6", "--out=whole").ok()
    cli("train", "--resume=whole", "--trainer.max_steps=12").ok()
    assert len(recorded) == 2
    assert_same_course("ordinary", "whole", tolerance=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        {"trainer.cuda_graph": False},
        {"trainer.compile": True},
        {"trainer.accumulate": 2},
        {"trainer.devices": 2},
        {"trainer.num_nodes": 2},
        {"model.what.class_path": "mine.What"},
    ],
)
def test_only_whole_steps_of_our_own_code_are_replayed(setting):
    asked = {"trainer.cuda_graph": True}
    assert graphed.can_replay(build(asked), "cuda")
    assert not graphed.can_replay(build(asked), "cpu")
    assert not graphed.can_replay(build(asked, setting), "cuda")
