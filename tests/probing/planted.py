"""Models whose binding is known, because they read the synthetic objects off the pixels."""

import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.planted.seeing import NAMES, objects_in
from datamodules.vocabulary import SHAPES

SLOTS = 9


class SlotCode(nn.Module):
    """Slots in a random order. Each holds one object, or with `apart` one feature of one."""

    def __init__(self, apart=False, width=11):
        super().__init__()
        self.apart = apart
        self.register_buffer("mixing", torch.eye(11) if width == 11 else torch.randn(11, width))

    def forward(self, images):
        slots = torch.zeros(len(images), SLOTS, 11)
        masks = torch.zeros(len(images), SLOTS, *images.shape[2:])
        for row, image in enumerate(images):
            order = np.random.default_rng(int(255 * image.sum())).permutation(SLOTS).tolist()
            for colour, shape, pixels in objects_in(image)[:4]:
                slot = order.pop()
                masks[row, slot] = torch.from_numpy(pixels)
                slots[row, slot, colour] = 1
                slots[row, order.pop() if self.apart else slot, 8 + shape] = 1
            masks[row, order.pop()] = 1 - masks[row].sum(0)
        return {"slots": slots @ self.mixing, "masks": masks}


class Conjunctions(nn.Module):
    """A bag of features, a count of each conjunction, and a place code that no answer needs."""

    def forward(self, images):
        counts = torch.zeros(len(images), 8, 3)
        for row, image in enumerate(images):
            for colour, shape, _ in objects_in(image):
                counts[row, colour, shape] += 1
        is_object = (images != images[:, :, :1, :1]).any(1, keepdim=True).float()
        places = 4 * F.adaptive_avg_pool2d(is_object, 8).flatten(1)
        return torch.cat([counts.flatten(1), counts.sum(1), counts.sum(2), places], 1)


class TwoLayers(nn.Module):
    """The last layer has the conjunctions from the first, or with `detour` from the image."""

    def __init__(self, detour):
        super().__init__()
        self.detour = detour
        self.first = Conjunctions()
        self.last = nn.Identity()

    def forward(self, images):
        code = self.first(images)
        return self.last((Conjunctions()(images) if self.detour else code)[:, :24].clone())


class Pointing(nn.Module):
    """Answers in three steps: which shape is asked for, where it is, and what colour is there."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Identity()
        self.asked = nn.Identity()
        self.pointer = nn.Identity()
        self.answer = nn.Identity()

    def score(self, images, prompts, answers):
        scenes = map(objects_in, self.seen(images))
        return torch.stack([self.reply(*x, answers) for x in zip(scenes, prompts, strict=True)])

    def reply(self, objects, prompt, answers):
        words = re.findall(r"\w+", prompt)
        looks = [(NAMES[colour], SHAPES[shape]) for colour, shape, _ in objects]
        if words[0] == "How":
            said = str(len(looks))
        elif words[0] == "Is":
            said = "yes" if self.is_there(tuple(words[-2:]), looks) else "no"
        else:
            shape = SHAPES[self.asked(torch.tensor([[SHAPES.index(words[-1])]]))]
            place = self.pointer(torch.tensor([[self.place_of(shape, looks)]]))
            said = NAMES[self.answer(torch.tensor([[objects[place][0]]]))]
        return torch.tensor([0.0 if answer == said else -9.0 for answer in answers])

    def is_there(self, look, looks):
        return look in looks

    def place_of(self, shape, looks):
        return [own for _, own in looks].index(shape)


class Unbound(Pointing):
    """It sees all features, and takes the leftmost object for whichever is asked about."""

    def is_there(self, look, looks):
        colours, shapes = zip(*looks, strict=True)
        return look[0] in colours and look[1] in shapes

    def place_of(self, shape, looks):
        return 0
