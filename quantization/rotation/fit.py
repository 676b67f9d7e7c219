"""Fitting the rotated form to one group of features.

Each design is first fitted on part of the row sample and measured on the rest. The winner is fitted again on all rows,
unless the sample has extra rows, beside which the held-out ones would add little.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from ..forms.rotated import Rotated, standardize
from ..kernels.arrays import FLOAT32_MAX
from ..levels.feature_costs import FeatureCosts
from ..scheme import FitRequest
from ..statistics.covariance import Covariance
from ..statistics.sample import RowSample, WeightedRows
from .axes import Axes, Design
from .centroids import Clusters, subtract_nearest
from .gaussian import SCALAR_ERRORS
from .groups import SAMPLE, Group, require_part

# New rows may exceed the fitted extremes, so the clip range extends this share of the range beyond them.
_MARGIN = 0.25
# For each effort, the trellis's window and the most centroids. Encoding time grows with 2^window and with those.
_EFFORTS = {1: (8, 256), 2: (10, 4096), 3: (12, 4096)}
# Numbers of centroids to try, each with the sample size that it requires.
_MIN_ROWS_BY_CENTROIDS = {1: 0, 16: 128, 256: 1024, 4096: 2048}
# Up to this many bytes a trellis has little room to work, and a gain's bits are costly.
_SHORT_ROW_BYTES = 16
# A larger or slower design must lower the held-out error to this share.
_MAX_ERROR_RATIO = 0.99
# Finding centroids takes most of a fit and does not depend on the size, so the fits of one sample share them.
_TRIAL_AXES: WeakKeyDictionary[RowSample, dict[tuple[bytes, bool], dict[int, tuple[Axes, float]]]] = WeakKeyDictionary()


@dataclass
class Trial:
    """A design at some size, with each feature's held-out squared error in units of its scale."""

    design: Design
    errors: np.ndarray

    @property
    def error(self) -> float:
        """The error summed over features."""
        return float(self.errors.sum())


class RotationFitter:
    """Tries and fits rotated codes for `columns`, some or all of a group's features. `costs` weights the errors."""

    def __init__(self, request: FitRequest, costs: FeatureCosts, group: Group, columns: np.ndarray) -> None:
        self.group, self.columns = group, columns
        self._window, self._max_centroids = _EFFORTS[request.options.effort]
        statistics, scheme = request.statistics, request.options.scheme
        sample = require_part(statistics, SAMPLE, RowSample, scheme)
        covariance = require_part(statistics, group.part, Covariance, scheme)
        self._ranges, self._weight = _ranges(costs, columns), float(costs.weights[columns].max())
        self._placeholder = request.stats.exact_mean[columns]
        if request.fill is not None:
            self._placeholder = np.where(np.isnan(request.fill[columns]), self._placeholder, request.fill[columns])
        parts = sample.split()
        train, self._held_out = map(self._imputed, parts)
        rows = train.join(self._held_out)
        self._is_real = _real_values(parts[1], columns, statistics.padding[columns] > 0)
        if not len(train.rows) or not len(self._held_out.rows):  # Too few rows to spare any.
            rows = train = self._held_out = rows.join(WeightedRows(self._placeholder[None], np.ones(1)))
            self._is_real = None
        self._rows = WeightedRows(standardize(rows.rows, *self._ranges), rows.weights)
        self._train_rows, self._sample = len(train.rows), sample
        # The covariance has seen more rows, but it knows neither --fill nor which values are outliers.
        filled = request.fill is not None and statistics.features.missing[columns].any()
        beyond_core = sample.has_extra_rows or not sample.complete
        more_rows = beyond_core and covariance.rows * sample.distinct_share > sample.core_rows
        usable = more_rows and not filled and not costs.has_outliers[columns].any()
        self._covariance = covariance if usable else None
        inputs = b"".join(array.tobytes() for array in (columns, self._placeholder, *self._ranges))
        self._trial_axes_cache = _TRIAL_AXES.setdefault(sample, {}).setdefault((inputs, bool(usable)), {})
        self._trials: dict[tuple[Design, int], Trial] = {}

    def _imputed(self, sample: WeightedRows) -> WeightedRows:
        """The group's values as the encoder will see them, leaving out rows that have none."""
        rows = sample.rows[:, self.columns]
        filled, present = np.where(np.isnan(rows), self._placeholder, rows), ~np.isnan(rows).all(axis=1)
        return WeightedRows(np.ascontiguousarray(filled[present]), sample.weights[present])

    @cached_property
    def curve(self) -> np.ndarray:
        """The weighted error that `pca` would have on normal data at 0, 1, 2... bytes, up to 8 bits a feature."""
        gains = np.sort(self._trial_axes(1)[0].gains_per_bit(SCALAR_ERRORS), axis=None)
        floor = max(gains.sum() * SCALAR_ERRORS[-1], 1e-30)
        return self._weight * (floor + np.cumsum(np.r_[0, gains])[::-8])

    def weighted_error(self, trial: Trial) -> float:
        """A trial's error in the units of `FeatureCosts.errors`."""
        return self._weight * trial.error

    def best(self, size: int, trellis: bool) -> Trial:
        """The trial of least held-out error in `size` bytes. Without `trellis`, only plain `pca` is tried."""
        best = self._trial(Design(), size)
        for design in self._designs(size) if trellis else []:
            if (trial := self._trial(design, size)).error < _MAX_ERROR_RATIO * best.error:
                best = trial
        return best

    def segment(self, trial: Trial, size: int) -> Rotated:
        """The final fit of the trial's design."""
        trial_axes, smoothing = self._trial_axes(trial.design.centroids)
        if self._rows.has_frequent_row():
            # A frequent row's error is one draw that does not average out, and a new fit would draw it again.
            axes = trial_axes
        elif self._sample.has_extra_rows and (trial.design.centroids > 1 or self._covariance is None):
            axes = trial_axes
        elif trial.design.centroids == 1:
            axes = self._pca_axes(self._rows, self._covariance)
        else:
            clusters = Clusters.fit(self._rows, trial.design.centroids)
            axes = Axes.of_residuals(clusters.centroids(smoothing), clusters.residuals(smoothing))
        axes = replace(axes, variance=trial_axes.variance) if axes.undersampled else axes
        return self._segment(axes, trial.design, size, trial.errors)

    def _designs(self, size: int) -> list[Design]:
        rows, width = self._rows.rows.shape
        counts = [n for n, min_rows in _MIN_ROWS_BY_CENTROIDS.items() if rows >= min_rows and n <= self._max_centroids]
        if self._covariance and rows < 2 * width:  # Axes around centroids would have to come from the sample alone.
            counts = [1]
        gains_and_windows = [(4, self._window)]
        if size <= _SHORT_ROW_BYTES:
            gains_and_windows = [(0, 0), (0, self._window), (4, 0), (4, self._window)]
        designs = [Design(count, gain_bits, window) for count in counts for gain_bits, window in gains_and_windows]
        # A gain or a trellis needs a bit left for an axis. Only a centroid index alone may fill the row.
        return [d for d in designs if d.header_bits + (1 if d.gain_bits or d.window else 0) <= 8 * size]

    def _trial(self, design: Design, size: int) -> Trial:
        if (design, size) not in self._trials:
            segment = self._segment(self._trial_axes(design.centroids)[0], design, size, np.zeros(len(self.columns)))
            rows, weights = self._held_out
            packed, decoded = np.empty((len(rows), segment.size), np.uint8), np.empty_like(rows)
            segment.encode(rows, packed)
            segment.decode(packed, decoded)
            squares = np.square(segment.standardize(decoded) - segment.standardize(rows))
            if self._is_real is None:
                errors = np.average(squares, axis=0, weights=weights)
            else:
                errors = np.average(squares, axis=0, weights=weights[:, None] * self._is_real)
            self._trials[design, size] = Trial(design, errors)
        return self._trials[design, size]

    def _segment(self, axes: Axes, design: Design, size: int, errors: np.ndarray) -> Rotated:
        return Rotated(self.columns, *self._ranges, **axes.segment_fields(design, size), held_out_error=errors)

    def _trial_axes(self, count: int) -> tuple[Axes, float]:
        """Axes around `count` centroids, fitted without the held-out rows, and the centroids' best smoothing."""
        if count not in self._trial_axes_cache:
            train = self._rows.take(slice(self._train_rows))
            held_out = self._rows.take(slice(-len(self._held_out.rows), None))
            if count == 1:
                unseen, counts = self._sample.held_out_only()
                covariance = self._covariance and self._covariance.without(unseen[:, self.group.features], counts)
                axes, smoothing = self._pca_axes(train if covariance else self._with_extra(train), covariance), 0.0
            else:
                clusters = Clusters.fit(self._with_extra(train), count)
                if self._sample.has_extra_rows:
                    clusters = clusters.refined(held_out)
                smoothing = clusters.best_smoothing(held_out)
                axes = Axes.of_residuals(clusters.centroids(smoothing), clusters.residuals(smoothing))
                held_out = WeightedRows(subtract_nearest(held_out.rows, axes.centroids), held_out.weights)
            if self._sample.has_extra_rows:  # The core's residuals are enough for the gains and the tables.
                axes = replace(axes, residuals=axes.residuals.take(np.arange(self._train_rows)))
            if axes.undersampled:
                axes = replace(axes, variance=axes.held_out_variance(held_out))
            self._trial_axes_cache[count] = axes, smoothing
        return self._trial_axes_cache[count]

    def _with_extra(self, train: WeightedRows) -> WeightedRows:
        """Standardized training rows, followed by the sample's extra rows. Not cached, to save memory."""
        parts = map(self._imputed, self._sample.extra())
        extra = [WeightedRows(standardize(rows, *self._ranges), weights) for rows, weights in parts]
        return train.join(*extra) if extra else train

    def _pca_axes(self, rows: WeightedRows, covariance: Covariance | None) -> Axes:
        origin = np.zeros((1, len(self.columns)), np.float32)
        if covariance is None:
            return Axes.of_residuals(origin, rows)
        low, high, offset, scale = self._ranges
        moments = covariance.around(offset, np.searchsorted(self.group.features, self.columns))
        inverse = (low < high) / scale.astype(np.float64)
        distinct_rows = covariance.rows * self._sample.distinct_share
        return Axes.of_moments(moments * np.outer(inverse, inverse), distinct_rows, origin, rows)


def _real_values(held_out: WeightedRows, columns: np.ndarray, is_padded: np.ndarray) -> np.ndarray | None:
    """bool `[imputed rows, columns]`: the values that count in an error, or None for all. Padding is NaN in a sample.

    Its placeholders have almost no error, so with them a rarely filled position would seem far better than it is.
    """
    if not is_padded.any():
        return None
    is_nan = np.isnan(held_out.rows[:, columns])
    is_real = ~(is_nan & is_padded)[~is_nan.all(axis=1)]
    return np.asarray(is_real | ~is_real.any(axis=0))


def _ranges(costs: FeatureCosts, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Low, high, offset and scale. In units of `scale`, every feature's error has the largest feature's weight."""
    low, high, weights = costs.low[columns], costs.high[columns], costs.weights[columns]
    margin = _MARGIN * (high - low)
    # The margin must not extend a feature of one sign across zero.
    floor, ceiling = np.where(low >= 0, 0, -FLOAT32_MAX), np.where(high > 0, FLOAT32_MAX, 0)
    low, high = (low - margin).clip(min=floor), (high + margin).clip(max=ceiling)
    scale = np.sqrt(costs.units[columns] * weights.max() / weights).clip(1e-44, FLOAT32_MAX)
    return low.astype("f4"), high.astype("f4"), costs.mean[columns].astype("f4"), scale.astype("f4")
