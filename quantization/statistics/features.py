"""Per-feature statistics: counts, extremes, moments and the sketch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..kernels.jit import fastmath_kernel, frozen
from ..kernels.memory import transpose
from .distribution import Distribution
from .sketch import Sketch
from .summary import Summary
from .tally import MAX_ROWS, Tally

# Features are tallied and combined in blocks of this many, which bounds an accumulator at about 6 MB.
BLOCK_WIDTH = 128
_CHUNK_ROWS = 8192
_ARRAYS = ("count", "missing", "infinite", "zeros", "minimum", "maximum", "mean", "squares")


@dataclass(eq=False)
class FeatureStats(Summary):
    """Arrays with one entry per feature. `count`, the extremes and the moments cover finite values only.

    `mean` and `squares` (the sum of squared deviations) are float sums, whose last digits depend on the order of
    the rows. They feed reports. A codec derives from `distribution`, which does not.
    """

    kind = "features"
    count: np.ndarray
    missing: np.ndarray
    infinite: np.ndarray
    zeros: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    sketch: Sketch

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "FeatureStats":
        return cls(**{name: plain[name] for name in _ARRAYS}, sketch=Sketch.from_plain(plain["sketch"]))

    @classmethod
    def concatenate(cls, blocks: Sequence["FeatureStats"]) -> "FeatureStats":
        """Statistics of different features, side by side."""
        arrays = {name: np.concatenate([getattr(block, name) for block in blocks]) for name in _ARRAYS}
        return cls(**arrays, sketch=Sketch.concatenate([block.sketch for block in blocks]))

    def __len__(self) -> int:
        return len(self.count)

    @property
    def variance(self) -> np.ndarray:
        """The population variance of each feature's finite values. Exactly 0 for a constant."""
        return np.where(self.minimum < self.maximum, self.squares / np.maximum(self.count, 1), 0.0)

    @cached_property
    def exact_mean(self) -> np.ndarray:
        """float32 means from the sketch, the same for any order of the rows. 0 where there is no value."""
        return np.array([self.distribution(j).mean for j in range(len(self))], np.float32)

    def distribution(self, feature: int) -> Distribution:
        """One feature's finite values, as reconstructed from the sketch."""
        bins, shift = self.sketch.feature_bins(feature), int(self.sketch.shifts[feature])
        return Distribution.of_bins(bins, shift, float(self.minimum[feature]), float(self.maximum[feature]))

    def merge(self, other: "FeatureStats") -> "FeatureStats":
        count = self.count + other.count
        delta, share = other.mean - self.mean, other.count / np.maximum(count, 1)
        return FeatureStats(
            count=count,
            missing=self.missing + other.missing,
            infinite=self.infinite + other.infinite,
            zeros=self.zeros + other.zeros,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
            mean=self.mean + delta * share,
            squares=self.squares + other.squares + delta**2 * self.count * share,
            sketch=self.sketch.merge(other.sketch),
        )

    def filled(self, fill: np.ndarray) -> "FeatureStats":
        """The statistics after replacing missing values by `fill[j]`. A NaN in `fill` leaves that feature as it is."""
        count = np.where(np.isnan(fill), 0, self.missing)
        return replace(self.with_repeats(np.nan_to_num(fill), count), missing=self.missing - count)

    def with_repeats(self, value: np.ndarray, count: np.ndarray) -> "FeatureStats":
        """The statistics with `count[j]` more copies of `value[j]` in each feature."""
        low, high, zero = np.where(count, value, np.inf), np.where(count, value, -np.inf), np.zeros_like(count)
        sketch = Sketch.of_repeats(value, count)
        return self.merge(FeatureStats(count, zero, zero, count * (value == 0), low, high, value, zero, sketch))

    def take(self, features: np.ndarray) -> "FeatureStats":
        """The statistics of some features, which may repeat."""
        arrays = {name: getattr(self, name)[features] for name in _ARRAYS}
        return FeatureStats(**arrays, sketch=self.sketch.take(features))


class FeatureCollector:
    """Gathers `FeatureStats` for features `first` to `first + width` of each matrix."""

    def __init__(self, first: int, width: int) -> None:
        self._columns = slice(first, first + width)
        self._sketch = Sketch.empty(width)
        self._tally = Tally(self._sketch.shifts)
        self._counts = np.zeros((4, width), np.int64)
        self._extremes = np.tile(np.array([[0x7F800000], [-0x7F800000]], np.int32), width)
        self._moments = np.zeros((2, width))

    def add(self, x: np.ndarray) -> None:
        """Add float32 `[rows, all features]` with any strides."""
        block = x[:, self._columns]
        (row_stride, column_stride), rows = block.strides, len(block)
        if block.T.flags.c_contiguous and rows <= MAX_ROWS:
            self._add_columns(block.T, rows)
            return
        if row_stride == 4 and column_stride % 4 == 0 and rows <= min(column_stride // 4, MAX_ROWS):
            # Including the gaps between the columns makes them one contiguous array. No kernel reads the gaps.
            self._add_columns(as_strided(block.T, (block.shape[1], column_stride // 4), (column_stride, 4)), rows)
            return
        # The padding keeps the columns out of each other's cache sets.
        columns = np.empty((block.shape[1], min(len(block), _CHUNK_ROWS) + 16), np.float32)
        for start in range(0, len(block), _CHUNK_ROWS):
            chunk = block[start : start + _CHUNK_ROWS]
            transpose(chunk if chunk.strides[1] == 4 else np.ascontiguousarray(chunk), columns[:, : len(chunk)])
            self._add_columns(columns, len(chunk))

    def _add_columns(self, columns: np.ndarray, rows: int) -> None:
        if self._tally.rows + rows > MAX_ROWS:
            self._sketch = self._sketch.merge(self._tally.sketch())
            self._tally = Tally(self._sketch.shifts)
        columns = frozen(columns)
        self._tally.add(columns, rows)
        _add_moments(columns, columns.view(np.int32), rows, self._counts, self._extremes, self._moments)

    def result(self) -> FeatureStats:
        """The statistics so far."""
        count, missing, infinite, zeros = self._counts.copy()
        minimum, maximum = np.abs(self._extremes).view(np.float32) * np.sign(self._extremes).astype(np.float32)
        mean, squares = self._moments.copy()
        sketch = self._sketch.merge(self._tally.sketch())
        return FeatureStats(count, missing, infinite, zeros, minimum, maximum, mean, squares, sketch)


@fastmath_kernel
def _add_moments(
    columns: np.ndarray, as_bits: np.ndarray, rows: int, counts: np.ndarray, extremes: np.ndarray, moments: np.ndarray
) -> None:
    """Extremes are kept as signed magnitude bits, which order as the floats do and vectorise."""
    infinity = np.int32(0x7F800000)
    for feature in range(len(columns)):
        values, bits = columns[feature], as_bits[feature]
        low, high = extremes[0, feature], extremes[1, feature]
        finite = missing = zeros = np.int32(0)
        for i in range(rows):
            magnitude = np.int32(bits[i] & 0x7FFFFFFF)
            signed = np.int32(-magnitude) if bits[i] < 0 else magnitude
            finite = np.int32(finite + (magnitude < infinity))
            missing = np.int32(missing + (magnitude > infinity))
            zeros = np.int32(zeros + (magnitude == 0))
            low = min(low, signed if magnitude < infinity else infinity)
            high = max(high, signed if magnitude < infinity else np.int32(-infinity))
        extremes[0, feature], extremes[1, feature] = low, high
        prior_count = counts[0, feature]
        counts[0, feature] += finite
        counts[1, feature] += missing
        counts[2, feature] += rows - finite - missing
        counts[3, feature] += zeros
        if finite == 0:
            continue
        # Sums are taken around the mean so far, or the first value, so that a large offset cancels nothing.
        pivot = moments[0, feature]
        if prior_count == 0:
            first = 0
            while bits[first] & 0x7FFFFFFF >= infinity:
                first += 1
            pivot = np.float64(values[first])
        total = squares = 0.0
        for i in range(rows):
            delta = np.float64(values[i]) - pivot if np.int32(bits[i] & 0x7FFFFFFF) < infinity else 0.0
            total += delta
            squares += delta * delta
        moments[0, feature] = pivot + total / (prior_count + finite)
        moments[1, feature] += squares - total * total / (prior_count + finite)
