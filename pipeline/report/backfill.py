"""Figures that an earlier release did not store, or stored wrongly, made from the output's statistics."""

from typing import Any

import numpy as np

from ...quantization.quality.prediction import predict_errors
from ...quantization.quality.score import table_error
from ...quantization.statistics.table import Statistics
from ...storage import Fit
from ...storage.output.quality import Quality


def backfilled(quality: Quality, fit: Fit, statistics: Statistics) -> Quality:
    """A table's quality with its errors on new rows, and with no values lost to a zero that cannot occur."""
    table: dict[str, Any] = {}
    features: list[dict[str, Any]] = [{} for _ in quality.features]
    variance = statistics.source_variance
    if fit.layout.width and quality.held_out_nmse is None:
        prediction = predict_errors(fit.codec, statistics)
        predicted = {"held_out_nmse": prediction.held_out_errors}
        if not quality.measured and quality.nmse is None:
            predicted["nmse"] = prediction.errors
        for key, errors in predicted.items():
            table[key] = table_error(fit.layout, variance, errors)
            for changes, error in zip(features, errors / np.where(variance > 0, variance, np.inf), strict=True):
                changes[key] = float(error) if np.isfinite(error) else None
    for changes, feature, levels in zip(features, quality.features, fit.codec.levels(), strict=True):
        if feature.lost_share and not feature.zeros and levels is not None and 0 not in levels:
            changes["lost_share"] = 0.0
    updated = [feature.model_copy(update=changes) for feature, changes in zip(quality.features, features, strict=True)]
    return quality.model_copy(update=table | {"features": updated})
