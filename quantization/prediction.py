"""What a scheme would lose, from statistics alone."""

from dataclasses import dataclass

import numpy as np

from .codebooks import rounding_error
from .codec import Codec
from .fitting import fit_statistics
from .forms import Affine, Mask, Raw, Table
from .forms.rotated import Rotated
from .groups import SAMPLE, needed_part
from .layout import Layout
from .options import FitOptions
from .sample import RowSample
from .statistics import Statistics


@dataclass(eq=False)
class Prediction:
    """A codec, and each feature's mean squared error over its finite values, in its own units squared."""

    codec: Codec
    errors: np.ndarray
    """On the rows that the statistics describe."""
    held_out_errors: np.ndarray
    """On new rows like them. Higher than `errors` for a rotation, whose fit has seen the sample's rows."""


def predict(statistics: Statistics, layout: Layout, options: FitOptions) -> Prediction:
    """Fit a codec and predict its errors. Statistics that lack a part which that takes are a `ConfigError`.

    Features coded one by one are predicted from the sketch. Rotations were measured on rows held out of a trial fit.
    Any other form is measured on the row sample.
    """
    codec = fit_statistics(statistics, layout, options)
    stats = statistics.features if codec.fill is None else statistics.features.filled(codec.fill)
    errors, held_out = np.zeros(layout.width), np.zeros(layout.width)
    measured = None
    for segment in codec.segments:
        columns = segment.columns
        if isinstance(segment, Affine | Table):
            for feature, (levels, edges) in zip(columns, _rules(segment), strict=True):
                errors[feature] = held_out[feature] = rounding_error(stats.distribution(feature), levels, edges)
        elif not isinstance(segment, Mask | Raw):
            sample = needed_part(statistics, SAMPLE, RowSample, options.scheme)
            measured = _measure(codec, sample.rows) if measured is None else measured
            errors[columns] = held_out[columns] = measured[columns]
            if isinstance(segment, Rotated):
                held_out[columns] = segment.held_out_error * segment.scale.astype(np.float64) ** 2
                for feature, low, high in zip(columns, segment.low, segment.high, strict=True):
                    values = stats.distribution(feature)
                    beyond = values.centers - values.centers.clip(low, high)
                    held_out[feature] += (values.count * beyond**2).sum() / max(values.total, 1)
                seen = 1.0 if sample.complete else len(sample.rows) / statistics.rows
                errors[columns] = seen * measured[columns] + (1 - seen) * held_out[columns]
    return Prediction(codec, errors, held_out)


def _rules(segment: Affine | Table) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each column, the levels from the lowest values' to the highest's, and the edges between them."""
    all_levels = segment.levels()
    if segment.thresholds is None:
        return [(levels, (levels[:-1].astype(np.float64) + levels[1:]) / 2) for levels in all_levels]
    rules, ends = [], np.cumsum([len(levels) for levels in all_levels])
    for levels, end in zip(all_levels, ends, strict=True):
        edges, codes = (
            segment.thresholds.edges[end - len(levels) : end],
            segment.thresholds.codes[end - len(levels) : end],
        )
        reached = edges < np.inf
        rules.append((levels[codes[reached]], np.nan_to_num(edges[reached][1:])))
    return rules


def _measure(codec: Codec, rows: np.ndarray) -> np.ndarray:
    finite = np.isfinite(rows)
    decoded = codec.decode(codec.encode(rows))
    gaps = np.subtract(decoded, rows, out=np.zeros(rows.shape), where=finite, dtype=np.float64)
    return np.square(gaps).sum(axis=0) / np.maximum(finite.sum(axis=0), 1)
