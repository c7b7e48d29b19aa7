import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import PairDataModule
from datamodules.synthetic.stimuli import Canvas, single_objects
from tests.support import SMALL_PROBE_FLAGS, planted

OPTIONS = [*SMALL_PROBE_FLAGS, "--out", "p"]


@pytest.mark.rendered
@pytest.mark.slow
def test_two_backbones_share_one_report(cli, tiny_vit, trained):
    cli("probe", "--backbone", tiny_vit, "--backbone", trained, *OPTIONS, "--mlp=true").ok()
    layers = pd.read_csv("p/layers.csv")
    pairs = pd.read_csv("p/pairs.csv")
    stages = ["encoder", "slot_attention", "where", "what"]
    assert layers["layer"].tolist() == ["block1", "block2", *stages, "pixels", "histogram", "local"]
    assert (
        layers[["score", "rank_matched", "tail_energy", "null_high", "mlp_delta_accuracy"]]
        .notna()
        .all(axis=None)
    )
    assert len(pairs) == 9 * 5 and pairs["auc"].between(0, 1).all()
    assert Path("p/report.html").read_text().count('class="chart"') == 4


@pytest.mark.rendered
@pytest.mark.slow
def test_activations_from_elsewhere(cli):
    (additive, labels) = planted(0, 1, 0)
    (joint, _) = planted(0, 1, 1)
    np.savez("f.npz", late=additive, early=joint)
    pd.DataFrame(labels).rename_axis("index").sample(frac=1, random_state=0).to_csv("l.csv")
    cli("probe", "--features=f.npz", "--labels=l.csv", *OPTIONS).ok()
    assert pd.read_csv("p/layers.csv")[["layer", "bound"]].values.tolist() == [
        ["late", False],
        ["early", True],
    ]
    assert pd.read_csv("p/pairs.csv").empty


@pytest.mark.parametrize(
    ("arrays", "rows", "words"),
    [
        (lambda x: x[1:], slice(None), ["f.npz", "539", "540"]),
        (lambda x: x * np.nan, slice(None), ["f.npz", "NaN"]),
        (lambda x: x.astype(object), slice(None), ["f.npz", "Object arrays"]),
        (lambda x: x[..., None], slice(None), ["f.npz", "(540, 32, 1)"]),
        (lambda x: x[:135], slice(135), ["l.csv", "only one class"]),
        (lambda x: x[45:], slice(45, None), ["l.csv", "missing"]),
    ],
)
def test_bad_activations_get_one_line(arrays, rows, words, cli):
    x, labels = planted(0, 1, 0)
    np.savez("f.npz", layer=arrays(x))
    pd.DataFrame(labels)[rows].to_csv("l.csv", index=False)
    cli("probe", "--features=f.npz", "--labels=l.csv", *OPTIONS).refused(*words)


@pytest.mark.slow
def test_bad_backbones_get_one_line(cli, tiny_vit):
    cli("probe", "--backbone=resnet5O", *OPTIONS).refused("resnet5O", "did you mean")
    cli("probe", "--backbone=nobody/nothing", *OPTIONS).refused("nobody/nothing", "network")
    cli("probe", "--backbone=./nowhere", *OPTIONS).refused("no such folder")
    cli("probe", "--backbone", tiny_vit, "--layers=block9", *OPTIONS).refused(
        "block9", "block1, block2"
    )
    cli("probe", "--backbone", tiny_vit, "--concepts=colour,smell", *OPTIONS).refused("smell")
    assert not Path("p").exists()


@pytest.mark.slow
def test_no_network_gets_one_line():
    impatient = "import sys, time, mvba.cli; time.sleep = id; sys.exit(mvba.cli.main())"
    hub = {
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": os.environ["WANDB_BASE_URL"],
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-c", impatient, "probe", "--backbone=owner/model", *OPTIONS]
    done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert done.returncode == 1 and "network" in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.slow
def test_own_images_with_a_csv_or_clevr_json(cli, trained):
    images, labels = single_objects(Canvas(32, ["red", "blue"]), ["colour", "shape"], 72)
    Path("images/deep").mkdir(parents=True)
    table = pd.DataFrame({"file": [f"{at}.png" for at in range(72)], **labels})[2:]
    for at, name in table["file"].items():
        Image.fromarray(images[at]).save(f"images/deep/{name}")
    table.to_csv("l.csv", index=False)
    scenes = [
        {
            "image_filename": row.file,
            "objects": [{"color": row.colour, "shape": row.shape, "size": "big"}],
        }
        for row in table.itertuples()
    ]
    Path("l.json").write_text(
        json.dumps({"scenes": [*scenes, {"image_filename": "x", "objects": []}]})
    )
    found = []
    for name in ("l.csv", "l.json"):
        out = (
            cli("probe", "--backbone", trained, "--labels", name, "--images=images", *OPTIONS)
            .ok()
            .out
        )
        assert "cost 4 of 70 images" in out
        found.append(Path("p/layers.csv").read_text())
    assert found[0] == found[1] and "1 of 71 scenes" in out
    Path("images/deep/9.png").unlink()
    cli("probe", "--backbone", trained, "--labels=l.csv", *OPTIONS).refused("l.csv", "9.png")


@pytest.mark.rendered
@pytest.mark.slow
def test_own_pairs(cli, trained):
    data = PairDataModule(bags=30, layouts=4, canvas=Canvas(32))
    pairs = data.pairs("all_different", "train")
    for row in {*pairs.a, *pairs.b}:
        Image.fromarray(data.images[row]).save(f"{row}.png")
    table = pd.DataFrame({"A": pairs.a, "B": pairs.b}).map("{}.png".format)
    table["Label"] = np.where(pairs.same, "Same", "different")
    table[::3].to_csv("pairs.csv", index=False)
    assert (
        f"of {len(table[::3]):,} pairs"
        in cli("probe", "--backbone", trained, "--pairs=pairs.csv", *OPTIONS, "--pair_steps=200")
        .ok()
        .out
    )
    assert pd.read_csv("p/pairs.csv", index_col="layer").loc["histogram", "auc"] > 0.9
    cli("probe", "--backbone", trained, "--pairs=pairs.csv", "--out=.").refused("replace pairs.csv")
    table.assign(split=["train", "test"] * (len(table) // 2)).to_csv("pairs.csv", index=False)
    cli("probe", "--backbone", trained, "--pairs=pairs.csv", *OPTIONS).refused(
        "line 3", "also in training"
    )


@pytest.mark.slow
def test_unnamed_row_numbers_never_reorder_labels_and_merges_are_reported(cli):
    x, labels = planted(0, 1, 0)
    table = pd.DataFrame(labels).replace({"shape": {0: "A", 1: "b", 2: "c"}})
    np.savez("f.npz", layer=x)
    table.sample(frac=1, random_state=0).to_csv("l.csv")
    cli("probe", "--features=f.npz", "--labels=l.csv", *OPTIONS).refused("l.csv", "first column")
    table.loc[0, "shape"] = "a"
    table.to_csv("l.csv")
    assert "'A' and 'a'" in cli("probe", "--features=f.npz", "--labels=l.csv", *OPTIONS).ok().out


def test_a_table_that_no_probe_wrote_is_not_replaced(cli):
    Path("mine").mkdir()
    Path("mine/properties.csv").write_text("precious")
    cli("probe", "--backbone=mvba-full", *SMALL_PROBE_FLAGS, "--out=mine").refused("properties.csv")
    assert Path("mine/properties.csv").read_text() == "precious"
