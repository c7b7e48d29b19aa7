"""Sets today's results beside those that a release stored."""

import numpy as np
import pandas as pd

import mvba
from tests.support import read

_OF_MASKS = ["ari", "fg_ari", "miou", "mbo"]


def assert_holds_table(path, expected, without=(), **tolerance):
    expected = pd.read_csv(expected).drop(columns=list(without))
    pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected, **tolerance)


def assert_holds_scores(path, expected):
    """One image may differ by a pixel.

    In a scene of release 2, two masks tie at one pixel to within 1e-6. Rounding decides its slot,
    so the release's own code misses its stored score on some processors.
    """
    assert_holds_table(path, expected, _OF_MASKS, rtol=1e-3, atol=1e-5)
    gaps = (pd.read_csv(path)[_OF_MASKS] - pd.read_csv(expected)[_OF_MASKS]).abs().max(axis=1)
    assert (gaps > 1e-5).sum() <= 1 and gaps.max() < 0.02


def assert_holds_parts(out, file):
    for part, expected in np.load(file).items():
        np.testing.assert_allclose(getattr(out, part), expected, atol=2e-3, rtol=1e-3, err_msg=part)


def assert_resumes(run, cli):
    """The run was cut off after three steps. The release went on with it, and stored the end."""
    cli("train", "--resume", run).ok()
    assert [start["step"] for start in read(f"{run}/run.json")["starts"]] == [0, 3]
    timed = pd.read_csv(f"{run}_metrics.csv").filter(like="per_second").columns
    assert_holds_table(f"{run}/metrics.csv", f"{run}_metrics.csv", timed, rtol=2e-3, atol=2e-3)
    weights = mvba.load(run, allow_imports=True).state_dict()
    gaps = [(weights[key].numpy() - x).ravel() for key, x in np.load(f"{run}_weights.npz").items()]
    # Not all: Adam moves a bias that a softmax cancels by rounding, which differs among CPUs.
    assert np.quantile(np.abs(np.concatenate(gaps)), 0.995) < 2e-4
