"""Runs small, independent fits side by side: one of them cannot keep several cores busy."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
_MOST = 4  # beyond this, threads wait for Python's lock


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Works like `map`, with torch's threads shared out among the calls."""
    threads = torch.get_num_threads()
    if (workers := min(threads, len(items), _MOST)) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers, "probe", torch.set_num_threads, (threads // workers,))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
