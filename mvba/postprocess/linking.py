"""Links the segments of each frame to those of the frames before, so that a slot stays one object.

Each linker keeps as many tracks as there are slots. It scores how well each segment continues each
track, and the Hungarian method pairs them.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from mvba.metrics import VISIBLE_AREA

Floats = NDArray[np.floating]
_COLOUR_SCALE = 0.2  # of the range of a channel
_NEW_TRACK = 0.6  # a segment that continues no track this well takes a free one
_MEMORY = 0.7  # the share of a track's colour and velocity that outlasts a frame
_YOUNG_TRACK_COST = 0.4  # divided by its age: a young track may be a piece of an older object


@dataclass
class Segment:
    mask: NDArray[np.bool_]  # H x W
    centre: Floats
    colour: Floats


class Linker:
    """Calls go frame by frame. A subclass says how alike a track and a segment are."""

    def __init__(self) -> None:
        self.tracks: list[Segment | None] = []

    def __call__(self, labels: NDArray[np.integer], image: Floats, slots: int) -> list[int]:
        """Takes labels H x W and an image 3 x H x W. Returns the slot that each track takes.

        There may be more tracks than slots, if an earlier frame had more. Then some take a number
        past the last slot, which stands for an empty one.
        """
        is_first = not self.tracks
        self.tracks += [None] * (slots - len(self.tracks))
        segments = [_segment(labels == slot, image) for slot in range(len(self.tracks))]
        scores = np.zeros((len(segments), len(segments)))
        for slot, segment in enumerate(segments):
            if segment is not None:
                scores[:, slot] = [self.score(track, segment) for track in range(len(segments))]
        order = range(slots) if is_first else linear_sum_assignment(scores, maximize=True)[1]
        for track, slot in enumerate(order):
            self.update(track, segments[slot])
        return list(map(int, order))

    def score(self, track: int, segment: Segment) -> float:
        raise NotImplementedError

    def update(self, track: int, segment: Segment | None) -> None:
        self.tracks[track] = segment


class OverlapLinker(Linker):
    """The baseline: the IoU with the frame before."""

    def score(self, track: int, segment: Segment) -> float:
        before = self.tracks[track]
        return 0.0 if before is None else _iou(before.mask, segment.mask)


class ColourLinker(Linker):
    """The baseline that knows no places: the mean colour that a track last had."""

    def score(self, track: int, segment: Segment) -> float:
        before = self.tracks[track]
        return 0.5 if before is None else _colour_likeness(before.colour, segment.colour)

    def update(self, track: int, segment: Segment | None) -> None:
        self.tracks[track] = segment or self.tracks[track]


class MemoryLinker(Linker):
    """A track has a colour and a velocity. While its object is hidden it moves on, and waits."""

    def __init__(self) -> None:
        super().__init__()
        self.velocities: dict[int, Floats] = {}
        self.unseen_for: dict[int, int] = {}
        self.frames_seen: Counter[int] = Counter()

    def score(self, track: int, segment: Segment) -> float:
        last = self.tracks[track]
        if last is None:
            return _NEW_TRACK
        elapsed = self.unseen_for[track] + 1
        shift = self.velocities[track] * elapsed
        expected = ndimage.shift(last.mask, np.rint(shift), order=0)
        overlap = max(_iou(expected, segment.mask), _iou(last.mask, segment.mask) / elapsed)
        reach = len(last.mask) * (0.1 + 0.02 * elapsed)
        nearness = np.exp(-np.linalg.norm(last.centre + shift - segment.centre) / reach)
        colour = _colour_likeness(last.colour, segment.colour)
        cost_of_youth = _YOUNG_TRACK_COST / self.frames_seen[track]
        return float(overlap + colour * (0.5 + nearness) - cost_of_youth)

    def update(self, track: int, segment: Segment | None) -> None:
        last = self.tracks[track]
        if segment is None:
            self.unseen_for[track] = self.unseen_for.get(track, 0) + 1
            return
        if last is None:
            self.velocities[track] = np.zeros(2)
        else:
            areas = sorted([last.mask.sum(), segment.mask.sum()])
            if areas[0] > 0.8 * areas[1]:  # or else its centre moved because a part was hidden
                step = (segment.centre - last.centre) / (self.unseen_for[track] + 1)
                self.velocities[track] = _MEMORY * self.velocities[track] + (1 - _MEMORY) * step
            segment.colour = _MEMORY * last.colour + (1 - _MEMORY) * segment.colour
        self.tracks[track] = segment
        self.unseen_for[track] = 0
        self.frames_seen[track] += 1


LINKERS = {"memory": MemoryLinker, "overlap": OverlapLinker, "colour": ColourLinker}


def _segment(mask: NDArray[np.bool_], image: Floats) -> Segment | None:
    if mask.sum() < max(1, VISIBLE_AREA * mask.size):
        return None
    return Segment(mask, np.argwhere(mask).mean(0), image[:, mask].mean(1))


def _iou(a: NDArray[np.bool_], b: NDArray[np.bool_]) -> float:
    return float((a & b).sum() / (a | b).sum())


def _colour_likeness(a: Floats, b: Floats) -> float:
    return float(np.exp(-np.square(a - b).sum() / (2 * _COLOUR_SCALE**2)))
