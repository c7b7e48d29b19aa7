"""The table of layouts. A new layout is one file and one row here."""

from datamodules.readers.ade20k import Ade20k
from datamodules.readers.base import Reader
from datamodules.readers.cityscapes import Cityscapes
from datamodules.readers.clevr import Clevr
from datamodules.readers.clevrtex import ClevrTex
from datamodules.readers.coco import Coco
from datamodules.readers.folder import Folder
from datamodules.readers.hdf5 import Hdf5
from datamodules.readers.migrate import CocoInOrder
from datamodules.readers.movi import Movi
from datamodules.readers.object_folders import ObjectFolders
from datamodules.readers.pair_lists import PairLists
from datamodules.readers.panoptic import Panoptic
from datamodules.readers.published import Published
from datamodules.readers.voc import Voc
from datamodules.readers.yolo import Yolo
from datamodules.readers.youtube_vis import YoutubeVis

LAYOUTS: dict[str, type[Reader]] = {  # the first that recognises the data reads it
    "hdf5": Hdf5,
    "published": Published,
    "clevrtex": ClevrTex,
    "youtube_vis": YoutubeVis,
    "coco": Coco,
    "coco_in_order": CocoInOrder,
    "panoptic": Panoptic,
    "clevr": Clevr,
    "cityscapes": Cityscapes,
    "ade20k": Ade20k,
    "movi": Movi,
    "object_folders": ObjectFolders,
    "voc": Voc,
    "yolo": Yolo,
    "pair_lists": PairLists,
    "folder": Folder,
}
