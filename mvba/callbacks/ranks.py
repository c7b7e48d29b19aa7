"""What the processes of a DDP run do together. Each function also works in a lone process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from datamodules.utils.errors import InputError

T = TypeVar("T")


def gather(item: T) -> list[T]:
    """Returns every rank's item, on every rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return [item]
    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def together(action: Callable[[], object]) -> None:
    """Runs `action` on every rank. If it fails on one, it fails on all, so that none waits."""
    failure = None
    try:
        action()
    except InputError as error:
        failure = error
    for any_failure in gather(failure):
        if any_failure:
            raise any_failure
