import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from sklearn.metrics import roc_auc_score

from datamodules import PairDataModule
from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas
from probing import MLPProbe, PairProbe
from probing.backbones.baselines import baseline_features
from probing.features.embedding import embed_all
from probing.measures.behaviour import auc, pair_scores


@pytest.fixture(scope="module")
def rendered():
    data = PairDataModule(canvas=Canvas(side=64))

    def shortcuts(pixels):
        outline = F.adaptive_avg_pool2d((pixels != 240).any(3).float(), 16).flatten(1)
        return {
            "histogram": baseline_features(as_floats(pixels))["histogram"],
            "silhouette": outline,
        }

    features = embed_all(data.images, shortcuts, lambda done: None)
    kinds = sorted({item.look for objects in data.images.objects for item in objects})
    present = [[kind in [item.look for item in o] for kind in kinds] for o in data.images.objects]
    return data, features | {"objects": 100 + 1e-3 * torch.tensor(present).float()}


def scores(rendered, variant):
    data, features = rendered
    return pair_scores(
        features, data.pairs(variant, "train"), data.pairs(variant, "test"), 32, 400, 0
    )


@pytest.mark.parametrize("variant", ["original", "swapped"])
@pytest.mark.slow
def test_only_bound_objects_solve_the_binding_variants(rendered, variant):
    found = scores(rendered, variant)
    for name in ("histogram", "silhouette"):
        assert found[name]["auc"] == pytest.approx(0.5, abs=0.03), name
        assert found[name]["auc_low"] < found[name]["auc"] < found[name]["auc_high"]
    assert found["objects"]["auc"] > 0.99 and found["objects"]["accuracy"] > 0.95


@pytest.mark.slow
def test_a_histogram_solves_a_control(rendered):
    assert scores(rendered, "all_different")["histogram"]["auc"] > 0.95


def test_auc_is_scikit_learns_with_ties_and_weights():
    level, positive, weights = np.random.RandomState(0).randint([[9], [2], [4]], size=(3, 300))
    assert auc(level, positive, weights) == pytest.approx(
        roc_auc_score(positive, level, sample_weight=weights)
    )


@pytest.mark.filterwarnings("ignore")
def test_a_head_trains_alike_under_a_trainer():
    torch.manual_seed(0)
    batches = [
        (torch.randn(2, 8, 5), torch.randn(2, 8, 5), torch.rand(8).round()) for _ in range(4)
    ]
    ours = PairProbe(5, 3, layers=2)
    theirs = PairProbe(5, 3, layers=2)
    ours.fit(batches)
    Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(theirs, iter(batches))
    torch.testing.assert_close(ours.projection, theirs.projection)
    assert not torch.equal(ours.projection, PairProbe(5, 3, layers=2).projection)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_heads_fit_and_test_under_a_plain_trainer():
    torch.manual_seed(0)
    kinds = torch.randint(3, (2, 600))
    a, b = 50 + 0.01 * (torch.eye(3, 8)[kinds] + 0.4 * torch.randn(2, 600, 8))
    same = (kinds[0] == kinds[1]).long()

    def tested(head, *columns):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*columns), 50)
        trainer = Trainer(max_epochs=12, accelerator="cpu", logger=False, enable_progress_bar=False)
        trainer.fit(head, loader, loader)
        again = type(head).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        return trainer.test(again, loader, verbose=False)[0], torch.cat(
            trainer.predict(head, loader)
        )

    found, logits = tested(PairProbe(8), a, b, same)
    assert (
        found["test/auc"] == pytest.approx(roc_auc_score(same, logits)) and found["test/auc"] > 0.8
    )
    assert found["test/accuracy"] == pytest.approx(((logits > 0) == same).float().mean())
    found, logits = tested(MLPProbe(8, 3), 100 * (a - 50), kinds[0])
    assert found["test/accuracy"] == pytest.approx((logits.argmax(1) == kinds[0]).float().mean())
    assert found["test/accuracy"] > 0.85
