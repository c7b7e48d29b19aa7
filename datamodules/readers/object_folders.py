"""Videos with a folder of masks for each object, as SA-V and SegTrack have them.

For IMAGES/VIDEO/FRAME.jpg, the masks are MASKS/VIDEO/OBJECT/FRAME.png. A video with one object may
have them directly in MASKS/VIDEO.
"""

from collections import defaultdict

from datamodules.discovery.files import natural_key
from datamodules.discovery.names import folder_of, is_plain, named_split, places, stem
from datamodules.discovery.pairing import role_by_name, without_unmasked
from datamodules.discovery.source import Source
from datamodules.manifest import BLANK, Record
from datamodules.readers.movi import Movi
from datamodules.utils.errors import require

_ONLY_OBJECT = ""


def _key(path: str) -> tuple[str | None, ...]:
    """Returns the split, the video and the frame."""
    *folders, frame = stem(path).split("/")
    return named_split(folders[:-1]), *folders[-1:], frame


def _masks_by_frame(source: Source) -> tuple[list[str], dict[str, dict[str, str]], list[str]]:
    """Returns the frames, each one's masks by object, and the masks that belong to no frame."""
    is_mask = {name: role_by_name(f"{folder_of(name)}/") == "mask" for name in source.images}
    frames = source.chosen("images", source.images) or source.images
    frames = [name for name in frames if not is_mask[name]]
    frame_of = {_key(name): name for name in frames}
    if len(frame_of) < len(frames):
        return frames, {}, []

    masks: dict[str, dict[str, str]] = defaultdict(dict)
    orphans = []
    for mask in (name for name in source.images if is_mask[name]):
        object_folder, _, file = mask.rpartition("/")
        video, _, object_name = object_folder.rpartition("/")
        if frame := frame_of.get(_key(mask)):
            masks[frame][_ONLY_OBJECT] = mask
        elif not is_plain(object_name) and (frame := frame_of.get(_key(f"{video}/{file}"))):
            masks[frame][object_name] = mask
        else:
            orphans.append(mask)
    return frames, masks, orphans


class ObjectFolders(Movi):
    """Reads videos that have a folder of masks for each object."""

    description = "videos with a folder of masks for each object"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.options.masks is not None:
            return False
        masks = _masks_by_frame(source)[1]
        return any(of_frame.keys() != {_ONLY_OBJECT} for of_frame in masks.values())

    def records(self) -> list[Record]:
        source = self.source
        frames, masks, orphans = _masks_by_frame(source)
        require(masks, f"data.layout: no video below {self.root} has a folder for each object")
        if orphans:
            is_chosen = source.options.images is not None
            require(is_chosen, f"{self.root / orphans[0]}: this mask has no image")

        objects: dict[str, set[str]] = defaultdict(set)
        for frame, of_frame in masks.items():
            objects[folder_of(frame)] |= of_frame.keys()
        records = []
        for frame in without_unmasked(source, frames, set(masks)):
            video = folder_of(frame)
            in_order = sorted(objects[video], key=natural_key) if frame in masks else []
            layers = tuple(masks[frame].get(name, BLANK) for name in in_order)
            records.append(Record(frame, layers, video=video, layout="movi", background=()))
        source.guess("images", places(frames))
        return records
