"""The published protocols: their splits, their scores, and how they combine with a model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from datamodules import DataOptions, InputError, SceneDataModule
from mvba.config.resolving import resolve
from mvba.metrics.segmentation import protocol_scores
from tests.datamodules.readers.writers import WRITERS, drawn, paletted, put, save

MODELS = ["dinosaur", "photos", "photos_fine", "features", "fast", "slot_attention_published"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("protocol", ["coco", "voc", "clevrtex"])
def test_a_protocol_and_a_model_combine_in_either_order(protocol, model):
    both = resolve({}, [protocol, model])
    assert both == resolve({}, [model, protocol])

    of_model = resolve({}, model)
    assert both.model.architecture == of_model.model.architecture
    assert (both.optimizer, both.trainer) == (of_model.optimizer, of_model.trainer)
    of_protocol = resolve({}, protocol)
    assert both.model.slots == of_protocol.model.slots
    for key in ("protocol", "mask_size", "overlaps", "crowds", "extra_scores", "crop"):
        assert getattr(both.data, key) == getattr(of_protocol.data, key), key


def test_dinosaur_alone_has_cocos_protocol():
    assert resolve({}, "dinosaur") == resolve({}, ["dinosaur", "coco"])


def test_a_users_file_still_wins():
    Path("mine.yaml").write_text("data: {mask_size: 100}")
    assert resolve({}, ["coco", "mine.yaml", "dinosaur"]).data.mask_size == 100


def test_published_fg_ari_equals_scikit_learns_even_without_objects():
    segments, truth = torch.randint(3, (2, 2, 8, 8), generator=torch.Generator().manual_seed(0))
    truth[1] = 0
    ours = protocol_scores(segments, truth, [(), ()], ["fg_ari_published"])["fg_ari_published"]
    expected = [
        adjusted_rand_score(b[b > 0], a[b > 0]) for a, b in zip(segments, truth, strict=True)
    ]
    assert ours.tolist() == pytest.approx(expected) and expected[1] == 1


def photo(number):
    return np.random.RandomState(number).randint(256, size=(16, 16, 3), dtype="u1")


def box():
    return paletted(np.pad(np.ones((6, 6), "u1"), 5))


@pytest.mark.parametrize(("protocol", "expected"), [("voc", 196), (None, 4)])
def test_vocs_protocol_trains_on_all_of_trainaug(protocol, expected):
    names = [f"2008_{number:06}" for number in range(200)]
    for number, name in enumerate(names):
        save(photo(number), f"VOC/JPEGImages/{name}.jpg")
    for name in names[:8]:
        save(box(), f"VOC/SegmentationObject/{name}.png")
    lists = {"val": names[:4], "train": names[4:8], "trainaug": names[4:]}
    for split, members in lists.items():
        put(f"VOC/ImageSets/Segmentation/{split}.txt", "\n".join(members))

    data = SceneDataModule(DataOptions(root="VOC", protocol=protocol, val_scenes=1))
    assert (len(data.names("train")), len(data.names("test"))) == (expected - 1, 4)
    assert data.scenes("val")[0].mask.max() == 1
    assert ("SPOT's for VOC" in data.describe()) == bool(protocol)


def test_clevrtexs_protocol_keeps_its_variants_apart():
    WRITERS["clevrtex"](drawn(), list)
    save(photo(0), "data/test/CLEVRTEX_outd_000000.png")
    save(box(), "data/test/CLEVRTEX_outd_000000_flat.png")
    with pytest.raises(InputError, match="clevrtex_full and clevrtex_outd"):
        SceneDataModule(DataOptions(root="data", protocol="clevrtex"))
