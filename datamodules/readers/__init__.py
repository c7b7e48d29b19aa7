"""Recognises what `data.root` holds, and opens it."""

from pathlib import Path

from datamodules.options import DataOptions
from datamodules.readers import coco, folder, hdf5, published
from datamodules.readers.images import is_image, list_files
from datamodules.readers.stored import StoredData, split_up
from datamodules.support.errors import require

__all__ = ["StoredData", "open_data"]


def open_data(root: Path, options: DataOptions) -> StoredData:
    require(root.exists(), f"data.root: {root} does not exist")
    if root.is_file():
        require(
            root.suffix.lower() in (*hdf5.SUFFIXES, ".json"),
            f"data.root: {root} is not a folder, an HDF5 file or a COCO JSON file; "
            "unpack an archive first",
        )
        if root.suffix.lower() in hdf5.SUFFIXES:
            return split_up(hdf5.Hdf5([root]), options)
        return split_up(coco.Coco.beside(root), options)
    files = list_files(root)
    images = [name for name in files if is_image(name)]
    archives = [root / name for name in files if name.lower().endswith(hdf5.SUFFIXES)]
    if archives and not images:
        return split_up(hdf5.Hdf5(archives), options)
    require(images, f"data.root: {root} holds no images")
    if published.matches(files):
        return split_up(published.Published(root, files), options)
    if annotations := coco.annotation_files(root, files):
        return split_up(coco.Coco(root, annotations, images), options)
    return split_up(folder.Folder(root, images, files), options)
