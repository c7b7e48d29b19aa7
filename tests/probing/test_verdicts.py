"""No task finds binding in a model that has none, and each finds it where it was planted."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import probing
from benchmarks.planted import CASES, outcome
from benchmarks.planted.models import Vectors
from datamodules.synthetic.stimuli import Canvas, single_objects
from probing.measures.properties import Score
from probing.measures.verdicts import (
    above,
    add_detectable_effects,
    add_verdicts,
    p_above,
    p_above_rate,
)
from probing.options import TASKS
from probing.plotting.curves import add_legend
from probing.plotting.panels import panels
from probing.plotting.words import where
from probing.report import answers
from probing.tasks.properties import _against_rivals


def test_every_task_has_its_planted_models():
    assert {case.task for case in CASES.values()} == set(TASKS)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_binder_alone_gets_the_verdict(name):
    """One seed in twenty may give a false alarm. `benchmarks.verdicts` counts them over 100."""
    assert outcome(CASES[name], 0).found
    assert not all(outcome(CASES[name], seed).false_alarm for seed in range(2))


def test_p_values_equal_scipys():
    gaps = (np.random.RandomState(0).exponential(size=40) - 0.8).round(3)  # no long left tail
    assert p_above(gaps) == pytest.approx(stats.ttest_1samp(gaps, 0, alternative="greater").pvalue)
    by_signs = stats.binomtest(7, 9, alternative="greater").pvalue
    assert p_above([1] * 7 + [-1] * 2 + [0] * 5) == pytest.approx(by_signs)
    by_hits = stats.binomtest(7, 9, 0.25, alternative="greater").pvalue
    assert p_above_rate([1] * 7 + [0] * 2, 0.25) == pytest.approx(by_hits)


def test_a_long_left_tail_does_not_inflate_the_error_rate():
    samples = 1 - np.random.default_rng(1).chisquare(1, (1000, 30))
    by_t = stats.ttest_1samp(samples, 0, axis=1, alternative="greater").pvalue
    assert np.mean([p_above(gaps) <= 0.05 for gaps in samples]) < 0.075 < np.mean(by_t <= 0.05)


def test_three_units_are_never_enough():
    assert p_above([0.5, 0.501, 0.502]) == 1 / 8


def test_an_effect_of_the_detectable_size_is_found_four_times_in_five():
    noises = np.random.default_rng(0).normal(size=(400, 200))
    rows = [{"backbone": "model", **above(noises[0])}]
    add_detectable_effects(rows)
    found = [p_above(gaps + rows[0]["detectable"]) <= 0.05 for gaps in noises]
    assert np.mean(found) == pytest.approx(0.8, abs=0.07)


def test_verdicts_are_corrected_within_each_model():
    rows = [{"backbone": "deep", "p": p} for p in (0.03, 0.5, np.nan)]
    rows.append({"backbone": "shallow", "p": 0.03})
    add_verdicts(rows, "binds")
    assert [row["binds"] for row in rows] == [False, False, False, True]


def test_a_slot_must_beat_a_constant_guess_too():
    merits = np.random.RandomState(0).normal(size=(2, 50))
    slot = Score(0.002, 0, 0, None, unbound=-0.05, merits=merits[0], rival_merits=merits[0] - 1)
    row = _against_rivals(
        slot, Score(0.0, 0, 0, None, merits=merits[1]), slot._replace(merits=merits[0] - 1)
    )
    assert (row["unbound"], row["p"]) == (0, p_above(merits[0] - merits[1]))


def recordings(seed):
    """Additive, with four stimuli a class. Each has a stable oddity, and is shown six times."""
    draws = np.random.default_rng(seed)
    colour, shape, trial = np.array(list(itertools.product(range(3), range(3), range(24)))).T
    stimulus = (3 * colour + shape) * 4 + trial // 6
    features = draws.normal(size=(3, 30))[colour] + draws.normal(size=(3, 30))[shape]
    features += draws.normal(size=(36, 30))[stimulus] + 0.1 * draws.normal(size=features.shape)
    return features, {"colour": colour, "shape": shape}, stimulus


def test_repeats_count_once():
    as_independent = []
    as_repeats = []
    for seed in range(5):
        features, concepts, stimulus = recordings(seed)
        light = {"surrogates": 0, "mlp": False}
        as_independent.append(probing.measure_binding(features, concepts, **light).p)
        as_repeats.append(probing.measure_binding(features, concepts, groups=stimulus, **light).p)
    assert max(as_independent) < 0.05 < np.median(as_repeats)


@pytest.mark.parametrize(("column", "options"), [("Picture", []), ("set", ["--groups=set"])])
def test_the_labels_show_the_repeats(cli, column, options):
    """The numbers in `set` begin anew in each class, so only the option can tell what they are."""
    features, concepts, stimulus = recordings(0)
    np.savez("features.npz", area=features)
    values = stimulus % 4 if options else stimulus
    pd.DataFrame(concepts | {column: values}).to_csv("labels.csv", index=False)
    files = "--features=features.npz", "--labels=labels.csv", "--concepts=colour,shape"
    done = cli("probe", *files, *options, "--mlp=false", "--surrogates=0", "--out=out").ok()
    assert "216 rows are repeats of 36 stimuli" in done.out + done.err
    assert not pd.read_csv("out/layers.csv")["bound"].any()


@pytest.mark.slow
def test_equal_images_are_repeats():
    canvas = Canvas(48, ["red", "blue"], ["circle", "square"])
    images, labels = single_objects(canvas, ["colour", "shape"], 48)
    for index in range(2 * 48):
        Image.fromarray(images[index % 48]).save(f"{index}.png")
    table = pd.concat([pd.DataFrame(labels)] * 2).assign(file=[f"{n}.png" for n in range(96)])
    table.to_csv("labels.csv", index=False)
    result = probing.probe(Vectors(False, 0), labels=Path("labels.csv"), image_size=48, mlp=False)
    assert set(result.layers["images"]) == {48}


@pytest.mark.slow
def test_a_report_opens_with_a_sentence_on_each_model():
    models = {"bag": Vectors(False, 0), "binder": Vectors(True, 0)}
    settings = {**CASES["pairs"].settings, "tasks": ["pairs"], "image_size": 64}
    of_bag, of_binder = answers(probing.probe(models, **settings))
    assert of_bag.startswith("bag is not shown to keep two objects apart")
    assert of_binder.startswith("binder keeps two objects apart at first and last (AUC up to")


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        ("01111", "from block 2 on"),
        ("11100", "from block 1 to block 3"),
        ("10101", "at block 1, block 3 and block 5"),
    ],
)
def test_layers_in_words(holds, expected):
    layers = pd.Series([f"block{number}" for number in range(1, 6)])
    assert where(layers, pd.Series([x == "1" for x in holds])) == expected


@pytest.mark.parametrize(("count", "letters"), [(2, 150), (14, 40), (30, 5)])
def test_no_legend_is_clipped(count, letters):
    figure, (axis,) = panels(1)
    names = [f"{number}/{'model-' * 30}"[:letters] for number in range(count)]
    add_legend(figure, {name: axis.plot([0, 1])[0] for name in names})
    figure.draw_without_rendering()
    box = figure.legends[0].get_window_extent()
    assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    assert box.y1 <= axis.get_window_extent().y0
