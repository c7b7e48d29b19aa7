"""Measures binding in any vision model: geometry, function and behaviour, layer by layer."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from probing.heads import MLPProbe, PairProbe
    from probing.intervention import intervene
    from probing.measures.binding import measure_binding
    from probing.measures.geometry import binding_score
    from probing.monitor import BindingMonitor
    from probing.pipeline import probe
    from probing.report import plot
    from probing.stored import load

__all__ = [
    "BindingMonitor",
    "MLPProbe",
    "PairProbe",
    "binding_score",
    "intervene",
    "load",
    "measure_binding",
    "plot",
    "probe",
]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "heads": ["MLPProbe", "PairProbe"],
        "intervention": ["intervene"],
        "measures.binding": ["measure_binding"],
        "measures.geometry": ["binding_score"],
        "monitor": ["BindingMonitor"],
        "pipeline": ["probe"],
        "report": ["plot"],
        "stored": ["load"],
    },
)
