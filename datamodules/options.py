"""The `data` section of the config."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin, get_type_hints

from datamodules.utils.errors import require
from datamodules.utils.plugins import class_path_of
from datamodules.vocabulary import COLOURS, SHAPES, parse_colour

IMAGE_SIZES = 16, 1024  # the least and the most
SYNTHETIC_FRAMES = 24  # of a synthetic clip
_LISTS = ("images", "masks", "background", "ignore", "train", "val", "test", "unlabelled")
OF_FILES = (*_LISTS, "layout", "masks_on", "planes", "overlaps", "crowds", "group_by")
"""The options that say how the files of `root` are listed, split and decoded."""
STORED_ONLY = (*OF_FILES, "fit", "crop", "resize", "mask_size", "protocol")
PROTOCOLS = {"coco": "SPOT's for COCO", "voc": "SPOT's for VOC", "clevrtex": "CLEVRTex's own"}


@dataclass
class DatasetOptions:
    """A torch Dataset of your own.

    Args:
        class_path: A torch Dataset to read in place of `root`, as `module.Class` or
            `path/file.py:Class`. It is built with `split` set to train, val and test.
        init_args: Further arguments of its constructor.
    """

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class DataOptions:
    """Which scenes to use, and how to batch them.

    Args:
        root: Your own data: a folder, a manifest or an HDF5 file.
        image_size: Side of the square images, in pixels.
        fit: How a stored image of another shape becomes square.
        crop: The share of the short side that `fit: crop` keeps, about the centre.
        resize: The filter that brings a stored image to `image_size`.
        mask_size: Side of the stored true masks, at which segments are scored; null for image_size.
        layout: How `root` is laid out: auto, or one of the names in docs/data.md.
        images: The images' folders, or patterns such as `*_rgb.png`, below `root`.
        masks: The masks' folders, patterns or annotation files; `none` for no masks.
        background: The masks' values, '#rrggbb' colours or HDF5 layers that are no object.
        ignore: Those that no score counts; `none` to count all.
        masks_on: Whether masks were drawn on a photograph turned by its EXIF tag, or as stored.
        planes: What the three or four planes of an HDF5 mask are.
        overlaps: Who gets a pixel that two outlines share: the smaller object, or no score.
        crowds: A crowd annotation counts in no score, or as one object.
        train: The folders, patterns, list files, annotation files or HDF5 groups to train on.
        val: The same, to validate on.
        test: The same, to test on.
        group_by: What stays together when a split is held out: a folder is a video.
        unlabelled: Further folders of images to train on, beside `root`.
        extra_scores: Also score mbo_class (over classes), miou_all (with the background) or
            properties (what a linear head reads from the slots).
        protocol: coco, voc or clevrtex, whose splits to follow. The config of that name sets it,
            with the sizes and rules of its scores.
        held_out: Combinations such as 'red circle' that are never drawn.
        draw_held_out: Draw those combinations alone.
        kind: The family of synthetic scenes.
        min_objects: Fewest objects in a synthetic scene.
        max_objects: Most objects in a synthetic scene.
        shapes: Shapes to draw from.
        colours: Colours to draw from, by name or as '#rrggbb'.
        any_colour: Draw each colour from all of RGB, not from `colours`.
        same_colour: Give all objects of a scene one colour.
        overlap: Let objects cover each other.
        seed: Seed of the synthetic scenes. Runs that share it share a test set.
        train_scenes: Size of the synthetic training set; null for an endless stream.
        val_scenes: Number of validation scenes (at most, for stored data).
        test_scenes: Size of the synthetic test set. A stored one is always scored whole.
        frames: Train on clips of this many frames, and score whole videos; 1 for loose images.
        augment: Changes to each training scene, or clip: flip mirrors half of them, and crop
            enlarges a random square of 70 to 100% of the side.
        batch_size: Scenes in one optimiser step, over all devices. Each frame counts as one.
        eval_batch_size: Scenes that are scored at once; null for as many as fit in about 0.5 GiB.
        workers: Loader processes for each device; null for none on a CPU and up to 8 on a GPU.
    """

    root: str | None = None
    image_size: int = 64
    fit: Literal["stretch", "crop"] = "stretch"
    kind: Literal["simple", "textured", "tetrominoes", "outlines"] = "simple"
    min_objects: int = 2
    max_objects: int = 4
    shapes: list[str] = field(default_factory=lambda: list(SHAPES[:3]))
    colours: list[str] = field(default_factory=lambda: list(COLOURS))
    same_colour: bool = False
    overlap: bool = True
    seed: int = 0
    train_scenes: int | None = 8000
    val_scenes: int = 200
    test_scenes: int = 2000
    batch_size: int = 16
    workers: int | None = None
    crop: float = 1.0
    mask_size: int | None = None
    layout: str = "auto"
    images: list[str] | None = None
    masks: list[str] | None = None
    background: list[str] | None = None
    ignore: list[str] | None = None
    masks_on: Literal["auto", "upright", "stored"] = "auto"
    planes: Literal["auto", "colours", "layers"] = "auto"
    overlaps: Literal["smaller", "ignore"] = "smaller"
    crowds: Literal["ignore", "object"] = "ignore"
    train: list[str] | None = None
    val: list[str] | None = None
    test: list[str] | None = None
    group_by: Literal["auto", "image", "folder"] = "auto"
    unlabelled: list[str] | None = None
    extra_scores: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    draw_held_out: bool = False
    any_colour: bool = False
    eval_batch_size: int | None = None
    frames: int = 1
    augment: list[str] = field(default_factory=list)
    dataset: DatasetOptions = field(default_factory=DatasetOptions)
    protocol: str | None = None
    resize: Literal["bilinear", "bicubic"] = "bilinear"

    def __post_init__(self) -> None:
        self._check_dataset()
        self._check_lists()
        self._check_names()
        self._check_sizes()
        self._check_synthetic_objects()
        self._check_frames()

    def _check_lists(self) -> None:
        for name in _LISTS:  # from Python, one value may stand for a list of it
            value = getattr(self, name)
            if value is not None:
                items = value if isinstance(value, list | tuple | range) else [value]
                texts = [str(item) for item in items]
                setattr(self, name, [] if [t.lower() for t in texts] == ["none"] else texts)
        for name in ("background", "ignore"):
            for text in getattr(self, name) or []:
                require(
                    re.fullmatch(r"-?\d{1,9}|#[0-9a-fA-F]{6}", text),
                    f"data.{name}: {text!r} is not a whole number or '#rrggbb'",
                )

    def _check_names(self) -> None:
        for name, hint in get_type_hints(DataOptions).items():
            if get_origin(hint) is Literal:
                known = get_args(hint)
                require(getattr(self, name) in known, f"data.{name}: not one of {', '.join(known)}")
        for name in self.extra_scores:
            known = "mbo_class", "miou_all", "properties"
            require(name in known, f"data.extra_scores: {name!r} is not {' or '.join(known)}")
        require(
            self.protocol in (None, *PROTOCOLS), f"data.protocol: not one of {', '.join(PROTOCOLS)}"
        )
        for name in self.augment:
            require(name in ("flip", "crop"), f"data.augment: {name!r} is not flip or crop")
        self.layout = self.layout.strip().lower()

    def _check_sizes(self) -> None:
        require(0.1 <= self.crop <= 1, "data.crop must be from 0.1 to 1")
        require(
            self.mask_size is None or 16 <= self.mask_size <= 2048,
            "data.mask_size must be from 16 to 2048",
        )
        least, most = IMAGE_SIZES
        require(least <= self.image_size <= most, f"data.image_size must be from {least} to {most}")
        for name in ("train_scenes", "val_scenes", "test_scenes", "batch_size", "eval_batch_size"):
            value = getattr(self, name)
            require(value is None or 1 <= value <= 10**7, f"data.{name} must be from 1 to 10^7")
        require(self.seed >= 0, "data.seed cannot be negative")
        require((self.workers or 0) >= 0, "data.workers cannot be negative")

    def _check_synthetic_objects(self) -> None:
        require(
            0 <= self.min_objects <= self.max_objects and 1 <= self.max_objects <= 64,
            f"data.min_objects ({self.min_objects}) and data.max_objects ({self.max_objects}) "
            "must be in order, with at most 64 objects and at least 1 allowed",
        )
        require(self.shapes and self.colours, "data.shapes and data.colours cannot be empty")
        for shape in self.shapes:
            require(shape in SHAPES, f"data.shapes: {shape!r} is not one of {', '.join(SHAPES)}")
        for colour in self.colours:
            parse_colour(colour)
        drawn = {f"{colour} {shape}".lower() for colour in self.colours for shape in self.shapes}
        for text in self.held_out:
            require(
                text.lower() in drawn, f"data.held_out: {text!r} is not a drawn colour and shape"
            )
        require(
            not (self.any_colour and self.held_out), "data.held_out cannot go with data.any_colour"
        )
        require(self.looks(), "data.held_out: no combination is left to draw")

    def _check_dataset(self) -> None:
        given: object = self.dataset  # from Python, it may be the class or its name
        if isinstance(given, type):
            self.dataset = DatasetOptions(class_path_of(given))
        elif isinstance(given, str):
            self.dataset = DatasetOptions(given)
        elif isinstance(given, dict):
            self.dataset = DatasetOptions(**given)
        require(
            isinstance(self.dataset, DatasetOptions),
            "data.dataset takes the class of a Dataset, or its name, and builds it for each split",
        )
        require(
            self.root is None or self.dataset.class_path is None,
            "data.root and data.dataset cannot both be set; pass your folder to the Dataset with "
            "data.dataset.init_args",
        )

    def _check_frames(self) -> None:
        require(self.frames >= 1, "data.frames must be at least 1")
        require(
            self.batch_size % self.frames == 0,
            f"data.batch_size ({self.batch_size}) counts frames, so it must be a multiple of "
            f"data.frames ({self.frames})",
        )
        if self.frames > 1 and self.is_synthetic:
            require(
                self.frames <= SYNTHETIC_FRAMES,
                f"data.frames: a synthetic clip has {SYNTHETIC_FRAMES}",
            )
            require(
                (self.train_scenes or self.frames) >= self.frames,
                f"data.train_scenes counts frames, so it must be at least {self.frames}",
            )
            self.require_synthetic_clips()

    def require_synthetic_clips(self) -> None:
        """Refuses the options that synthetic clips would not follow."""
        require(self.kind == "simple", "data.kind: only simple scenes are drawn as clips")
        require(self.overlap, "data.overlap: the objects of a synthetic clip always overlap")
        for name in ("any_colour", "held_out"):
            require(not getattr(self, name), f"data.{name}: it does not apply to synthetic clips")

    def looks(self) -> list[tuple[str, list[str]]]:
        """Returns each colour that may be drawn, with its shapes."""
        held = {text.lower() for text in self.held_out}
        allowed = [
            (c, [s for s in self.shapes if (f"{c} {s}".lower() in held) == self.draw_held_out])
            for c in self.colours
        ]
        return [(colour, shapes) for colour, shapes in allowed if shapes]

    @property
    def is_synthetic(self) -> bool:
        return self.root is None and self.dataset.class_path is None

    @property
    def further_scores(self) -> list[str]:
        """The `extra_scores`, and FG-ARI as the protocol's authors count it."""
        is_spots = self.protocol in ("coco", "voc") and not self.is_synthetic
        return [*self.extra_scores, "fg_ari_published"] if is_spots else self.extra_scores

    @property
    def origin(self) -> str:
        """The option that names the stored data, with its value, for messages."""
        if self.root is None:
            return f"data.dataset: {self.dataset.class_path}"
        return f"data.root: {self.root}"

    @property
    def true_mask_size(self) -> int:
        return self.image_size if self.is_synthetic else self.mask_size or self.image_size
