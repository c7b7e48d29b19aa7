"""Training on clips, with slots carried from frame to frame."""

import h5py
import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader

import mvba
from datamodules import DataOptions, SceneDataModule
from datamodules.synthetic.moving import moving_scenes
from mvba.losses.contrast import contrast_cost
from mvba.nn.clustered_attention import ClusteredSlotAttention
from mvba.nn.layers import Grouping
from mvba.nn.local_attention import CARRIED, LocalSlotAttention
from mvba.postprocess.tracked import Tracked, Way
from tests.datamodules.readers.writers import save
from tests.support import FIXTURES, TINY, assert_same_course, read

VIDEO = ["--config=video", *TINY, "--data.frames=2", "--data.val_scenes=1", "--data.test_scenes=2"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def tiny_module(**settings):
    return mvba.MVBAModule({"data.frames": 2, **settings}, ["video", FIXTURES / "tiny.yaml"])


def drawn(split, index, size=16):
    scenes = list(moving_scenes(DataOptions(image_size=size), split, index))
    return np.stack([x.image for x in scenes]), np.stack([x.mask for x in scenes])


def as_frames(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def save_videos(lengths):
    """A frame's red channel holds the number of its video, and its green one its own number."""
    for video, (split, length) in enumerate(lengths):
        for frame in range(length):
            image = np.full((16, 16, 3), [video, frame, 200], np.uint8)
            save(image, f"set/{split}/images/v{video}/{frame}.png")
            save(np.tri(16, dtype=np.uint8), f"set/{split}/masks/v{video}/{frame}.png")


@pytest.mark.parametrize("count", [None, 40])
def test_a_drawn_batch_holds_runs_of_frames(count):
    data = SceneDataModule(DataOptions(frames=4, batch_size=8, train_scenes=count), seed=3)
    batch = next(iter(data.train_dataloader()))
    for positions, run in zip(batch.position.split(4), batch.pixels.split(4), strict=True):
        whole, _ = drawn("train", int(positions[0]) // 4, 64)
        assert any(np.array_equal(whole[first : first + 4], run) for first in range(21))


def test_stored_videos_are_cut_into_runs_and_validated_whole():
    save_videos([("train", 11), ("train", 3), ("train", 2), ("val", 5), ("val", 5), ("test", 4)])
    data = SceneDataModule(DataOptions("set", 16, frames=3, batch_size=3, val_scenes=1))
    runs = sorted(batch.pixels[:, 0, 0, :2].tolist() for batch in data.train_dataloader())
    firsts = [(0, 0), (0, 3), (0, 6), (0, 8), (1, 0)]
    assert runs == [[[video, first + n] for n in range(3)] for video, first in firsts]
    assert [len(list(clip.frames())) for clip in data.clips("val")] == [5]
    assert data.names("test") == ["test/images/v5/0.png"]


@pytest.mark.slow
def test_hdf5_clips_score_as_the_drawn_ones(cli):
    images, masks = map(np.stack, zip(*(drawn("test", n, 64) for n in range(3)), strict=True))
    with h5py.File("clips.h5", "w") as file:
        file["videos"] = images
        file["masks"] = masks.astype(np.uint8)
    cli("evaluate", "colour_components", "--video", "--data.root=clips.h5", "--out=stored").ok()
    cli("evaluate", "colour_components", "--video", "--data.test_scenes=3", "--out=drawn").ok()
    assert read("stored/summary.json") == pytest.approx(read("drawn/summary.json"))


def test_what_is_no_clip_is_refused(cli):
    for number in range(40):
        save(np.full((16, 16, 3), number, np.uint8), f"loose/{number}.png")
    cli("train", *VIDEO, "--data.frames=3").refused("data.batch_size")
    cli("train", *VIDEO, "--data.kind=textured").refused("data.kind")
    cli("train", *VIDEO, "--data.root=loose", "--data.test_scenes=7").refused("data.frames")
    trainer = L.Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, **QUIET)
    with pytest.raises(mvba.InputError, match="B x T x 3"):
        trainer.fit(tiny_module(), DataLoader(torch.rand(4, 3, 16, 16), 4))


@pytest.mark.slow
def test_a_users_loader_of_clips_trains_as_ours_does():
    data = SceneDataModule(tiny_module().config.data)
    clips = next(iter(data.train_dataloader())).images.unflatten(0, (2, 2))
    weights = []
    for source in data, DataLoader(clips, 2):
        module = tiny_module()
        L.Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, **QUIET).fit(module, source)
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights)


def test_training_and_tracking_carry_the_same_slots():
    predictor = tiny_module().predictor
    model = predictor.model
    clips = [as_frames(drawn("val", index)[0][:3]) for index in range(2)]
    features = model.encoder(model.prepare(torch.cat(clips)))
    model.clip_frames = 3
    maps = model.group_clips(features).maps
    way = Way("carried")
    for frames, expected in zip(clips, maps.split(3), strict=True):
        tracked = Tracked(predictor, [way])
        outs = [out for piece in frames.split(2) for out in tracked(piece)[way]]
        in_pieces = torch.cat([out.attention for out in outs])
        torch.testing.assert_close(in_pieces, expected)
        assert not torch.allclose(
            predictor.decompose(frames).attention[1:], expected[1:], atol=1e-3
        )
    (gradient,) = torch.autograd.grad(maps[2].square().sum(), features)
    assert gradient.flatten(1).any(1).tolist() == [True] * 3 + [False] * 3


def test_an_empty_slot_starts_on_the_object_that_no_slot_holds():
    labels = torch.zeros(12, 12, dtype=torch.long)
    labels[1:5, 1:5] = 2
    before = torch.eye(3)[labels].permute(2, 0, 1)[None]
    labels[7:11, 7:11] = 2  # it looks like the first
    now = torch.eye(3)[labels].permute(2, 0, 1)[None]
    previous = Grouping(before, torch.zeros(1, 3, 8), before)
    background, fresh, held = LocalSlotAttention(3, 8, 3).first_places(now, previous)[0].tolist()
    assert background == held == CARRIED
    assert all(7 <= index < 11 for index in divmod(fresh, 12))


def test_the_frame_before_settles_which_of_two_like_parts_go_together():
    """Three stripes, of which the middle one is a little more like the left than the right."""
    angles = torch.tensor([-0.8, 0, 0.85]).repeat_interleave(4).expand(1, 12, 12)
    features = torch.stack([angles.cos(), angles.sin()], 1)
    attention = ClusteredSlotAttention(2, 8, 2, join_above=1)
    is_left = (angles < 0).float()
    previous = Grouping(features, torch.zeros(1, 2, 8), torch.stack([is_left, 1 - is_left], 1))
    alone = attention(features)[1].argmax(1)[0, 0, ::4]
    carried = attention(features, previous)[1].argmax(1)[0, 0, ::4]
    assert (alone.tolist(), carried.tolist()) == ([0, 0, 1], [1, 0, 0])


def test_the_contrast_costs_nothing_until_two_slots_that_hold_something_swap():
    """Two clips of two frames, each with a background and two slots."""
    steady = torch.eye(6).view(2, 1, 3, 6).repeat(1, 2, 1, 1).flatten(0, 1)
    swapped = steady.clone()
    swapped[1] = steady[1, [0, 2, 1]]
    maps = torch.full((4, 3, 2, 2), 1 / 3)
    assert contrast_cost(steady, maps, 2) == pytest.approx(0, abs=1e-3)
    # Two of the four slots find another at a cosine of 1, and the temperature is 0.1.
    assert contrast_cost(swapped, maps, 2) == pytest.approx(10 * 2 / 4, abs=1e-3)
    maps[0, 1:] = 0
    assert contrast_cost(swapped, maps, 2) == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_a_run_scores_what_track_gives_and_resumes_exactly(cli):
    level = [*VIDEO, "--optimizer.decay=0", "--trainer.validate_every=2"]
    cli("train", *level, "--trainer.max_steps=4", "--out=whole").ok()
    cli("train", *level, "--trainer.max_steps=2", "--out=parts").ok()
    cli("train", "--resume=parts", "--trainer.max_steps=4").ok()
    assert_same_course("whole", "parts", 0)
    assert pd.read_csv("whole/metrics.csv")["val/video_fg_ari"].count() == 2

    table = pd.read_csv("whole/evaluation/floors.csv", index_col="metric").loc["video_fg_ari"]
    for column, method in ("model", None), ("frames linked by overlap", "overlap"):
        scores = []
        for images, truth in (drawn("test", index) for index in range(2)):
            found = mvba.track("whole", as_frames(images), method).masks.argmax(1).numpy()
            scores.append(adjusted_rand_score(truth[truth > 0], found[truth > 0]))
        assert table[column] == pytest.approx(np.mean(scores))


@pytest.mark.slow
def test_a_study_compares_video_scores(cli, cells_in_process):
    arms = "--study.arms={carried: {}, alone: {model.carry: false}}"
    cli("study", *VIDEO, arms, "--seeds=1", "--trainer.max_steps=1", "--out=study").ok()
    assert "video_fg_ari" in set(pd.read_csv("study/comparisons.csv")["metric"])


class ByColour(L.LightningModule):
    """A perfect mask for each colour, under numbers that change from image to image."""

    def forward(self, images):
        colours = ((images > 0.6).long() * torch.tensor([1, 2, 4]).view(3, 1, 1)).sum(1)
        return {"masks": (colours + torch.arange(len(images)).view(-1, 1, 1)) % 8}

    def test_step(self, batch):
        return self(batch.images)


class OnClips(ByColour):
    def __init__(self, has_time):
        super().__init__()
        self.has_time = has_time

    def test_step(self, batch):
        clips, _ = batch
        masks = self(clips.flatten(0, 1))["masks"]
        return {"masks": masks.unflatten(0, clips.shape[:2]) if self.has_time else masks}


def video_fg_ari(module, data):
    trainer = L.Trainer(accelerator="cpu", callbacks=[mvba.VideoMetrics()], **QUIET)
    return trainer.test(module, data, verbose=False)[0]["test/video_fg_ari"]


@pytest.mark.slow
def test_video_metrics_score_a_users_lightning_module():
    options = DataOptions(image_size=32, frames=2, test_scenes=3)
    settings = {"data.image_size": 32, "data.test_scenes": 3, "data.train_scenes": 4}
    expected = read(mvba.evaluate(ByColour(), settings, out="e", video=True) / "summary.json")
    assert video_fg_ari(ByColour(), SceneDataModule(options)) == pytest.approx(
        expected["video_fg_ari"]
    )

    clips = [drawn("test", index, 32) for index in range(3)]
    loader = DataLoader([(as_frames(x), torch.from_numpy(truth)) for x, truth in clips])
    unlinked = []
    for images, truth in clips:
        found = ByColour()(as_frames(images))["masks"].numpy()
        unlinked.append(adjusted_rand_score(truth[truth > 0], found[truth > 0]))
    assert video_fg_ari(OnClips(has_time=True), loader) == pytest.approx(np.mean(unlinked))
    assert video_fg_ari(OnClips(has_time=False), loader) > np.mean(unlinked) + 0.4
