"""The forms of layers that suit a CPU, against torch's own, in values and gradients."""

import pytest
import torch
from torch import nn

from mvba.nn.thin_convolutions import narrow, widen
from mvba.nn.what import ReleaseWhat
from mvba.nn.winograd import WinogradConv2d


def assert_same(layer, ours, plain, x, tolerance=1e-11):
    results = []
    for function in ours, plain:
        torch.manual_seed(0)
        inputs = x.clone().requires_grad_()
        out = function(inputs)
        weights = torch.randn(out.shape, dtype=out.dtype)  # also shows that as much was drawn
        results.append([out, *torch.autograd.grad(out, [inputs, *layer.parameters()], weights)])
    for value, due in zip(*results, strict=True):
        assert (value - due).norm() <= tolerance * due.norm()


@pytest.mark.parametrize("shape", [(4, 4), (8, 20), (6, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_winograds_convolution_is_torchs(shape, dtype, tolerance):
    torch.manual_seed(1)
    conv = WinogradConv2d(5, 7).to(dtype)
    x = torch.randn(3, 5, *shape, dtype=dtype)
    assert_same(conv, conv, lambda x: nn.Conv2d.forward(conv, x), x, tolerance)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_thin_convolutions_are_torchs(size):
    torch.manual_seed(size)
    first = nn.Conv2d(1, 4, size, padding="same").double()
    last = nn.Conv2d(4, 1, size, padding="same", bias=False).double()
    assert_same(first, lambda x: widen(first, x), first, torch.randn(2, 1, 5, 9).double())
    assert_same(last, lambda x: narrow(last, x), last, torch.randn(2, 4, 5, 9).double())


@pytest.mark.parametrize("is_training", [True, False])
def test_the_mlp_in_pieces_drops_the_units_that_torch_would(is_training):
    torch.manual_seed(1)
    mlp = ReleaseWhat(6, 8, binding_width=16, dropout=0.3).transform.double().train(is_training)
    assert_same(mlp, mlp, nn.Sequential(*mlp), torch.randn(3, 900, 6).double())
