"""Who started this process, and as which rank. Free of torch, like the start of `mvba train`."""

import os
from typing import Literal, NamedTuple


class Launch(NamedTuple):
    """Says what started this process, and whether it is rank 0."""

    by: Literal["torchrun", "srun", "lightning"]
    is_first: bool
    processes: int | None = None


def launch() -> Launch:
    """Returns what started this process, and whether it is rank 0.

    Only the innermost launcher counts: torchrun ranks nodes by name, whatever SLURM's order.
    """
    get = os.environ.get
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return Launch("torchrun", not int(get("RANK", 0)), int(get("WORLD_SIZE", 1)))
    tasks = int(get("SLURM_STEP_NUM_TASKS", 1))
    # In the shell of `srun --pty`, the user's command is the only one of all those tasks.
    is_shell = get("SLURM_JOB_NAME") in ("bash", "interactive") or "SLURM_PTY_WIN_ROW" in os.environ
    if tasks > 1 and not is_shell:
        return Launch("srun", not int(get("SLURM_PROCID", 0)), tasks)
    node = get("NODE_RANK", get("GROUP_RANK", 0))
    return Launch("lightning", not int(get("LOCAL_RANK", 0)) and not int(node))
