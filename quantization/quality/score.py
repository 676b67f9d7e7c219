"""One figure for a whole table's error."""

from collections.abc import Sequence

import numpy as np

from ..base.layout import Layout
from ..base.options import FeatureSettings
from ..levels.allocation import units


def table_error(
    layout: Layout, variance: np.ndarray, errors: np.ndarray, settings: Sequence[FeatureSettings] = ()
) -> float | None:
    """The table's normalized mean squared error, over the features that vary. None if none does, or an error is NaN.

    Features are weighted as in bit allocation: each by its variance, but the dimensions of a vector on one scale by
    their mean variance, so that an embedding's nearly constant dimension cannot dominate. With `settings`, the user's
    weights apply too, as they do to an error target.
    """
    varying = variance > 0
    if not varying.any() or not np.isfinite(errors[varying]).all():
        return None
    unit = units(layout, variance, [feature.one_scale for feature in settings] or [None] * layout.width)
    unit /= [feature.weight for feature in settings] or 1
    return float((errors / unit)[varying].sum() / (variance / unit).sum())


def scaled_table_error(
    layout: Layout, variance: np.ndarray, errors: np.ndarray, scaled_errors: np.ndarray
) -> float | None:
    """`table_error`, with each feature that has a scaled error (not NaN) judged by that."""
    return table_error(layout, variance, np.where(np.isnan(scaled_errors), errors, scaled_errors * variance))
