"""How much of the machine is this job's."""

import os


def usable_cores() -> int:
    """Returns the cores that this process may use.

    `os.cpu_count()` is the node's, of which a cluster gives a job only some.
    """
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
