from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import mvba
import probing
from tests.support import FIXTURES, SMALL_PROBE

QUICK = SMALL_PROBE | {"variants": ["original"], "surrogates": 0}


@pytest.fixture
def counted():
    """A small model, and the sizes of the batches that it has seen."""
    torch.manual_seed(0)
    seen = []

    class Counted(nn.Sequential):
        def forward(self, images):
            seen.append(len(images))
            return super().forward(images)

    model = Counted(nn.Conv2d(3, 6, 5, 2), nn.LeakyReLU(0.1))
    return model, seen


@pytest.mark.slow
def test_each_image_is_embedded_once_until_the_model_changes(counted):
    model, seen = counted

    def cost(**settings):
        seen.clear()
        return probing.probe(model, **QUICK | {"cache_key": "first"} | settings), sum(seen)

    first, images = cost()
    assert images == 144 + first.pairs["test_pairs"][0] // 2
    again, none = cost()
    pd.testing.assert_frame_equal(first.layers, again.layers)
    pd.testing.assert_frame_equal(first.pairs, again.pairs)
    assert none == cost(l2=0.1, pair_rank=4, variants=["swapped"])[1] == 0
    model[0].bias.data[0] += 1
    assert cost()[1] == images
    assert cost(cache_key="second")[1] == images
    assert cost(cache_key=None)[1] == cost(cache_key=None)[1] == images


def test_an_ablation_by_a_hook_is_not_answered_from_the_cache(counted):
    model = counted[0]
    silenced = []
    model[0].register_forward_hook(
        lambda _, inputs, out: out.index_fill(1, torch.tensor(silenced).long(), 0)
    )
    whole = probing.probe(model, **QUICK | {"variants": []}).layers
    silenced += range(6)
    ablated = probing.probe(model, **QUICK | {"variants": []}).layers
    assert not whole["near_chance"][0] and ablated["near_chance"][0]


@pytest.mark.slow
def test_a_named_model_is_cached_without_a_key(tiny_vit, monkeypatch):
    settings = QUICK | {"variants": []}
    first = probing.probe(str(tiny_vit), **settings)
    monkeypatch.delattr("probing.backbones.base.Backbone.embed")
    pd.testing.assert_frame_equal(first.layers, probing.probe(str(tiny_vit), **settings).layers)


@pytest.mark.slow
def test_a_damaged_cache_file_is_made_again(counted):
    model, seen = counted
    settings = QUICK | {"variants": [], "cache_key": "mine"}
    first = probing.probe(model, **settings)
    (path,) = Path("cache").rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    pd.testing.assert_frame_equal(first.layers, probing.probe(model, **settings).layers)
    assert seen == [144, 144]


def test_a_cache_file_of_each_format_version_opens():
    from probing.features.cache import read_chunk

    found = read_chunk(FIXTURES / "cache_v1.safetensors")
    assert {name: x.tolist() for name, x in found.items()} == {"z": [[1.0, 2.0]], "a": [[3.0]]}
    assert list(found) == ["z", "a"]


@pytest.mark.slow
def test_results_have_floors_and_can_be_plotted(counted):
    with torch.inference_mode():
        result = probing.probe(counted[0], **QUICK, untrained=True, objects=[2, 3])
    names = ["Counted"] * 2 + ["Counted (untrained)"] * 2 + ["pixels", "histogram", "local"]
    assert result.layers["backbone"].tolist() == names
    assert result.layers["bound"].tolist() == (result.layers["p_holm"] <= 0.05).tolist()
    assert set(result.pairs["objects"]) == {2, 3}
    figure = probing.plot({"$mine": result})
    figure.savefig("figure.png")
    assert isinstance(figure, Figure)
    (axis,) = (x for x in figure.axes if x.get_title().startswith("rank-matched"))
    assert axis.lines[0].get_ydata().tolist() == result.layers["rank_matched"][:2].tolist()


@pytest.mark.slow
def test_a_loaded_mvba_is_probed_by_stage(trained):
    layers = probing.probe(mvba.load(trained), **QUICK).layers["layer"].tolist()
    assert layers[:4] == ["encoder", "slot_attention", "where", "what"]


def test_nan_features_are_named(counted):
    counted[0][0].bias.data[0] = torch.nan
    with pytest.raises(mvba.InputError, match="layer 0 gives NaN"):
        probing.probe(counted[0], **QUICK)


@pytest.mark.slow
def test_fits_side_by_side_equal_those_in_turn():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 6, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(6, 6, 2, 2)]
    model = torch.nn.Sequential(*layers)
    before = torch.get_num_threads()
    options = {"mlp": True, "variants": ["original", "swapped"]}
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(probing.probe(model, **SMALL_PROBE | options))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    for table in ("layers", "pairs"):
        first, second = (getattr(x, table).query("backbone == 'Sequential'") for x in results)
        assert len(first)
        pd.testing.assert_frame_equal(first, second)
