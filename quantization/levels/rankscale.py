"""The levels of `--goal model`: k-means on a scale that adds a feature's value and its rank."""

from dataclasses import dataclass

import numpy as np

from ..base.serialization import checked_array
from ..forms.thresholds import midpoints
from ..statistics.distribution import Distribution
from .codebooks import Codebook, best_partition, pad_levels

_KNOTS = 64
# Zero is common from this share on.
_COMMON_SHARE = 0.05
# A sentinel occurs at least this often, among this many distinct values at an end.
_MIN_SENTINEL_COUNT, _SENTINEL_DEPTH = 4, 4
# A spike is this many times as frequent as its neighbours. From this share on, it needs no gap to be a sentinel.
_SPIKE_FACTOR, _SPIKE_SHARE = 4, 0.005
_FEW_VALUES = 16
# Far more than the scale's spread of 1, so that no class spans such a gap.
_FORCED_GAP = 100.0


@dataclass(eq=False)
class RankScale:
    """Maps x to `slope * asinh((x - center) / unit)` plus its rank, interpolated between `knots`.

    The first term is linear across the bulk of the values and logarithmic in the tails. On the fitted values, without
    sentinels, the two terms have equal variance and their sum has a variance of 1. Weighting either twice as much
    cost boosted trees a little more accuracy, and so did a first term that is linear throughout.
    """

    center: float
    unit: float
    slope: float
    knots: np.ndarray
    ranks: np.ndarray

    def __post_init__(self) -> None:
        self.knots = checked_array("knots", self.knots, np.float32, None)
        self.ranks = checked_array("ranks", self.ranks, np.float32, len(self.knots))

    @classmethod
    def fit(cls, values: Distribution) -> "RankScale":
        """The scale of a feature. If it has under two distinct values, that is the `asinh` term alone."""
        if len(values) < 2:
            return cls(values.mean, abs(values.mean) or 1.0, 1.0, np.zeros(1), np.zeros(1))
        shares = values.count / values.total
        ends = np.cumsum(shares)
        # The rank jumps at a frequent value, so its neighbours are knots too.
        frequent = np.flatnonzero(shares > 1 / _KNOTS)
        at = np.r_[np.searchsorted(ends, np.linspace(0, 1, _KNOTS + 1)), frequent - 1, frequent + 1, len(values)]
        at = np.unique(at.clip(0, len(values) - 1))
        knots, ranks = values.centers[at].astype(np.float32), (ends - shares / 2)[at]
        ordinary = values.where(~np.isin(np.arange(len(values)), _sentinels(values)))
        ordinary = ordinary if len(ordinary) > 1 else values
        center = float(ordinary.quantiles([0.5])[0])
        low, high = ordinary.where(ordinary.centers != center).quantiles([0.1, 0.9])
        unit = float(high - low or abs(high - center))
        value_term = np.arcsinh((ordinary.centers - center) / unit)
        rank_term = np.interp(ordinary.centers, knots, ranks)
        slope = np.sqrt(ordinary.variance_of(rank_term) / ordinary.variance_of(value_term))
        deviation = np.sqrt(ordinary.variance_of(slope * value_term + rank_term))
        return cls(center, unit, float(slope / deviation), knots, ranks / deviation)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The float64 positions of finite values on the scale."""
        x = np.asarray(x, np.float64)
        return self.slope * np.arcsinh((x - self.center) / self.unit) + np.interp(x, self.knots, self.ranks)


def rank_codebook(values: Distribution, scale: RankScale, codes: int) -> tuple[Codebook, float]:
    """Fit `codes` levels, and return them with the variance on `scale` that is left within their classes.

    A class is a run of the sketch's bins, and decodes to the mean of its values. No bin is divided, since it may hold
    one repeated value.
    """
    if len(values) <= codes:
        levels = pad_levels(values.centers if len(values) else np.zeros(1), codes).astype(np.float32)
        return _codebook(values, levels, midpoints(levels[:-1], levels[1:])), 0.0
    positions, shares = scale(values.centers), values.count / values.total
    is_zero = (np.abs(values.centers) < 1e-37) & (shares >= _COMMON_SHARE)
    starts = _class_starts(positions, shares, _forced_starts(values, is_zero, codes), codes)
    members = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
    # An outlier must not drag the mean of the ordinary values that share its class.
    is_inlier = np.isin(values.centers, values.without_outliers().centers)
    weights = shares * (is_inlier | ~np.logical_or.reduceat(is_inlier, starts)[members])
    levels = (np.add.reduceat(weights * values.centers, starts) / np.add.reduceat(weights, starts)).astype(np.float32)
    levels[members[is_zero]] = 0
    below, above = values.high[starts[1:] - 1].astype(np.float32), values.low[starts[1:]].astype(np.float32)
    edges = midpoints(below, above)
    means = np.add.reduceat(shares * positions, starts) / np.add.reduceat(shares, starts)
    return _codebook(values, levels, edges), float((shares * np.square(positions - means[members])).sum())


def _codebook(values: Distribution, levels: np.ndarray, edges: np.ndarray) -> Codebook:
    low, high = (values.low[0], values.high[-1]) if len(values) else (0.0, 0.0)
    return Codebook(levels, edges, low, high)


def _forced_starts(values: Distribution, is_zero: np.ndarray, codes: int) -> np.ndarray:
    """The bins that must start a class, so that a common zero and sentinels get codes that no other value shares.

    They are granted in that order, while at least one more code remains for the other values.
    """
    starts = {0}
    for index in [*np.flatnonzero(is_zero).tolist(), *_sentinels(values)]:
        if len(wanted := (starts | {index, index + 1}) - {len(values)}) < codes:
            starts = wanted
    return np.array(sorted(starts))


def _sentinels(values: Distribution) -> list[int]:
    """The bins of repeated values near either end that stand apart, such as -999, -1 or a cap. Most frequent first."""
    found: set[int] = set()
    for order in (np.arange(len(values)), np.arange(len(values))[::-1]):
        for outer in range(min(_SENTINEL_DEPTH, len(values) - 2), 0, -1):
            repeated = order[:outer][values.count[order[:outer]] >= _MIN_SENTINEL_COUNT]
            if order[outer - 1] in repeated and _stands_apart(values, order, outer):
                found.update(repeated.tolist())
                break
    return sorted(found, key=lambda index: (-values.count[index], index))


def _stands_apart(values: Distribution, order: np.ndarray, outer: int) -> bool:
    """Whether the first `outer` bins of `order` lie beyond a wide gap, are the only negatives, or end in a spike."""
    last, rest = order[outer - 1], values.where(np.sort(order[outer:]))
    gap = abs(values.centers[order[outer]] - values.centers[last])
    lowest, lower, upper, highest = rest.quantiles([0.01, 0.25, 0.75, 0.99])
    if gap > highest - lowest:
        return True
    if len(rest) <= _FEW_VALUES:  # Among so few, any value may look like a spike.
        return False
    if values.centers[last] < 0 <= rest.low[0]:
        return True
    others = np.r_[order[: outer - 1], order[outer : outer + _SENTINEL_DEPTH]]
    is_spike = values.count[last] >= _SPIKE_FACTOR * values.count[others].max()
    return bool(is_spike and (values.count[last] >= _SPIKE_SHARE * values.total or gap > upper - lower))


def _class_starts(positions: np.ndarray, shares: np.ndarray, forced: np.ndarray, codes: int) -> np.ndarray:
    """The first bin of each class. The search is over cells of bins, cut evenly by position and by rank."""
    steps, ends = np.linspace(0, 1, max(3 * codes, 128), endpoint=False), np.cumsum(shares)
    by_position = np.searchsorted(positions, positions[0] + steps * (positions[-1] - positions[0]))
    by_index = (steps * len(shares)).astype(np.int64)  # Ensures enough cells, even if a few bins hold most values.
    cells = np.unique(np.r_[forced, by_position, np.searchsorted(ends, steps), by_index])
    separated = positions + _FORCED_GAP * np.searchsorted(forced, np.arange(len(shares)), "right")
    separated -= (shares * separated).sum()
    return cells[best_partition(np.add.reduceat(shares, cells), np.add.reduceat(shares * separated, cells), codes)]
