"""Videos as they are published: sets of frames, and files."""

import io
import itertools
import struct
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import InputError
from datamodules.video_files import clip_at
from tests.datamodules.readers.writers import opened, plain_runs, put, save

PURE = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)
VIDEOS = "kite", "swan"


def labels_at(time, width=32):
    labels = np.zeros((32, width), np.uint8)
    labels[2:10, 2 + time : 10 + time] = 1
    labels[18:28, 20 - time : 28 - time] = 2
    return labels


def every_third(video, time):
    save(PURE[labels_at(time)], f"data/JPEGImages/{video}/{time}.png")
    if time % 3 == 1:
        save(labels_at(time), f"data/Annotations/{video}/{time}.png")


def object_folders(video, time):
    save(PURE[labels_at(time)], f"data/JPEGImages_24fps/{video}/{time:05}.png")
    for label in (1, 2) if time % 4 == 0 else ():
        save(labels_at(time) == label, f"data/Annotations_6fps/{video}/{label:03}/{time:05}.png")


def mots(video, time):
    ids = np.array([0, 1001, 2002], np.uint16)[labels_at(time)]
    ids[12:16] = 10000
    save(PURE[labels_at(time)], f"data/images/{video}/{time:06}.png")
    save(ids, f"data/instances/{video}/{time:06}.png")


def one_folder(video, time, form="{}_frame_{}.png"):
    values = np.array([0, 1, 2] if video == "kite" else [0, 2, 1], np.uint8)
    save(PURE[labels_at(time)], "data/images/" + form.format(video, time))
    save(values[labels_at(time)], "data/masks/" + form.format(video, time))


def youtube_vis(video, time):
    save(PURE[labels_at(time)], f"data/JPEGImages/{video}/{time}.png")
    size = {"width": 32, "height": 32}
    names = {name: [f"{name}/{n}.png" for n in range(12)] for name in VIDEOS}
    outlines = [[plain_runs(labels_at(n) == label) for n in range(12)] for label in (1, 2)]
    videos = [{"id": name, "file_names": names[name], **size} for name in VIDEOS]
    objects = [{"video_id": name, "segmentations": x} for name in VIDEOS for x in outlines]
    put("data/instances.json", {"videos": videos, "annotations": objects})


@pytest.mark.parametrize(
    "write",
    [
        every_third,
        object_folders,
        mots,
        one_folder,
        lambda *x: one_folder(*x, "{}-{}.png"),
        youtube_vis,
    ],
)
@pytest.mark.slow
def test_a_method_that_is_always_right_scores_1_on_each_video(write, cli):
    for video, time in itertools.product(VIDEOS, range(12)):
        write(video, time)
    data = "--data.root=data", "--data.image_size=32"
    cli("evaluate", "colour_components", "--video", *data, "--out=out").ok()
    clips = pd.read_csv("out/per_image.csv")
    assert clips["video_mbo"].tolist() == clips["mbo"].tolist() == [1, 1]


def test_a_lost_mask_is_not_taken_for_sparse_ones():
    for video, time in itertools.product(VIDEOS, range(6)):
        mots(video, time)
    Path("data/instances/kite/000002.png").unlink()
    with pytest.raises(InputError, match=r"000002.png: has no mask.*manifest"):
        opened()


def test_first_frames_alone_score_no_tracking():
    for video, time in itertools.product(VIDEOS, range(1, 4)):
        every_third(video, time)
    with pytest.raises(InputError, match="more than one frame"):
        opened(frames=2, test="*")


def encode(path, codec="libx264", prepare=lambda file, stream: None, count=4, **options):
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream(codec, rate=10, width=48, height=32, pix_fmt="yuv420p")
        prepare(file, stream)
        for time in range(count):
            pixels = PURE[labels_at(time % 20, 48)]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())


def frames_of(path):
    return [np.asarray(item.image) for item in clip_at(Path(path)).frames()]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_a_player_turns_them(degrees, mirrored):
    encode("plain.mp4")
    encode("clip.mp4", prepare=lambda _, x: x.set_display_rotation(degrees, hflip=mirrored))
    turned = np.rot90(frames_of("plain.mp4")[0], degrees // 90)
    assert np.array_equal(frames_of("clip.mp4")[0], np.fliplr(turned) if mirrored else turned)


def test_odd_tags_and_a_cover_picture_are_skipped():
    def box(kind, content):
        return struct.pack(">I", 8 + len(content)) + kind + content

    encode("clip.avi", "mpeg4", lambda file, _: file.metadata.update(title="caf?"))
    Path("clip.avi").write_bytes(Path("clip.avi").read_bytes().replace(b"caf?", b"caf\xe9"))

    encode("clip.mp4")
    Image.new("RGB", (20, 20)).save(picture := io.BytesIO(), "JPEG")
    cover = box(b"covr", box(b"data", struct.pack(">II", 13, 0) + picture.getvalue()))
    handler = box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    tags = box(b"udta", box(b"meta", bytes(4) + handler + box(b"ilst", cover)))
    before, _, index = Path("clip.mp4").read_bytes().rpartition(b"moov")
    Path("clip.mp4").write_bytes(before[:-4] + box(b"moov", tags + index))
    for name in ("clip.avi", "clip.mp4"):
        assert [frame.shape for frame in frames_of(name)] == [(32, 48, 3)] * 4


@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi", "clip.mkv", "clip.webm", "clip.gif"])
@pytest.mark.slow
def test_a_video_that_ends_early_leaves_no_result(name, cli):
    if name == "clip.gif":
        first, *later = (Image.fromarray(PURE[labels_at(time % 20)]) for time in range(60))
        first.save(name, save_all=True, append_images=later)
    else:
        codec = {"clip.avi": "mpeg4", "clip.webm": "libvpx-vp9"}.get(name, "libx264")
        encode(name, codec, count=60, **({"movflags": "faststart"} if "mp4" in name else {}))
    whole = Path(name).read_bytes()
    assert len(frames_of(name)) == 60

    for share in (0.5, 0.62, 0.75):
        Path(name).write_bytes(whole[: int(share * len(whole))])
        cli("predict", "colour_components", name, "--video", "--out=out").refused(name)
        assert not list(Path().glob("out/*"))


def test_a_frame_over_the_limit_is_refused_undecoded(monkeypatch):
    encode("clip.mp4")
    monkeypatch.setattr("datamodules.video_files.MAX_PIXELS", 1000)
    monkeypatch.setattr("datamodules.video_files._as_shown", None)
    with pytest.raises(InputError, match="48 x 32 are over the limit of 1,000 pixels"):
        frames_of("clip.mp4")


def test_a_folder_gives_its_frames_alone_or_says_why_not():
    for time in (9, 10):
        save(PURE[labels_at(time)], f"clip/rgba_{time}.png")
        save(labels_at(time), f"clip/segmentation_{time}.png")
        put(f"clip/depth_{time}.exr", "")
    assert np.array_equal(frames_of("clip"), [PURE[labels_at(9)], PURE[labels_at(10)]])
    for stray, words in {"rgba_11.heic": "heic", "cover.png": "order"}.items():
        put(f"clip/{stray}", "")
        with pytest.raises(InputError, match=words):
            frames_of("clip")
        Path("clip", stray).unlink()
