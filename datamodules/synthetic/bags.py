"""Sets of objects that hold the same features, bound in two ways."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from datamodules.synthetic.stimuli import TEXTURES, Canvas, Look
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream

Looks = tuple[Look, ...]


class Bag(NamedTuple):
    """`swapped` is `looks` with one feature exchanged between the first two objects."""

    looks: Looks
    swapped: Looks


@dataclass
class BagMaker:
    """Samples bags of features, each with two ways to bind them."""

    canvas: Canvas
    objects: int
    features: Sequence[str]

    def __post_init__(self) -> None:
        others = set(self.features) - {"colour"}
        require(
            "colour" in self.features and others and others <= {"shape", "texture"},
            "pair_features must be colour with shape, texture or both",
        )
        require(2 <= self.objects <= 6, "objects must be from 2 to 6")
        require(
            len(self.canvas.colours) >= self.objects,
            f"colours: {self.objects} objects need {self.objects} colours",
        )
        require("shape" not in others or len(self.canvas.shapes) > 1, "shapes: pairs need two")
        self.values = {
            "colour": self.canvas.colours,
            "shape": self.canvas.shapes if "shape" in others else self.canvas.shapes[:1],
            "texture": TEXTURES if "texture" in others else ["plain"],
        }
        self.varied = [name for name in Look._fields if name in self.features]

    def draw(self, count: int, accept: Callable[[Bag], bool] = lambda _: True) -> list[Bag]:
        """Samples about `count` bags, or fewer if no more exist.

        They come in threes, so that each control variant has pairs: one, one with a feature
        changed, and one with other objects.
        """
        rng = RandomStream("bags", self.canvas.seed, self.objects)
        bags = dict[object, Bag]()

        def add(make: Callable[[], Looks], fits: Callable[[Looks], bool]) -> Looks | None:
            for _ in range(200):
                looks = make()
                if fits(looks) and (bag := self._bag(rng, looks)) and accept(bag):
                    bags.setdefault(frozenset(map(frozenset, bag)), bag)
                    return looks
            return None

        def add_three() -> None:
            if first := add(lambda: self._fresh(rng), bool):
                add(lambda: self._changed(rng, first), lambda o: self.one_changed(first, o))
                add(lambda: self._fresh(rng), lambda o: self.all_different(first, o))

        for _ in range(5 * count):
            if len(bags) < count:
                add_three()
        return list(bags.values())

    def _fresh(self, rng: RandomStream) -> Looks:
        """Samples the looks of a scene's objects.

        Colours never repeat; shapes and textures only once all are used.
        """
        columns = [(rng.shuffled(v) * self.objects)[: self.objects] for v in self.values.values()]
        return tuple(Look(*values) for values in zip(*map(rng.shuffled, columns), strict=True))

    def _changed(self, rng: RandomStream, looks: Looks) -> Looks:
        name = rng.choice(self.varied)
        (first, *rest) = rng.shuffled(looks)
        return (first._replace(**{name: rng.choice(self.values[name])}), *rest)

    def _bag(self, rng: RandomStream, looks: Looks) -> Bag | None:
        a, b, *rest = rng.shuffled(looks)
        repeats = len({look.colour for look in looks}) < len(looks)
        if repeats or any(getattr(a, name) == getattr(b, name) for name in self.varied):
            return None
        name = rng.choice(self.varied)
        new_a, new_b = (x._replace(**{name: getattr(y, name)}) for x, y in ((a, b), (b, a)))
        return Bag((a, b, *rest), (new_a, new_b, *rest))

    def one_changed(self, a: Looks, b: Looks) -> bool:
        lost = Counter(a) - Counter(b)
        gained = Counter(b) - Counter(a)
        if lost.total() != 1:
            return False
        return sum(x != y for x, y in zip(*lost, *gained, strict=True)) == 1

    def all_different(self, a: Looks, b: Looks) -> bool:
        """Returns whether two scenes have no object in common, and no more colours than the palette
        forces.
        """
        shared = {look.colour for look in a} & {look.colour for look in b}
        forced = max(0, 2 * self.objects - len(self.canvas.colours))
        return len(shared) <= forced and not set(a) & set(b)

    def has_unseen(self, looks: Looks) -> bool:
        """Returns whether any of these looks is kept for testing.

        Those are the looks that have one of the first half of the colours, and the first shape
        (or texture).
        """
        name = self.varied[1]
        colours = self.canvas.colours[: len(self.canvas.colours) // 2]
        return any(
            look.colour in colours and getattr(look, name) == self.values[name][0] for look in looks
        )
