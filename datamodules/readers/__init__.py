"""Readers for stored data: one file for each layout, and one table of them in `table.py`."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from datamodules.readers.opening import open_data
    from datamodules.readers.stored import StoredData

__all__ = ["StoredData", "open_data"]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__, submod_attrs={"stored": ["StoredData"], "opening": ["open_data"]}
)
