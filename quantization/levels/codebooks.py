"""One feature's codebook of class means: one-dimensional k-means on its sketch."""

import heapq
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..forms.thresholds import Thresholds
from ..kernels.arrays import FLOAT32_MAX
from ..kernels.jit import i64, kernel
from ..statistics.distribution import Distribution, moments_below
from .ranges import mostly_zero


@dataclass
class Codebook:
    """2^b ascending float32 levels, the edges between them, and the range outside which a value counts as clipped."""

    levels: np.ndarray
    edges: np.ndarray
    low: float
    high: float

    @classmethod
    def fit(cls, values: Distribution, bits: int) -> "Codebook":
        """Fit `2**bits` class means. Outliers are ignored, unless every value can have an exact code."""
        inliers = values if is_lossless(values, bits) else values.without_outliers()
        if not len(inliers):
            inliers = Distribution(np.zeros(1), np.zeros(1), np.ones(1))
        levels = class_means(inliers, bits, mostly_zero(values)).astype(np.float32)
        edges = Thresholds.nearest([levels]).edges[1:]
        return cls(levels, edges, min(inliers.low[0], levels[0]), max(inliers.high[-1], levels[-1]))

    def with_missing_code(self) -> "Codebook":
        """Add a last code that decodes to NaN, and that no number reaches."""
        return replace(self, levels=np.r_[self.levels, np.nan], edges=np.r_[self.edges, np.nan])


def is_lossless(values: Distribution, bits: int) -> bool:
    """Whether there are enough codes to keep every distinct value exact."""
    return len(values) <= 1 << bits and values.discrete


def rounding_error(values: Distribution, levels: np.ndarray, edges: np.ndarray) -> float:
    """The mean squared error of mapping values between consecutive ascending `edges` to the matching level."""
    levels, edges = levels.astype(np.float64), edges.astype(np.float64)
    if values.discrete:  # Sums of squares would leave rounding noise where nothing is lost.
        errors = values.low - levels[np.searchsorted(edges, values.low, "right")]
        return float((values.count * errors**2).sum() / max(values.total, 1))
    count, sums, squares = _cell_moments(values, edges)
    levels -= values.mean
    return max(float((squares - levels * (2 * sums - levels * count)).sum()), 0.0) / values.total


def class_means(values: Distribution, bits: int, keep_zero: bool = False) -> np.ndarray:
    """The 2^bits ascending levels of least squared error. With `keep_zero`, one of them is zero."""
    size = 1 << bits
    if is_lossless(values, bits):
        return pad_levels(values.low, size)
    if not bits:
        return np.array([0.0 if keep_zero else values.mean])
    # With few rows to a level, the best levels for these rows leave holes where new rows will fall. A smooth
    # density then takes over. From size^2 / 4 rows on, it no longer lowered the error on held-out rows.
    smoothing = max(1 - (values.total - values.count.max()) / (size**2 / 4), 0.0)
    smooth = _smoothed(values, extend=smoothing > 0)
    edges = _candidate_edges(values, smooth, max(5 * size, 256))
    (count, total, _), (smooth_count, smooth_total, _) = _cell_moments(values, edges), _cell_moments(smooth, edges)
    count = (1 - smoothing) * count + smoothing * smooth_count
    total = (1 - smoothing) * total + smoothing * (smooth_total + smooth_count * (smooth.mean - values.mean))
    if keep_zero:  # A very large weight on zero holds its class's mean there.
        zero, weight = np.searchsorted(edges, 0), 1000 * values.total
        count[zero] += weight
        total[zero] -= weight * values.mean
    count, total = count[count > 1e-6], total[count > 1e-6]
    starts = best_partition(count, total, size)
    levels = values.mean + np.add.reduceat(total, starts) / np.add.reduceat(count, starts)
    if keep_zero:
        levels[np.abs(levels).argmin()] = 0
    return pad_levels(np.sort(levels.clip(smooth.low[0], smooth.high[-1])), size)


def best_partition(count: np.ndarray, total: np.ndarray, classes: int) -> np.ndarray:
    """The first cell of each of at most `classes` classes of least variance, from ordered cells' counts and sums."""
    starts = np.arange(min(classes, len(count)))
    if len(count) > classes:
        _partition(np.r_[0, np.cumsum(count)], np.r_[0, np.cumsum(total)], starts)
    return starts


def pad_levels(levels: np.ndarray, size: int) -> np.ndarray:
    """Pad to `size` levels by subdividing the widest gaps, which helps values not seen in the fit."""
    if len(levels) in (1, size):
        return np.resize(levels, size)
    gaps = [(low - high, low, high, 1) for low, high in pairwise(levels.tolist())]
    heapq.heapify(gaps)
    for _ in range(size - len(levels)):
        _, low, high, parts = gaps[0]
        heapq.heapreplace(gaps, ((low - high) / (parts + 1), low, high, parts + 1))
    inserted = [low + (high - low) * k / parts for _, low, high, parts in gaps for k in range(1, parts)]
    return np.sort(np.r_[levels, inserted])


def _smoothed(values: Distribution, extend: bool) -> Distribution:
    """Approximate the distribution as uniform between a few quantiles, which lie closer together in the tails.

    With `extend`, add a pseudo-row on each side, as far beyond the extreme as a new row might fall, but not past zero.
    """
    tail = 2.0 ** np.arange(1, 64) / values.total
    tail = tail[tail < 1 / 32]
    shares = np.r_[0, tail, np.arange(1, 32) / 32, 1 - tail[::-1], 1]
    knots = np.maximum.accumulate(values.quantiles(shares).clip(values.low[0], values.high[-1]))
    count = np.diff(shares) * values.total
    if extend:
        below, above = 2 * knots[0] - knots[3], 2 * knots[-1] - knots[-4]
        below = max(below, 0 if knots[0] >= 0 else -FLOAT32_MAX)
        above = min(above, 0 if knots[-1] <= 0 else FLOAT32_MAX)
        knots, count = np.r_[below, knots, above], np.r_[1, count, 1]
    return Distribution(knots[:-1], knots[1:], count)


def _candidate_edges(values: Distribution, smooth: Distribution, count: int) -> np.ndarray:
    """Candidate class boundaries: between distinct values, and spaced by the density's cube root (Panter-Dite)."""
    # Square roots, unlike cube roots, round the same on every machine, and 5/16 is near enough to a third.
    width = smooth.high - smooth.low
    density = np.sqrt(np.sqrt(smooth.count / np.where(width > 0, width, 1)))
    cumulative = np.r_[0, np.cumsum(width * density * np.sqrt(np.sqrt(density)))]
    edges = np.interp(np.arange(1, count) / count * cumulative[-1], cumulative, np.r_[smooth.low[0], smooth.high])
    if len(values) <= count // 2:
        edges = np.r_[edges, (values.high[:-1] + values.low[1:]) / 2]
    return np.unique(edges)


def _cell_moments(values: Distribution, edges: np.ndarray) -> np.ndarray:
    """`[3, len(edges) + 1]`: the count, sum and sum of squares between ascending edges, around `values.mean`."""
    below = np.zeros((3, len(edges) + 2))
    _moments_at(values.table, edges - values.mean, below)
    below[:, -1] = values.table[-1, 3:]
    return below[:, 1:] - below[:, :-1]


@kernel
def _moments_at(table: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    at = i64(0)
    for k in range(len(edges)):
        at, out[0, k + 1], out[1, k + 1], out[2, k + 1] = moments_below(table, at, edges[k])


@kernel
def _partition(count: np.ndarray, total: np.ndarray, starts: np.ndarray) -> None:
    """The first cell of each class, from cumulative counts and sums, by dynamic programming with Knuth's bounds."""
    cells, classes = len(count) - 1, len(starts)
    split, gain = np.zeros((classes, cells + 1), np.int32), np.zeros(cells + 1)
    for end in range(1, cells + 1):
        gain[end] = total[end] * total[end] / count[end]
    for k in range(1, classes):
        highest = cells - 1
        for end in range(cells, k, -1):  # Descending, so that `gain` below `end` still has one class fewer.
            highest = min(highest, end - 1)
            best, best_start = -1.0, highest
            for start in range(min(max(split[k - 1, end], k), highest), highest + 1):
                a, b = np.uint64(start), np.uint64(end)
                candidate = gain[a] + (total[b] - total[a]) ** 2 / (count[b] - count[a])
                best_start = start if candidate > best else best_start
                best = max(candidate, best)
            gain[end], split[k, end], highest = best, best_start, best_start
    end = cells
    for k in range(classes - 1, -1, -1):
        end = starts[k] = split[k, end]
