"""Scenes for the patch probe: objects of several patches each, and some of them alike."""

from dataclasses import replace

import numpy as np

from datamodules.options import DataOptions
from datamodules.sample import Scene, Split
from datamodules.synthetic.generated import GeneratedScenes
from datamodules.synthetic.stimuli import Canvas
from datamodules.utils.random_streams import RandomStream


class CloseUps:
    """The middle of crowded flat scenes, each in three colours. A class is a colour and a shape."""

    def __init__(self, canvas: Canvas, split: Split, count: int) -> None:
        self.canvas = canvas
        self.split = split
        self.count = count
        self.options = DataOptions(
            image_size=min(1024, int(1.6 * canvas.side)),
            min_objects=8,
            max_objects=12,
            shapes=list(canvas.shapes),
            seed=canvas.seed,
            train_scenes=count,
            test_scenes=count,
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Scene:
        colours = RandomStream("close-up", self.canvas.seed, self.split, index).shuffled(
            self.canvas.colours
        )
        scene = GeneratedScenes(replace(self.options, colours=colours[:3]), self.split)[index]
        first = (self.options.image_size - self.canvas.side) // 2
        window = np.s_[first : first + self.canvas.side, first : first + self.canvas.side]
        classes = tuple(f"{item.colour} {item.shape}" for item in scene.objects)
        assert scene.mask is not None
        return Scene(scene.image[window], scene.mask[window], classes=classes)
