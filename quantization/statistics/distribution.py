"""One feature's distribution as reconstructed from its sketch, and the error of rounding it to given levels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..kernels.jit import i64, kernel, u32

# Values this many interquartile ranges from the median are outliers, if they are at most this share of the rows.
FENCE_WIDTH = 100
FENCE_SHARE = 0.005


@dataclass(eq=False)
class Distribution:
    """Sorted, disjoint float64 intervals, each with `count` values spread evenly over it. Many are single points."""

    low: np.ndarray
    high: np.ndarray
    count: np.ndarray

    @classmethod
    def of_bins(cls, bins: np.ndarray, shift: int, minimum: float, maximum: float) -> "Distribution":
        """Each bin becomes the widest interval that fits inside it and has its exact mean in the middle."""
        low, high, count = (np.empty(len(bins)) for _ in range(3))
        _intervals(bins, shift, minimum, maximum, low, high, count)
        return cls(low, high, count)

    def __len__(self) -> int:
        return len(self.count)

    @cached_property
    def total(self) -> float:
        """The number of values."""
        return float(self.count.sum())

    @cached_property
    def centers(self) -> np.ndarray:
        """The midpoint of each interval."""
        return (self.low + self.high) / 2

    @cached_property
    def mean(self) -> float:
        """The mean, or 0 if there are no values."""
        return float((self.centers * self.count).sum() / self.total) if len(self) else 0.0

    @property
    def variance(self) -> float:
        """The population variance, or 0 if there are no values."""
        return float(self.table[-1, 5] / self.total) if len(self) else 0.0

    @property
    def discrete(self) -> bool:
        """Whether every value is known exactly."""
        return bool((self.low == self.high).all())

    @cached_property
    def table(self) -> np.ndarray:
        """For kernels, around `mean`: low, high, count, then count, sum and sum of squares of all earlier intervals.

        A last row at infinity holds the totals.
        """
        table = np.empty((len(self) + 1, 6))
        _tabulate(*self._columns(), self.mean, table)
        return table

    def _columns(self) -> list[np.ndarray]:
        return [np.ascontiguousarray(array, np.float64) for array in (self.low, self.high, self.count)]

    def quantiles(self, shares: np.ndarray | list[float]) -> np.ndarray:
        """The values below which these shares of the rows lie."""
        if not len(self):
            raise IndexError("an empty distribution has no quantiles")
        values = np.asarray(np.reshape(shares, -1) * self.total, np.float64)
        _replace_ranks(*self._columns(), values)
        return values.reshape(np.shape(shares))[()]

    def count_below(self, edges: np.ndarray) -> np.ndarray:
        """How many values lie below each edge."""
        if not len(self):
            return np.zeros(len(edges))
        at = np.maximum(np.searchsorted(self.low, edges) - 1, 0)
        width, inside = self.high[at] - self.low[at], edges - self.low[at]
        share = np.divide(inside, width, out=(inside > 0).astype(np.float64), where=width > 0).clip(0, 1)
        return np.cumsum(self.count)[at] - self.count[at] * (1 - share)

    def error(self, levels: np.ndarray) -> float:
        """The mean squared error of rounding to the nearest of these ascending levels."""
        return squared_error(self.table, np.asarray(levels, np.float64) - self.mean) / max(self.total, 1)

    def variance_of(self, positions: np.ndarray) -> float:
        """The variance of a function of the values, given at each interval's midpoint."""
        shares = self.count / max(self.total, 1)
        return float((shares * np.square(positions - (shares * positions).sum())).sum())

    def where(self, keep: np.ndarray) -> "Distribution":
        """The intervals selected by the bool mask `keep`."""
        return Distribution(self.low[keep], self.high[keep], self.count[keep])

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Distribution":
        """The distribution after a function that never decreases."""
        return Distribution(function(self.low), function(self.high), self.count)

    def without_outliers(self) -> "Distribution":
        """Drop the few values so extreme that they would dominate a least-squares fit. Returns `self` if none is."""
        if len(self) <= 2:
            return self
        lower, median, upper = self.quantiles([0.25, 0.5, 0.75])
        reference, spread = self, upper - lower
        if max(median - self.low[0], self.high[-1] - median) < FENCE_WIDTH * spread:
            return self
        if not spread:  # Mostly one value, as in sparse data: take the quartiles of the other values.
            reference, mode = self.where((self.low != median) | (self.high != median)), median
            lower, median, upper = reference.quantiles([0.25, 0.5, 0.75])
            spread = (upper - lower) or abs(median - mode)
        fence, distance = FENCE_WIDTH * spread, np.abs(reference.centers - median)
        max_outliers = min(FENCE_SHARE * self.total, reference.total / 10)
        while fence > 0 and reference.count[distance > fence].sum() > max_outliers:
            fence *= FENCE_WIDTH  # A heavy tail is kept, and an outlier far beyond it is still dropped.
        keep = (np.abs(self.centers - median) <= fence) | (self.count > FENCE_SHARE * self.total)
        return self if keep.all() else self.where(keep)


@kernel
def _key_to_float(key: int) -> float:
    """The inverse of `float_keys`."""
    return np.float64(u32(key ^ (0x80000000 if key & 0x80000000 else 0xFFFFFFFF)).view(np.float32))


@kernel
def _intervals(
    bins: np.ndarray, shift: int, minimum: float, maximum: float, low: np.ndarray, high: np.ndarray, count: np.ndarray
) -> None:
    span = (1 << shift) - 1
    for k in range(len(bins)):
        first, last = _key_to_float(bins[k, 0] << shift), _key_to_float((bins[k, 0] << shift) + span)
        mean = min(max(first + (last - first) / max(span, 1) * (bins[k, 2] / bins[k, 1]), minimum), maximum)
        radius = min(mean - max(first, minimum), min(last, maximum) - mean)
        radius = radius if bins[k, 1] > 1 and radius > 0 else 0.0
        low[k], high[k], count[k] = mean - radius, mean + radius, bins[k, 1]


@kernel
def _replace_ranks(low: np.ndarray, high: np.ndarray, count: np.ndarray, ranks: np.ndarray) -> None:
    """Overwrite each rank with the value there. Ascending ranks take one pass over the intervals."""
    at, end, last = 0, count[0], -np.inf
    for k in range(len(ranks)):
        if not ranks[k] >= last:
            at, end = 0, count[0]
        last = ranks[k]
        while end < last and at + 1 < len(count):
            at += 1
            end += count[np.uint64(at)]
        ranks[k] = high[at] - (high[at] - low[at]) * (end - last) / count[at]


@kernel
def _tabulate(low: np.ndarray, high: np.ndarray, count: np.ndarray, mean: float, table: np.ndarray) -> None:
    rows = sums = squares = 0.0
    for k in range(len(count)):
        table[k, 0], table[k, 1], table[k, 2] = low[k] - mean, high[k] - mean, count[k]
        table[k, 3], table[k, 4], table[k, 5] = rows, sums, squares
        middle, width = (low[k] + high[k]) / 2 - mean, high[k] - low[k]
        rows, sums = rows + count[k], sums + count[k] * middle
        squares += count[k] * (middle * middle + width * width / 12)
    table[-1, 0], table[-1, 1], table[-1, 2] = np.inf, np.inf, 0.0
    table[-1, 3], table[-1, 4], table[-1, 5] = rows, sums, squares


@kernel
def moments_below(table: np.ndarray, at: int, edge: float) -> tuple[int, float, float, float]:
    """Count, sum and sum of squares below a finite `edge`, searching a `Distribution.table` from row `at` on.

    Also returns the row reached, where the search for a higher edge can start.
    """
    while at + 16 < len(table) and table[at + 16, 1] < edge:
        at += 16
    while table[at, 1] < edge:
        at += 1
    low, count, sums, squares = table[at, 0], table[at, 3], table[at, 4], table[at, 5]
    if low < edge:
        part, middle = table[at, 2] * (edge - low) / (table[at, 1] - low), (edge + low) / 2
        count += part
        sums += part * middle
        squares += part * (middle * middle + (edge - low) ** 2 / 12)
    return at, count, sums, squares


@kernel
def squared_error(table: np.ndarray, levels: np.ndarray) -> float:
    """The summed squared error of rounding a `Distribution.table` to ascending levels, given around its mean."""
    at = i64(0)
    error = count = sums = squares = 0.0
    for k in range(len(levels)):
        if k + 1 < len(levels):
            at, new_count, new_sums, new_squares = moments_below(table, at, (levels[k] + levels[k + 1]) / 2)
        else:
            new_count, new_sums, new_squares = table[-1, 3], table[-1, 4], table[-1, 5]
        error += (new_squares - squares) - levels[k] * (2 * (new_sums - sums) - levels[k] * (new_count - count))
        count, sums, squares = new_count, new_sums, new_squares
    return max(error, 0.0)
