"""Train and compare the MVBA variants. `mvba.load` opens a trained run."""

from typing import TYPE_CHECKING

from datamodules.errors import InputError
from datamodules.lazy import lazy_names

if TYPE_CHECKING:
    from mvba.model.contract import check_contract
    from mvba.model.enhancement import Enhancer
    from mvba.model.network import Decomposition
    from mvba.training.checkpoint import load

__version__ = "0.1.0"
__all__ = ["Decomposition", "Enhancer", "InputError", "check_contract", "load"]
__getattr__ = lazy_names(
    __name__,
    {
        "Decomposition": "model.network",
        "Enhancer": "model.enhancement",
        "check_contract": "model.contract",
        "load": "training.checkpoint",
    },
)
