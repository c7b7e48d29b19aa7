"""Clips, their scores, and tracking."""

from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from torch import nn

import mvba
from datamodules import DataOptions
from datamodules.synthetic.moving import moving_scenes
from mvba.metrics.video import ClipScores
from mvba.postprocess.linking import MemoryLinker
from mvba.report.pictures import like_truth, overview
from tests.datamodules.readers.writers import save
from tests.support import read


def clip(index, **options):
    scenes = list(moving_scenes(DataOptions(**options), "val", index))
    return np.stack([x.image for x in scenes]), np.stack([x.mask for x in scenes])


def scores_of(segments, truth):
    scores = ClipScores()
    for frame in zip(segments, truth, strict=True):
        scores.add(*frame)
    return scores.compute()


class ShuffledColours(nn.Module):
    """A perfect mask for each colour, in a new order for each frame. A slot holds its colour."""

    def forward(self, images):
        masks = torch.zeros(len(images), 5, *images.shape[2:])
        for own, image in zip(masks, images, strict=True):
            _, labels = image.flatten(1).unique(dim=1, return_inverse=True)
            own.flatten(1).scatter_(0, torch.randperm(5)[labels % 5][None], 1)
        return {"masks": masks, "slots": torch.einsum("bkhw,bchw->bkc", masks, images).sign()}


@pytest.mark.slow
def test_drawn_objects_keep_their_label_and_are_often_hidden():
    hidden = 0
    for index in range(20):
        images, masks = clip(index)
        assert np.array_equal(images, clip(index)[0])
        assert all(
            len(np.unique(images[masks == label], axis=0)) == 1 for label in np.unique(masks)
        )
        shows = (masks == 1).any((1, 2))
        hidden += shows[0] and shows[-1] and not shows.all()
    assert hidden >= 5


def test_video_scores_are_scikit_learns_on_all_pixels():
    _, truth = clip(0)
    segments = np.where(np.random.default_rng(0).random(truth.shape) < 0.1, 0, truth)
    segments[12:] = np.array([0, 2, 1, 3, 4])[segments[12:]]
    expected = adjusted_rand_score(truth[truth > 0], segments[truth > 0])
    scores = scores_of(segments, truth)
    assert scores["video_fg_ari"] == pytest.approx(expected)
    assert mvba.score_masks(segments[None], truth[None])["fg_ari"].item() == pytest.approx(expected)
    assert scores["id_switches"] == 2


def test_an_object_that_returns_in_another_slot_is_not_kept():
    truth = np.array([1, 0, 1, 0, 1]).repeat(9).reshape(5, 3, 3)
    scores = scores_of(np.array([3, 0, 3, 0, 4]).repeat(9).reshape(5, 3, 3), truth)
    assert (scores["kept_after_hiding"], scores["id_switches"]) == (0.5, 1)


@pytest.mark.slow
def test_a_slot_stays_one_object_through_its_hiding():
    clips = [clip(index, max_objects=2) for index in range(12)]
    clips = [(x, masks) for x, masks in clips if len(np.unique(x.reshape(-1, 3), axis=0)) == 3]
    assert len(clips) > 4
    for images, masks in clips:
        frames = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        out = mvba.track(ShuffledColours(), frames)
        assert scores_of(out.masks.argmax(1).numpy(), masks)["video_fg_ari"] > 0.97
        assert out.slots.equal(torch.einsum("bkhw,bchw->bkc", out.masks, frames).sign())


def test_a_chip_that_is_split_off_for_one_frame_does_not_take_its_objects_track():
    """The square is cut in two in frame 5, and then moves towards the smaller piece."""
    linker = MemoryLinker()
    tracks = []
    for number, left in enumerate([10] * 6 + [11]):
        labels = np.zeros((32, 32), int)
        labels[10:20, left : left + 10] = 1
        image = np.stack([labels] * 3).astype(float)
        if number == 5:
            labels[10:20, 16:20] = 2
        tracks.append(linker(labels, image, slots=3).index(1))
    assert tracks == [1] * 7


@pytest.mark.slow
def test_stored_clips_score_as_the_drawn_ones(cli):
    for index in range(3):
        for number, scene in enumerate(moving_scenes(DataOptions(), "test", index)):
            save(scene.image, f"set/JPEGImages/clip{index}/{number}.png")
            save(scene.mask.astype(np.uint8), f"set/Annotations/clip{index}/{number}.png")
    cli("evaluate", "colour_components", "--video", "--data.root=set", "--out=stored").ok()
    cli("evaluate", "colour_components", "--video", "--data.test_scenes=3", "--out=drawn").ok()
    assert read("stored/summary.json") == pytest.approx(read("drawn/summary.json"))
    assert list(pd.read_csv("drawn/floors.csv"))[-2:] == [
        "frames linked by overlap",
        "frames linked by colour",
    ]
    assert (
        pd.read_csv("stored/per_image.csv")["file"].str.endswith(("clip0", "clip1", "clip2")).all()
    )


@pytest.mark.slow
def test_predict_reads_a_gif_a_folder_and_a_video(cli):
    images = clip(1)[0][:11]
    first, *later = map(Image.fromarray, images)
    first.save("a.gif", save_all=True, append_images=later)
    with av.open("c.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=64, height=64)
        for number, image in enumerate(images):
            save(image, f"b/{number}.png")
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        video.mux(stream.encode())
    cli("predict", "colour_components", "a.gif", "b", "c.mp4", "--video", "--out=out").ok()
    for name in "abc":
        assert len(list(Path("out", name).glob("*_segments.png"))) == 11
        with Image.open(f"out/{name}/overlay.gif") as animation:
            assert animation.n_frames == 11
    assert (
        Path("out/a/00010_segments.png").read_bytes() == Path("out/b/10_segments.png").read_bytes()
    )
    Path("bad.mp4").write_text("not a video")
    cli("predict", "colour_components", "bad.mp4", "--video", "--out=out").refused("bad.mp4")


def test_a_report_draws_found_objects_in_the_colours_of_the_true_ones():
    truth = clip(0)[1][0]
    assert np.array_equal(like_truth(np.array([3, 0, 4, 1, 2])[truth], truth), truth)


def test_the_first_segment_is_not_drawn_as_background():
    labels = np.array([[[0, 1]]])
    background = overview({"truth": labels}, 0)["truth"].convert("RGB").getpixel((0, 0))
    found = overview({"segments": labels}, 0)["segments"]
    assert np.array_equal(found, labels[0])
    assert background not in [found.convert("RGB").getpixel((x, 0)) for x in (0, 1)]
