"""What the processes of a DDP run do together. Each function also works in a lone process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from datamodules.support.errors import InputError

T = TypeVar("T")


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(item: T) -> list[T]:
    """Every rank's item, on every rank."""
    items: list[Any] = [item] * place()[1]
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


def together(action: Callable[[], object]) -> None:
    """Run `action` on every rank. If it fails on one, it fails on all, so that none waits."""
    failure = None
    try:
        action()
    except InputError as error:
        failure = error
    for found in gather(failure):
        if found:
            raise found
