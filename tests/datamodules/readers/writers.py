"""Writes scenes in each layout, with that format's own library where it has one.

A writer takes (split, number, scene) triples in any order, and `order`, which shuffles a list.
"""

import json
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from datamodules import DataOptions, SceneDataModule

SIZES = {"train": 20, "val": 4, "test": 7}
SHAPES = ["circle", "square", "triangle"]
COLOURS = np.array([(0, 0, 0), (9, 0, 9), (9, 200, 0), (70, 3, 4), (255, 0, 0)], np.uint8)


def drawn(seed=0, sizes=SIZES, side=16):
    data = SceneDataModule(DataOptions(image_size=side, seed=seed))
    return [(split, i, data.scenes(split)[i]) for split, n in sizes.items() for i in range(n)]


def opened(root="data", **options):
    return SceneDataModule(DataOptions(root=root, **{"image_size": 16, **options}))


def save(content, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(path, **options)


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def paletted(values, colours=COLOURS):
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def visible(scene):
    """Each object that shows: its label, pixels and class."""
    labels = np.unique(scene.mask[scene.mask > 0]).tolist()
    return [(n, scene.mask == n, scene.objects[n - 1].shape) for n in labels]


def class_mask(scene):
    return np.array([0, *(1 + SHAPES.index(x.shape) for x in scene.objects)])[scene.mask]


def in_folders(image, mask, paint=lambda scene: scene.mask.astype(np.uint8)):
    def write(each, order):
        for split, number, scene in each:
            save(scene.image, "data/" + image.format(split=split, n=number))
            save(paint(scene), "data/" + mask.format(split=split, n=number))
        put("data/.DS_Store", "")

    return write


def reordered_palette(scene):
    """As an optimiser saves it: the palette in an order of its own."""
    places = np.random.RandomState(int(scene.mask.sum())).permutation(5)
    return paletted(places[scene.mask], COLOURS[places.argsort()])


def voc(each, order):
    for split, number, scene in each:
        name = f"{split[:2]}{number}"
        save(scene.image, f"data/VOC2012/JPEGImages/{name}.png")
        save(paletted(scene.mask), f"data/VOC2012/SegmentationObject/{name}.png")
        save(paletted(class_mask(scene)), f"data/VOC2012/SegmentationClass/{name}.png")
    save(scene.image, "data/VOC2012/JPEGImages/without_a_mask.png")
    put("data/VOC2012/ImageSets/Main/train.txt", "without_a_mask\n")
    for split in SIZES:
        lines = [f"{split[:2]}{number}\r\n" for own, number, _ in each if own == split]
        put(f"data/VOC2012/ImageSets/Segmentation/{split}.txt", "".join(order(lines)))


def clevrtex(each, order):
    for split, number, scene in each:
        name = f"data/{split}/0/CLEVRTEX_full_{number:06}"
        save(scene.image, f"{name}.png")
        save(paletted(scene.mask), f"{name}_flat.png")
        save(scene.image // 2, f"{name}_albedo.png")
        objects = [{"index": n, "shape": x.shape} for n, x in enumerate(scene.objects, 1)]
        put(f"{name}.json", {"objects": order(objects)})


def movi(each, order):
    for split, number, scene in each:
        name = f"data/{split}/{number // 2:08}/{number % 2:08}"
        save(scene.image, f"{name}_image.png")
        for label in range(5):
            save(
                np.dstack([255 * (scene.mask == label)] * 3).astype("u1"),
                f"{name}_mask_{label:02}.png",
            )


def kubric(each, order):
    for split, number, scene in each:
        save(scene.image, f"data/{split}/{number // 2}/rgba_{number % 2:05}.png")
        save(scene.image // 2, f"data/{split}/{number // 2}/depth_{number % 2:05}.tiff")
        save(paletted(scene.mask), f"data/{split}/{number // 2}/segmentation_{number % 2:05}.png")


def cityscapes(each, order):
    """Each object is a car on a road."""
    for split, number, scene in each:
        city = {"train": "ulm", "val": "lindau", "test": "bonn"}[split]
        name = f"{split}/{city}/{city}_{number:06}_000019"
        instances = np.where(scene.mask, 25999 + scene.mask.astype(int), 7)
        classes = np.where(scene.mask, 26, 7)
        save(scene.image, f"data/leftImg8bit/{name}_leftImg8bit.png")
        save(instances.astype(np.uint16), f"data/gtFine/{name}_gtFine_instanceIds.png")
        save(classes.astype(np.uint8), f"data/gtFine/{name}_gtFine_labelIds.png")


def ade20k(each, order):
    """The images are PNG under ADE20K's suffix, so that their pixels come back exactly."""
    for split, number, scene in each:
        name = f"data/images/ADE/{split}/ADE_{split}_{number:08}"
        colours = np.dstack([0 * scene.mask, class_mask(scene), 50 * scene.mask])
        save(scene.image, f"{name}.jpg", format="PNG")
        save(colours.astype(np.uint8), f"{name}_seg.png")
        save(colours.astype(np.uint8) // 2, f"{name}_parts_1.png")


def compressed(pixels):
    encoded = rle.encode(np.asfortranarray(pixels, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def plain_runs(pixels):
    edges = np.flatnonzero(np.diff(np.r_[0, pixels.ravel("F")].astype(int)))
    return {"size": list(pixels.shape), "counts": np.diff(np.r_[0, edges, pixels.size]).tolist()}


def squares(pixels):
    return [[x, y, x + 1, y, x + 1, y + 1, x, y + 1] for y, x in np.argwhere(pixels).tolist()]


def _coco_files(each, order, kind, annotate, categories):
    for split in dict.fromkeys(split for split, *_ in each):
        images = []
        annotations = []
        for _, number, scene in (entry for entry in each if entry[0] == split):
            save(scene.image, f"data/{split}2017/{number}.png")
            about = dict(zip(("height", "width"), scene.mask.shape, strict=True))
            images.append({"id": 100 - number, "file_name": f"{number}.png", **about})
            annotations += [x | {"image_id": 100 - number} for x in annotate(split, number, scene)]
        content = {"images": order(images), "annotations": order(annotations)}
        put(f"data/annotations/{kind}_{split}2017.json", content | {"categories": categories})


def coco(each, order, encode=compressed):
    def annotate(split, number, scene):
        return [
            {
                "id": 10 * number + n,
                "segmentation": encode(pixels),
                "category_id": SHAPES.index(kind),
            }
            for n, pixels, kind in visible(scene)
        ]

    _coco_files(
        each, order, "instances", annotate, [{"id": n, "name": x} for n, x in enumerate(SHAPES)]
    )


def panoptic(each, order):
    def annotate(split, number, scene):
        ids = np.array([77, 3226956, 300, 70000, 5])
        pixels = np.dstack([ids[scene.mask] // 256**n % 256 for n in range(3)]).astype(np.uint8)
        save(pixels, f"data/annotations/panoptic_{split}2017/{number}.png")
        segments = [
            {"id": int(ids[n]), "category_id": SHAPES.index(x)} for n, _, x in visible(scene)
        ]
        segments = order([*segments, {"id": 77, "category_id": 9}])
        return [{"file_name": f"{number}.png", "segments_info": segments}]

    kinds = [{"id": n, "name": name, "isthing": 1} for n, name in enumerate(SHAPES)]
    _coco_files(
        each, order, "panoptic", annotate, [*kinds, {"id": 9, "name": "wall", "isthing": 0}]
    )


def clevr(each, order):
    scenes = {split: [] for split, *_ in each}
    for split, number, scene in each:
        save(scene.image, f"data/images/{split}/CLEVR_{split}_{number:06}.png")
        objects = [{"shape": kind, "mask": compressed(x)} for _, x, kind in visible(scene)]
        name = f"CLEVR_{split}_{number:06}.png"
        scenes[split].append({"image_filename": name, "objects": order(objects)})
    for split, found in scenes.items():
        put(f"data/scenes/CLEVR_{split}_scenes.json", {"scenes": found})


def yolo(each, order):
    """An object is one polygon: the squares of its pixels, each reached from one corner."""
    for split, number, scene in each:
        lines = []
        for _, pixels, kind in visible(scene):
            parts = squares(pixels)
            path = [
                x
                for part in parts
                for x in (
                    *parts[0][:2],
                    part[0],
                    parts[0][1],
                    *part,
                    *part[:2],
                    part[0],
                    parts[0][1],
                )
            ]
            lines.append(" ".join(map(str, [SHAPES.index(kind), *(x / len(pixels) for x in path)])))
        save(scene.image, f"data/images/{split}/{number}.png")
        put(f"data/labels/{split}/{number}.txt", "\n".join(order(lines)) + "\n")
    put("data/data.yaml", f"train: images/train\nval: images/val\nnames: {SHAPES}\n")


def youtube_vis(each, order):
    """Two scenes make a video, in which an object may be absent from a frame."""
    for split in dict.fromkeys(split for split, *_ in each):
        scenes = {number: scene for own, number, scene in each if own == split}
        videos = []
        annotations = []
        for video in {number // 2 for number in scenes}:
            numbers = sorted(number for number in scenes if number // 2 == video)
            names = [f"v{video}/{5 * (number % 2):05}.png" for number in numbers]
            for number, name in zip(numbers, names, strict=True):
                save(scenes[number].image, f"data/{split}/JPEGImages/{name}")
            videos.append({"id": video, "file_names": names, "width": 16, "height": 16})
            for label in range(1, 5):
                masks = [scenes[number].mask == label for number in numbers]
                outlines = [plain_runs(mask) if mask.any() else None for mask in masks]
                annotations.append({"id": label, "video_id": video, "segmentations": outlines})
        content = {"videos": order(videos), "annotations": annotations, "categories": []}
        put(f"data/{split}/instances.json", content)


def object_folders(each, order):
    for split, number, scene in each:
        video = f"{split}_{number // 2}x"
        save(scene.image, f"data/{split}/JPEGImages_24fps/{video}/{number % 2:05}.png")
        for label, pixels, _ in visible(scene):
            save(pixels, f"data/{split}/Annotations_6fps/{video}/{label:03}/{number % 2:05}.png")


def pair_lists(each, order):
    lines = {split: [] for split, *_ in each}
    for split, number, scene in each:
        paths = f"{split}/{number}.png", f"{split}annot/{number}.png"
        save(scene.image, f"data/{paths[0]}")
        save(scene.mask.astype(np.uint8), f"data/{paths[1]}")
        lines[split].append(" ".join(f"/elsewhere/{path}" for path in paths) + "\n")
    for split, own in lines.items():
        put(f"data/{split}.txt", "".join(own))


def hdf5(path, names, paint, picture=lambda scene: scene.image):
    def write(each, order):
        for split in dict.fromkeys(split for split, *_ in each):
            scenes = [scene for own, _, scene in sorted(each, key=lambda x: x[:2]) if own == split]
            Path(path.format(split)).parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(path.format(split), "a") as file:
                for name, make in zip(names, (picture, paint), strict=True):
                    file[name.format(split)] = np.stack(list(map(make, scenes)))

    return write


def layers(scene, first=0):
    return np.stack([255 * (scene.mask == k) for k in range(first, 5)]).astype(np.uint8)


def layers_with_a_gap(scene):
    found = layers(scene)
    found[0][tuple(np.argwhere(scene.mask == 0)[0])] = 0
    return found[..., None]


APART = "{split}/images/{n}.PNG", "{split}/masks/{n}.png"
BY_FOLDER = "data/{}/data.h5", ("image", "mask")
WRITERS = {
    "index masks": in_folders(*APART),
    "split_role folders": in_folders("{split}_images/{n}.png", "{split}_masks/{n}.png"),
    "role/split folders": in_folders("Images/{split}/a/{n}.png", "GroundTruth/{split}/a/{n}.png"),
    "in a telling folder": in_folders(*(f"instance_segmentation/{form}" for form in APART)),
    "a telling class": in_folders("{split}/normal/{n}.png", "{split}/normal/{n}_mask.png"),
    "named files": in_folders("{split}_img_{n}.png", "{split}_mask_{n}.png"),
    "colour masks": in_folders(*APART, lambda scene: COLOURS[scene.mask]),
    "colours on grey": in_folders(*APART, lambda scene: (COLOURS // 2 + 64)[scene.mask]),
    "spread greys": in_folders(
        *APART, lambda s: (255 - 50 * (s.mask - 1)).astype("u1") * (s.mask > 0)
    ),
    "16 bits": in_folders(*APART, lambda scene: (255 * scene.mask).astype(np.uint16)),
    "reordered palette": in_folders(*APART, reordered_palette),
    "voc": voc,
    "clevrtex": clevrtex,
    "movi": movi,
    "kubric": kubric,
    "cityscapes": cityscapes,
    "ade20k": ade20k,
    "coco": coco,
    "coco runs": lambda *given: coco(*given, plain_runs),
    "coco polygons": lambda *given: coco(*given, squares),
    "panoptic": panoptic,
    "clevr": clevr,
    "yolo": yolo,
    "youtube_vis": youtube_vis,
    "object folders": object_folders,
    "pair lists": pair_lists,
    "hdf5 groups": hdf5("data/all.hdf5", ("{}/imgs", "{}/masks"), lambda s: s.mask[..., None]),
    "hdf5 layers": hdf5(
        "data/{}.h5", ("image", "mask"), layers, lambda s: s.image.transpose(2, 0, 1) / 255
    ),
    "hdf5 object layers": hdf5(*BY_FOLDER, lambda scene: layers(scene, 1).transpose(1, 2, 0)),
    "hdf5 gap": hdf5(*BY_FOLDER, layers_with_a_gap),
    "hdf5 colours": hdf5(*BY_FOLDER, lambda scene: COLOURS[scene.mask]),
}
WITH_CLASSES = (
    "ade20k",
    "voc",
    "clevrtex",
    "coco",
    "coco runs",
    "coco polygons",
    "panoptic",
    "clevr",
    "yolo",
)
# The data of tests/fixtures/splits_v1.
AS_FIRST_READ = {
    "folder": in_folders("photos/{split}_x{n}.png", "photos/{split}_x{n}_mask.png"),
    "coco": lambda each, order: coco(
        [("all", n, x[2]) for n, x in enumerate(each)], lambda x: x[::-1]
    ),
    "hdf5": hdf5(*BY_FOLDER, layers),
}
