"""CLEVRTex: CLEVRTEX_VARIANT_N.png, its _flat.png and its JSON, among other render passes."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.names import splits_in, stem
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import Item
from datamodules.readers.clevr import clevr_properties
from datamodules.readers.folder import Folder
from datamodules.sample import Properties, Split
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json

_IMAGE = re.compile(r"(?:.*/)?(clevrtex(?:v2)?_[a-z]+)_(\d{6})\.png", re.IGNORECASE)


class ClevrTex(Folder):
    """Its official split: of each variant, the first tenth is the test set and the second the
    validation set. The variant `outd` is for testing alone.
    """

    description = "CLEVRTex"
    takes = "images background ignore"
    ids_last = False

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_flat = any(name.lower().endswith("_flat.png") for name in source.images)
        return (
            source.options.masks is None and has_flat and any(map(_IMAGE.fullmatch, source.images))
        )

    def records(self) -> list[Record]:
        source = self.source
        candidates = source.chosen("images", source.images) or source.images
        images = list(filter(_IMAGE.fullmatch, candidates))
        require(images, f"data.layout: no file below {self.root} is named CLEVRTEX_VARIANT_N.png")
        variants = sorted({match[1].lower() for match in map(_IMAGE.fullmatch, images) if match})
        require(
            len(variants) == 1 or source.options.protocol != "clevrtex",
            f"data.root: {self.root} holds {' and '.join(variants)}, which CLEVRTex's protocol "
            "keeps apart; name the folder of one",
        )
        files = {name.lower(): name for name in source.files}
        splits = {} if any(splits_in(images)) else self._official_splits(images)
        records = []
        for name in images:
            if (mask := files.get(f"{stem(name).lower()}_flat.png")) is None:
                raise InputError(f"{self.root / name}: has no _flat.png mask")
            scene = files.get(f"{stem(name).lower()}.json", "")
            records.append(Record(name, (mask,), splits.get(name, ""), classes=scene))

        unused = set(source.images) - set(images) - {record.mask for record in records}
        source.leave_out(sorted(unused), "a render pass, such as depth", is_expected=True)
        source.use_as_metadata(filter(None, (x.classes for x in records)), "it names the classes")
        return records

    def _official_splits(self, images: list[str]) -> dict[str, Split]:
        variants = defaultdict(list)
        splits = dict[str, Split]()
        for match in filter(None, map(_IMAGE.fullmatch, images)):
            variants[match[1].lower()].append((int(match[2]), match[0]))
        for variant, members in variants.items():
            if max(members)[0] != len(members) - 1:
                text = f"{variant} lacks images below {self.root}, so its official split is unknown"
                self.source.doubt("test", f"{text}; name the test images with data.test")
            for place, (_, name) in enumerate(sorted(members)):
                if variant.endswith("outd") or place < int(0.1 * len(members)):
                    splits[name] = "test"
                elif place < int(0.2 * len(members)):
                    splits[name] = "val"
                else:
                    splits[name] = "train"
        return splits

    def knows_instances(self, record: Record) -> bool:
        return True

    def mask_files(self, record: Record) -> Iterable[str]:
        return record.masks

    def read(self, record: Record) -> Item:
        return super().read(record)._replace(properties=self._properties(record))

    def classes(self, record: Record, ids: NDArray[np.integer]) -> dict[int, str]:
        properties = self._properties(record)
        return {key: str(own["shape"]) for key, own in properties.items() if "shape" in own}

    def _properties(self, record: Record) -> dict[int, Properties]:
        """Returns the properties of a scene's objects.

        An object's `index`, or else its place from 1, is its value in the mask.
        """
        scene = record.classes
        if not scene:
            return {}
        try:
            objects = enumerate(read_json(self.root / scene, 2**20)["objects"], 1)
            return {int(x.get("index", place)) + 1: clevr_properties(x) for place, x in objects}
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.root / scene}: not a CLEVRTex scene ({error!r})") from error
