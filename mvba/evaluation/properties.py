"""The probe of object properties, as scores of an evaluation."""

import pandas as pd

from datamodules.scenes import SceneDataModule
from mvba.console import progress
from mvba.metrics import PROPERTY_KEYS
from mvba.predictor import Predictor
from probing.options import ProbeOptions


def property_accuracies(model: Predictor, data: SceneDataModule) -> pd.DataFrame:
    """Returns for each test image the share of objects whose class a linear head reads from their
    slot.
    """
    from probing.tasks.base import Subject  # slow to import, and rarely needed
    from probing.tasks.properties import property_rows

    options = ProbeOptions(cache=None)
    sizes = {"train": options.property_scenes, "val": options.property_scenes // 10}
    sizes["test"] = len(data.scenes("test"))
    with progress() as report:
        subject = Subject(model.as_backbone(), options, report)
        rows = property_rows(subject, data, sizes, is_brief=True)
    columns = {f"{row['property']}_accuracy": row["units"].test for row in rows if "units" in row}
    return pd.DataFrame(columns).filter(PROPERTY_KEYS)
