"""Noisy models that bind, or that have the same features and do not."""

import itertools
import math
import re
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor, nn

from benchmarks.planted.seeing import KINDS, NAMES, chance, joined_looks, noise, objects_in
from probing.backbones.baselines import baseline_features
from probing.tasks.properties import FixedGrid

Look = tuple[int, int]
"""A colour and a shape."""
_FEATURES = len(NAMES) + len(KINDS)
_LOOK = re.compile(f"({'|'.join(NAMES)}) ({'|'.join(KINDS)})")


class Planted(nn.Module):
    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__()
        self.binds = binds
        self.seed = seed

    def code(self, looks: Iterable[Look]) -> Tensor:
        """Counts each colour and each shape, and if it binds, each conjunction."""
        counts = np.zeros((len(NAMES), len(KINDS)), np.float32)
        for look in looks:
            counts[look] += 1
        parts = [counts.sum(1), counts.sum(0), self.binds * counts.flatten()]
        return torch.from_numpy(np.concatenate(parts))

    def noisy_code(self, image: Tensor, spread: float) -> Tensor:
        code = self.code(seen[:2] for seen in objects_in(image))
        return code + spread * noise(chance(self.seed, image), len(code))


class Vectors(Planted):
    """Two layers of one vector each."""

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.first = nn.Identity()
        self.last = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        codes = torch.stack([self.noisy_code(image, 0.1) for image in images])
        errors = torch.stack([noise(chance(self.seed, "last", x), codes.shape[1]) for x in images])
        output: Tensor = self.last(self.passed_on(codes) + 0.1 * errors)
        return output

    def passed_on(self, codes: Tensor) -> Tensor:
        output: Tensor = self.first(codes)
        return output


class Sometimes(Planted):
    """Codes each object's conjunction. In some images, it has the shapes on the wrong colours.

    One that binds is right in a share `RIGHT` of the images, and otherwise takes one of the wrong
    pairings. One that does not bind takes any pairing. So its information is known exactly.
    """

    RIGHT = 0.65

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.conjunctions = nn.Identity()

    def believed(self, image: Tensor, *further_inputs: str) -> list[Look]:
        """Returns the objects that it takes the image to hold."""
        looks = sorted(joined_looks(image))
        colours, shapes = zip(*looks, strict=True)
        right, *wrong = dict.fromkeys(itertools.permutations(shapes[:4]))
        rng = chance(self.seed, image, *further_inputs)
        is_right = rng.random() < (self.RIGHT if self.binds else 1 / (1 + len(wrong)))
        chosen = right if is_right or not wrong else wrong[rng.integers(len(wrong))]
        return list(zip(colours, (*chosen, *shapes[4:]), strict=True))

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.conjunctions(self.encode_image(images))
        return output

    def encode_image(self, images: Tensor) -> Tensor:
        return torch.stack([_conjunctions(self.believed(image)) for image in images])

    def encode_text(self, texts: list[str]) -> Tensor:
        return torch.stack([_conjunctions(looks_in(text)) for text in texts])

    def score(self, images: Tensor, prompts: list[str], answers: list[str]) -> Tensor:
        replies = [self._reply(*each) for each in zip(images, prompts, strict=True)]
        return torch.tensor([[-9.0 * (answer != said) for answer in answers] for said in replies])

    def _reply(self, image: Tensor, prompt: str) -> str:
        looks = self.believed(image)
        if asked := looks_in(prompt):
            return "yes" if asked[0] in looks else "no"
        colours = [NAMES[colour] for colour, shape in looks if KINDS[shape] in prompt]
        return colours[0] if colours else str(len(looks))

    @classmethod
    def share_of_bits(cls, objects: int) -> float:
        """Returns the information of one that binds, as a share of log2 n!."""
        count = math.factorial(objects)
        probabilities = [cls.RIGHT, *[(1 - cls.RIGHT) / (count - 1)] * (count - 1)]
        return float(1 - stats.entropy(probabilities) / math.log(count))


def _conjunctions(looks: Iterable[Look]) -> Tensor:
    counts = torch.zeros(len(NAMES), len(KINDS))
    for look in looks:
        counts[look] += 1
    return counts.flatten()


class Textures(Planted):
    """If it binds, it codes conjunctions. If not, it has local statistics and a bag of features.

    One that binds reads cored stimuli. One that does not can be shown any.
    """

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.blocks = nn.Identity()
        self.features = nn.Identity()

    def forward(self, images: Tensor) -> None:
        if self.binds:
            self.features(torch.stack([_conjunctions(joined_looks(x)) for x in images]))
        else:
            features = baseline_features(images)
            self.blocks(features["local"])
            self.features(features["histogram"])  # the colours, and the grey area


class Detour(Vectors):
    """It always binds. Unless it `needs` the first layer's conjunctions, it has them elsewhere."""

    def __init__(self, needs: bool, seed: int) -> None:
        super().__init__(True, seed)
        self.needs = needs

    def passed_on(self, codes: Tensor) -> Tensor:
        first = self.first(codes)
        conjunctions = (first if self.needs else codes)[:, _FEATURES:]
        return torch.cat([first[:, :_FEATURES], conjunctions], 1)


class Tokens(Planted):
    """A token has its colour and its place. If it binds, it has a tag of its object too."""

    GRID = 16
    TAG = 8

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.tokens = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.tokens(torch.stack([self._tokens(image) for image in images]))
        return output

    def _tokens(self, image: Tensor) -> Tensor:
        rng = chance(self.seed, image)
        step = image.shape[1] // self.GRID
        centres = np.s_[step // 2 :: step, step // 2 :: step]
        places = torch.from_numpy(np.indices((self.GRID, self.GRID))) / self.GRID
        tags = torch.zeros(self.TAG, self.GRID, self.GRID)
        for seen in objects_in(image) if self.binds else ():
            tags[:, torch.from_numpy(seen.mask[centres])] = noise(rng, self.TAG, 1)
        tokens = torch.cat([F.adaptive_avg_pool2d(image, self.GRID), places, tags])
        return tokens + 0.05 * noise(rng, *tokens.shape)


class Cells(Planted):
    """A map whose cells hold a colour beside a shape. Unless it binds, they lie in other cells."""

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.cells = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        cells = torch.zeros(len(images), _FEATURES, 16)
        for own, image in zip(cells, images, strict=True):
            order = chance(self.seed, image).permutation(16).tolist()
            for colour, shape in joined_looks(image):
                cell = order.pop()
                own[colour, cell] = 1
                own[len(NAMES) + shape, cell if self.binds else order.pop()] = 1
        output: Tensor = self.cells(cells.unflatten(2, (4, 4)))
        return output


class Slots(Planted):
    """Its masks are perfect. A slot has its own object's features, or those of the whole scene."""

    COUNT = 7

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        masks = torch.zeros(len(images), self.COUNT, *images.shape[2:])
        slots = torch.zeros(len(images), self.COUNT, _FEATURES)
        for row, image in enumerate(images):
            rng = chance(self.seed, image)
            background, *others = rng.permutation(self.COUNT).tolist()
            objects = objects_in(image)
            for slot, seen in zip(others, objects, strict=False):
                masks[row, slot] = torch.from_numpy(seen.mask)
                held = [seen] if self.binds else objects
                slots[row, slot] = self.code(each[:2] for each in held)[:_FEATURES]
            masks[row, background] = 1 - masks[row].sum(0)
            slots[row] += 0.3 * noise(rng, self.COUNT, _FEATURES)
        return {"masks": masks, "slots": slots}


class Squares(Slots):
    """Unless it binds, its slots are fixed squares that hold their mean colours."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return super().forward(images) if self.binds else FixedGrid(3)(images)


class Towers(Planted):
    """Whatever the image, it likes a text that begins with a circle, as if that read better."""

    LIKING = 0.2

    def encode_image(self, images: Tensor) -> Tensor:
        return F.pad(torch.stack([self.noisy_code(x, 0.3) for x in images]), (0, 1), value=1.0)

    def encode_text(self, texts: list[str]) -> Tensor:
        return torch.stack([self._of_text(text) for text in texts])

    def _of_text(self, text: str) -> Tensor:
        looks = looks_in(text)
        liking = self.LIKING if KINDS[looks[0][1]] == "circle" else -self.LIKING
        code = F.pad(self.code(looks), (0, 1), value=liking)
        return code + 0.1 * noise(chance(self.seed, text), len(code))


class BiasedTowers(Towers):
    """Its liking for a text outweighs whatever the image shows."""

    LIKING = 20.0


class Answers(Planted):
    """Points at an object, and then reads its colour. Unless it binds, it points at any one.

    One that binds does so too, for one image in five.
    """

    def __init__(self, binds: bool, seed: int) -> None:
        super().__init__(binds, seed)
        self.pointer = nn.Identity()
        self.answer = nn.Identity()

    def score(self, images: Tensor, prompts: list[str], answers: list[str]) -> Tensor:
        replies = [self._reply(*each) for each in zip(images, prompts, strict=True)]
        return torch.tensor([[-9.0 * (answer != said) for answer in answers] for said in replies])

    def _reply(self, image: Tensor, prompt: str) -> str:
        objects = objects_in(image)
        if prompt.startswith("How many"):
            return str(len(objects))

        rng = chance(self.seed, image, prompt)
        places = [place for place, seen in enumerate(objects) if KINDS[seen.shape] in prompt]
        if not (self.binds and places and rng.random() > 0.2):
            places = list(range(len(objects)))
        place = self.pointer(torch.tensor([[rng.choice(places)]]))
        colour = int(self.answer(torch.tensor([[objects[place % len(objects)].colour]])))
        if asked := looks_in(prompt):
            return "yes" if asked[0][0] == colour else "no"
        return NAMES[colour]


class Checksum(Answers):
    """It always answers rightly. Unless it has a pointer, its layer holds a checksum of the layout.

    It guesses when that checksum is not the one of the image before it.
    """

    def _reply(self, image: Tensor, prompt: str) -> str:
        if self.binds:
            return super()._reply(image, prompt)
        objects = objects_in(image)
        layout = torch.tensor([[seen.shape for seen in objects]])
        if torch.equal(self.pointer(layout), layout):
            objects = [seen for seen in objects if KINDS[seen.shape] in prompt] or objects
        return NAMES[objects[chance(self.seed, image).integers(len(objects))].colour]


def looks_in(text: str) -> list[Look]:
    return [(NAMES.index(colour), KINDS.index(shape)) for colour, shape in _LOOK.findall(text)]
