"""Imports the W&B client, and finds out how it may be used without ever prompting."""

import logging
import os
from typing import Any

CONNECT_SECONDS = 20


def import_wandb() -> Any:
    """Returns the wandb module, with its own messages and its error reports turned off."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # it reports each lost message
    return wandb


def is_logged_in() -> bool:
    """Returns whether there is a key for the W&B server. The server is not asked.

    `wandb.login` cannot tell, since it returns False while any run is open.
    """
    settings = import_wandb().setup().settings
    from wandb.sdk.lib.wbauth import authenticate_session

    credentials = authenticate_session(host=settings.base_url, source="mvba", prompt=False)
    return credentials is not None


def open_api() -> Any:
    """Returns a `wandb.Api` that gives up on a silent server as soon as `wandb.init` does."""
    seconds = float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS))
    return import_wandb().Api(timeout=seconds)
