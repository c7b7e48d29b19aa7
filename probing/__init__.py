"""Measures binding in any vision model: geometry, function and behaviour, layer by layer."""

from typing import TYPE_CHECKING

from datamodules.lazy import lazy_names

if TYPE_CHECKING:
    from probing.figures import plot
    from probing.geometry import binding_score
    from probing.measure import measure_binding
    from probing.monitor import BindingMonitor
    from probing.pipeline import probe

__all__ = ["BindingMonitor", "binding_score", "measure_binding", "plot", "probe"]
__getattr__ = lazy_names(
    __name__,
    {
        "BindingMonitor": "monitor",
        "binding_score": "geometry",
        "measure_binding": "measure",
        "plot": "figures",
        "probe": "pipeline",
    },
)
