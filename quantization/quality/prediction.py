"""Predicting a scheme's error from statistics, without reading the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..codec import Codec
from ..errors import BadValueError
from ..fitting import fit_statistics, stats_to_fit
from ..forms import Affine, Mask, Raw, Table
from ..forms.rotated import Rotated
from ..levels.codebooks import rounding_error
from ..rotation.groups import SAMPLE, require_part
from ..statistics.features import FeatureStats
from ..statistics.sample import RowSample, WeightedRows
from ..statistics.table import Statistics
from .scaled import Scale, fitted_scales, rounding_rules, scaled_errors


@dataclass(eq=False)
class Prediction:
    """A codec, and each feature's predicted mean squared error over its finite values, in the feature's units.

    Args:
        codec: The fitted codec.
        errors: float64 `[width]`, on the rows that the statistics describe.
        held_out_errors: float64 `[width]`, on new rows from the same distribution. Higher than `errors` for a
            rotation, which was fitted on the sampled rows.
        scaled_errors: float64 `[width]`, the error over the variance on the scale that a feature was fitted on:
            a log scale, or that of `--goal model`. NaN for the other features.
    """

    codec: Codec
    errors: np.ndarray
    held_out_errors: np.ndarray
    scaled_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))


def predict(statistics: Statistics, layout: Layout, options: FitOptions) -> Prediction:
    """Fit a codec and predict its errors, without reading any rows.

    Features coded one by one are predicted from the sketch. A rotation's error was measured on held-out rows during the
    fit. Any other form is measured on the row sample.

    Args:
        statistics: The statistics of the rows.
        layout: The feature columns that they describe.
        options: The scheme and its options.

    Returns:
        The codec and its errors.

    Raises:
        ConfigError: The options are invalid, or the fit or prediction needs a statistic that was not gathered.
        DataError: There are no rows, or the scheme cannot represent their values.
    """
    codec = fit_statistics(statistics, layout, options)
    if not all(isinstance(segment, Affine | Table | Mask | Raw) for segment in codec.segments):
        require_part(statistics, SAMPLE, RowSample, options.scheme)
    scales = fitted_scales(codec, layout, options, stats_to_fit(statistics, layout, options))
    return predict_errors(codec, statistics, scales, with_fill=True)


def predict_errors(
    codec: Codec, statistics: Statistics, scales: Mapping[int, Scale] | None = None, *, with_fill: bool = False
) -> Prediction:
    """Predict the errors of a codec fitted on `statistics`. They are NaN where a row sample is needed but absent.

    With `with_fill`, the values that replace missing ones count too.
    """
    stats = statistics.features.filled(codec.fill) if with_fill and codec.fill is not None else statistics.features
    sample = statistics.parts.get(SAMPLE)
    errors, held_out, rules = np.zeros(codec.width), np.zeros(codec.width), rounding_rules(codec)
    measured, lossy = None, [segment for segment in codec.segments if not isinstance(segment, Mask | Raw)]
    for segment in lossy:
        columns = segment.columns
        if isinstance(segment, Affine | Table):
            for feature in columns.tolist():
                errors[feature] = held_out[feature] = rounding_error(stats.distribution(feature), *rules[feature])
        elif not isinstance(sample, RowSample):
            errors[columns] = held_out[columns] = np.nan
        else:
            measured = _sample_errors(codec, sample.weighted(), statistics.padding) if measured is None else measured
            errors[columns] = held_out[columns] = measured[columns]
            if isinstance(segment, Rotated):
                held_out[columns] = rotation_errors(segment, stats)
                distinct_rows = statistics.rows * sample.distinct_share
                seen = 1.0 if sample.complete else min(len(sample.rows) / distinct_rows, 1)
                errors[columns] = seen * measured[columns] + (1 - seen) * held_out[columns]
    cast_errors = statistics.cast_loss.errors(statistics.features)
    scaled = scaled_errors(rules, scales or {}, statistics)
    return Prediction(codec, errors + cast_errors, held_out + cast_errors, scaled)


def rotation_errors(segment: Rotated, stats: FeatureStats | None) -> np.ndarray:
    """Each column's mean squared error on rows held out of the fit. With `stats`, their saturated values count too."""
    errors = segment.held_out_error * segment.scale.astype(np.float64) ** 2
    if stats is None:
        return errors
    for index, feature in enumerate(segment.columns.tolist()):
        values = stats.distribution(feature)
        overshoot = values.centers - values.centers.clip(segment.low[index], segment.high[index])
        errors[index] += (values.count * overshoot**2).sum() / max(values.total, 1)
    return errors


def _sample_errors(codec: Codec, sample: WeightedRows, padding: np.ndarray) -> np.ndarray:
    rows, weights = sample
    finite = np.isfinite(rows)
    for matrix in codec.matrices:  # The sample has NaN for padding. A missing position adds no error either way.
        if not padding[matrix.span].any():
            continue
        rows = rows.copy()
        rows[:, matrix.span][matrix.spread(np.isnan(matrix.by_position(rows)).all(axis=2))] = 0
    try:
        decoded = codec.decode(codec.encode(rows))
    except BadValueError:  # Its row number would mean nothing. Pass 2 names the row, or skips it.
        return np.full(codec.width, np.nan)
    errors = np.subtract(decoded, rows, out=np.zeros(rows.shape), where=finite, dtype=np.float64)
    return weights @ np.square(errors) / np.where(finite.any(axis=0), weights @ finite, 1)
