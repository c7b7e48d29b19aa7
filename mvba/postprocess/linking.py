"""Links the segments of each frame to those of the frames before, so that a slot stays one object.

Each linker keeps as many tracks as there are slots. It scores how well each segment continues each
track, and the Hungarian method pairs them.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from mvba.nn.layers import VISIBLE_AREA

Floats = NDArray[np.floating]
_LARGEST_SLIVER = 10.24  # pixels: the visible area at 64 x 64, which larger frames do not raise
_COLOUR_SCALE = 0.2  # of the range of a channel
_NEW_TRACK = 0.6  # a segment that continues no track this well takes a free one
_MEMORY = 0.7  # the share of a track's colour and velocity that outlasts a frame
_YOUNG_TRACK_COST = 0.4  # divided by its age: a young track may be a piece of an older object


@dataclass
class Segment:
    """Holds the pixels, centre and mean colour of one segment of a frame."""

    pixels: NDArray[np.integer]  # 2 x N: the row and the column of each
    centre: Floats
    colour: Floats

    @property
    def area(self) -> int:
        return int(self.pixels.shape[1])


class Frame:
    """The segments of one frame. A slot whose segment is only a sliver counts as empty."""

    def __init__(self, labels: NDArray[np.integer], image: Floats, slots: int) -> None:
        self.labels = labels
        self.areas = np.bincount(labels.ravel(), minlength=slots)
        in_order = np.argsort(labels, axis=None, kind="stable")
        self.segments: list[Segment | None] = []
        self.centres = np.zeros((slots, 2))
        self.colours = np.zeros((slots, 3))
        smallest = max(1, min(VISIBLE_AREA * labels.size, _LARGEST_SLIVER))
        for slot, places in enumerate(np.split(in_order, self.areas.cumsum()[:-1])):
            if len(places) < smallest:
                self.segments.append(None)
                continue
            pixels = np.array(np.unravel_index(places, labels.shape))
            segment = Segment(pixels, pixels.mean(1), image[:, *pixels].mean(1))
            self.segments.append(segment)
            self.centres[slot] = segment.centre
            self.colours[slot] = segment.colour

    def iou(self, pixels: NDArray[np.integer]) -> Floats:
        """Returns the IoU of these pixels with each segment.

        Those that lie outside the frame are left out.
        """
        is_inside = ((pixels >= 0) & (pixels < np.array(self.labels.shape)[:, None])).all(0)
        shared = np.bincount(self.labels[*pixels[:, is_inside]], minlength=len(self.areas))
        return np.divide(shared, np.maximum(1, self.areas + is_inside.sum() - shared))

    def colour_likeness(self, colour: Floats) -> Floats:
        """Returns how alike this colour and each segment's are, from 0 to 1."""
        return np.exp(-np.square(self.colours - colour).sum(1) / (2 * _COLOUR_SCALE**2))


class Linker:
    """Calls go frame by frame. A subclass says how alike a track and each segment are."""

    def __init__(self) -> None:
        self.tracks: list[Segment | None] = []

    def __call__(self, labels: NDArray[np.integer], image: Floats, slots: int) -> list[int]:
        """Takes labels H x W and an image 3 x H x W. Returns the slot that each track takes.

        There may be more tracks than slots, if an earlier frame had more. Then some take a number
        past the last slot, which stands for an empty one.
        """
        is_first = not self.tracks
        self.tracks += [None] * (slots - len(self.tracks))
        count = len(self.tracks)
        frame = Frame(labels, image, count)
        scores = np.zeros((count, count))
        for track in range(count):
            scores[track] = self.scores(track, frame)
        scores[:, [segment is None for segment in frame.segments]] = 0

        order = range(slots) if is_first else linear_sum_assignment(scores, maximize=True)[1]
        for track, slot in enumerate(order):
            self.update(track, frame.segments[slot])
        return list(map(int, order))

    def scores(self, track: int, frame: Frame) -> Floats | float:
        """Returns how well each segment of the frame continues the track."""
        raise NotImplementedError

    def update(self, track: int, segment: Segment | None) -> None:
        self.tracks[track] = segment


class OverlapLinker(Linker):
    """The baseline: the IoU with the frame before."""

    def scores(self, track: int, frame: Frame) -> Floats | float:
        before = self.tracks[track]
        return 0.0 if before is None else frame.iou(before.pixels)


class ColourLinker(Linker):
    """The baseline that knows no places: the mean colour that a track last had."""

    def scores(self, track: int, frame: Frame) -> Floats | float:
        before = self.tracks[track]
        return 0.5 if before is None else frame.colour_likeness(before.colour)

    def update(self, track: int, segment: Segment | None) -> None:
        self.tracks[track] = segment or self.tracks[track]


class MemoryLinker(Linker):
    """A track has a colour and a velocity. While its object is hidden it moves on, and waits."""

    def __init__(self) -> None:
        super().__init__()
        self.velocities: dict[int, Floats] = {}
        self.unseen_for: dict[int, int] = {}
        self.frames_seen: Counter[int] = Counter()

    def scores(self, track: int, frame: Frame) -> Floats | float:
        last = self.tracks[track]
        if last is None:
            return _NEW_TRACK
        elapsed = self.unseen_for[track] + 1
        shift = self.velocities[track] * elapsed
        expected = last.pixels + np.rint(shift).astype(int)[:, None]
        overlap = np.maximum(frame.iou(expected), frame.iou(last.pixels) / elapsed)
        reach = len(frame.labels) * (0.1 + 0.02 * elapsed)
        nearness = np.exp(-np.linalg.norm(last.centre + shift - frame.centres, axis=1) / reach)
        colour = frame.colour_likeness(last.colour)
        cost_of_youth = _YOUNG_TRACK_COST / self.frames_seen[track]
        return np.subtract(overlap + colour * (0.5 + nearness), cost_of_youth)

    def update(self, track: int, segment: Segment | None) -> None:
        last = self.tracks[track]
        if segment is None:
            self.unseen_for[track] = self.unseen_for.get(track, 0) + 1
            return
        if last is None:
            self.velocities[track] = np.zeros(2)
        else:
            areas = sorted([last.area, segment.area])
            if areas[0] > 0.8 * areas[1]:  # or else its centre moved because a part was hidden
                step = (segment.centre - last.centre) / (self.unseen_for[track] + 1)
                self.velocities[track] = _MEMORY * self.velocities[track] + (1 - _MEMORY) * step
            segment.colour = _MEMORY * last.colour + (1 - _MEMORY) * segment.colour
        self.tracks[track] = segment
        self.unseen_for[track] = 0
        self.frames_seen[track] += 1


LINKERS = {"memory": MemoryLinker, "overlap": OverlapLinker, "colour": ColourLinker}
