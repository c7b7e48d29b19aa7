import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from datamodules import DataOptions, InputError, SceneDataModule
from datamodules.batches import CachedSplit, collate
from datamodules.order import Order, StepBatches
from datamodules.synthetic.generated import GeneratedScenes


def scenes(split="train", **options):
    return SceneDataModule(DataOptions(**options)).scenes(split)


@pytest.mark.parametrize("kind", ["simple", "textured", "tetrominoes"])
def test_a_scene_is_a_pure_function_of_seed_split_and_index(kind):
    forwards = [scenes(kind=kind)[index].image for index in range(4)]
    again = scenes(kind=kind, train_scenes=None, batch_size=3)
    assert all(np.array_equal(again[index].image, forwards[index]) for index in (3, 1, 0, 2))
    assert not np.array_equal(scenes(kind=kind, seed=1)[0].image, forwards[0])
    assert not np.array_equal(scenes("test", kind=kind)[0].image, forwards[0])


@pytest.mark.parametrize(
    ("kind", "digest"),
    [("simple", "ab35c9ddf98e"), ("textured", "eea2e21e64b7"), ("tetrominoes", "bd2c4ca507e6")],
)
def test_drawn_test_sets_never_change(kind, digest):
    """Stored runs are resumed on these scenes, and compared by them."""
    drawn = scenes("test", kind=kind)
    content = b"".join(drawn[i].image.tobytes() + drawn[i].mask.tobytes() for i in range(20))
    assert hashlib.sha256(content).hexdigest()[:12] == digest


def test_splits_share_no_image_even_where_few_exist():
    few = {"image_size": 16, "min_objects": 1, "max_objects": 1, "colours": ["red"]}
    sets = [scenes(split, **few) for split in ("train", "val", "test")]
    train, val, test = ({s[index].image.tobytes() for index in range(200)} for s in sets)
    assert not (train & val or train & test or val & test)


def test_options_shape_the_scenes():
    drawn = scenes(
        image_size=48,
        min_objects=3,
        max_objects=3,
        shapes=["cross"],
        colours=["#102030"],
        overlap=False,
    )
    for scene in map(drawn.__getitem__, range(30)):
        assert scene.image.shape == (48, 48, 3)
        assert (scene.image[scene.mask > 0] == (16, 32, 48)).all()
        assert (scene.image[scene.mask == 0] == 240).all()
        assert ndimage.label(scene.mask > 0)[1] == 3
        assert {item.shape for item in scene.objects} == {"cross"}


@pytest.mark.slow
def test_scenes_that_cannot_fit_are_refused():
    with pytest.raises(InputError, match="cannot fit 60"):
        scenes(min_objects=60, max_objects=60, overlap=False)[0]


@pytest.mark.slow
def test_drawn_scenes_match_the_published_statistics(published):
    def describe(found):
        found = [found[index] for index in range(2000)]
        objects = [item for scene in found for item in scene.objects]
        return {
            "count": [len(scene.objects) for scene in found],
            "covered": [(scene.mask > 0).mean() for scene in found],
            "brightness": [scene.image.mean() for scene in found],
            **{key: [getattr(item, key) for item in objects] for key in ("size", "x", "y")},
            "shape": [len(item.shape) + (item.shape == "circle") for item in objects],
            "colour": [np.dot(item.colour, (1, 2, 5)) for item in objects],
        }

    real = describe(scenes("test", root=str(published)))
    ours = describe(scenes("test"))
    for key in real:
        assert stats.ks_2samp(real[key], ours[key], method="asymp").pvalue > 0.001, key


def test_each_epoch_has_every_scene_once_however_it_is_divided():
    whole = list(StepBatches(Order(24, 8, seed=3), SimpleNamespace(global_step=0, max_steps=6)))
    assert sorted(np.ravel(whole[:3])) == sorted(np.ravel(whole[3:])) == list(range(24))
    assert whole[:3] != whole[3:]
    resumed = SimpleNamespace(global_step=4, max_steps=6)
    ranks = [list(StepBatches(Order(24, 8, 3, 2, rank=r, world_size=2), resumed)) for r in (0, 1)]
    assert [*ranks[0][0], *ranks[0][1], *ranks[1][0], *ranks[1][1]] == whole[4]


def test_a_split_kept_on_a_device_gives_the_same_batches():
    scenes = GeneratedScenes(DataOptions(image_size=16, train_scenes=9), "train")
    shelf = CachedSplit(scenes, 16, 16)
    expected = collate([(at, scenes[at]) for at in (7, 2, 7)])
    for device in (None, torch.device("cpu")):
        torch.testing.assert_close(shelf.take([7, 2, 7], device), expected)
