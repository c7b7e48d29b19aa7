import numpy as np
import pytest
import torch
from scipy.linalg import orth, subspace_angles

from datamodules import InputError
from probing import binding_score


@pytest.mark.parametrize("seed", range(10))
def test_the_formulas_equal_scipys(seed):
    draws = np.random.RandomState(seed)
    concepts = [draws.randn(draws.randint(2, 6), 40) for _ in range(draws.randint(2, 4))]
    joint = draws.randn(draws.randint(3, 20), 40)
    stacked = np.vstack(concepts).T
    found = binding_score(concepts, torch.from_numpy(joint))
    union = orth(stacked)
    angles = subspace_angles(stacked, joint.T)[::-1]
    _, strengths, directions = np.linalg.svd(joint, full_matrices=False)
    top = directions[: union.shape[1]].T
    assert found.angles == pytest.approx(angles, abs=1e-10)
    assert found.score == pytest.approx(1 - np.square(np.cos(angles)).sum() / len(joint))
    assert found.rank_matched == pytest.approx(
        np.square(np.sin(subspace_angles(union, top))).mean()
    )
    assert found.tail_energy == pytest.approx(
        np.square(strengths[top.shape[1] :]).sum() / np.square(joint).sum()
    )


def test_the_ends_of_the_scale_and_tiny_angles():
    eye = np.eye(8)
    assert binding_score([eye[:2], eye[2:4]], eye[:2] + eye[2:4]).score == pytest.approx(
        0, abs=1e-15
    )
    assert binding_score([eye[:2], eye[2:4]], eye[4:]).score == pytest.approx(1)
    assert binding_score([eye[:1], eye[1:2]], eye[:1] + 1e-9 * eye[5]).angles[0] == pytest.approx(
        1e-9, rel=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_adds_no_dimension(dtype):
    torch.manual_seed(0)
    colour, shape, joint = (
        w - w.mean(0) for w in (torch.randn(k, 384, dtype=dtype) for k in (8, 3, 24))
    )
    found = binding_score([colour, shape, 2 * shape], joint)
    assert (found.union_basis.shape[1], found.joint_basis.shape[1]) == (9, 23)


def test_bad_weights_are_named():
    with pytest.raises(InputError, match="differ in dimension"):
        binding_score([np.eye(3), np.eye(4)], np.eye(3))
    with pytest.raises(InputError, match=r"joint weights.*NaN"):
        binding_score([np.eye(3), np.eye(3)], np.full((3, 3), np.nan))
