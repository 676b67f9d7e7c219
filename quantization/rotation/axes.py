"""Principal axes, and the codes along them that fill a number of bytes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..kernels.matmul import Matmul
from ..levels.allocation import allocate_greedily
from ..levels.codebooks import class_means
from ..statistics.distribution import Distribution
from ..statistics.sample import WeightedRows
from .gaussian import SCALAR_ERRORS, TRELLIS_ERRORS, scalar_table, trellis_table

# Below this share of the largest variance an axis is rounding noise.
_NEGLIGIBLE = 1e-12
# With this many rows for each dimension, an eigenvalue is as good as a variance on held-out rows.
_RELIABLE_ROWS_PER_DIMENSION = 64
# An axis gets a fitted codebook if its skewness, or half its excess kurtosis, exceeds this on enough rows.
_NON_NORMAL_THRESHOLD, _MIN_SHAPE_ROWS = 0.4, 256
_SPIKE_SHARE = 0.05
_CHUNK_VALUES = 2**23
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class Design(NamedTuple):
    """A configuration of the rotated form: centroids, gain bits and trellis window. The default is plain `pca`."""

    centroids: int = 1
    gain_bits: int = 0
    window: int = 0

    @property
    def header_bits(self) -> int:
        """The bits that the centroid and gain indices take in each row."""
        return (self.centroids - 1).bit_length() + self.gain_bits


@dataclass(eq=False)
class Axes:
    """The principal axes of rows around their centroids. `basis` has an axis in each row, by descending `variance`."""

    centroids: np.ndarray
    basis: np.ndarray
    variance: np.ndarray
    residuals: WeightedRows
    """Sample rows minus their centroids."""
    undersampled: bool
    """Whether so few rows were seen that new ones will vary less along the first axes, and more along the last."""

    @classmethod
    def of_moments(cls, moments: np.ndarray, rows: float, centroids: np.ndarray, residuals: WeightedRows) -> "Axes":
        """Diagonalize a `[width, width]` second-moment matrix that was estimated from `rows` rows."""
        variance, vectors = np.linalg.eigh(moments)
        basis = vectors.T[::-1]
        signs = np.sign(basis[np.arange(len(basis)), np.abs(basis).argmax(axis=1)])  # Rounding must not flip an axis.
        basis = (basis * signs[:, None]).astype(np.float32)
        undersampled = rows < _RELIABLE_ROWS_PER_DIMENSION * len(basis)
        return cls(centroids, basis, variance[::-1].clip(0), residuals, undersampled)

    @classmethod
    def of_residuals(cls, centroids: np.ndarray, residuals: WeightedRows) -> "Axes":
        """Compute the axes from the sample's residuals alone."""
        rows, width = residuals.rows.shape
        scatter, step = np.zeros((width, width)), _CHUNK_VALUES // width
        for start in range(0, rows, step):
            chunk = residuals.take(slice(start, start + step))
            scaled = chunk.rows * np.sqrt(chunk.weights)[:, None]
            scatter += scaled.T @ scaled
        return cls.of_moments(scatter / residuals.weights.sum(), rows, centroids, residuals)

    def held_out_variance(self, held_out: WeightedRows) -> np.ndarray:
        """Estimate each axis's variance on new rows. Isotonic regression averages out the estimates' noise."""
        squares = np.square(Matmul(self.basis.T)(held_out.rows)[:, : len(self.basis)], dtype=np.float64)
        observed, rows = np.average(squares, axis=0, weights=held_out.weights), len(squares)
        return _isotonic_decreasing((rows * observed + 2 * self.variance) / (rows + 2))

    def gains_per_bit(self, errors: np.ndarray) -> np.ndarray:
        """`[axes, 8]`: the error reduction of each bit, for a code with these `errors` at unit variance."""
        return np.outer(np.where(self.variance > _NEGLIGIBLE * self.variance[0], self.variance, 0), -np.diff(errors))

    def segment_fields(self, design: Design, size: int) -> dict[str, Any]:
        """The fields of a `Rotated` segment of at most `size` bytes, except the per-column ones."""
        header_bits = design._replace(centroids=len(self.centroids)).header_bits
        unit_errors = TRELLIS_ERRORS if design.window else SCALAR_ERRORS
        widths = allocate_greedily(list(self.gains_per_bit(unit_errors)), 8 * size - header_bits)
        if header_bits < 8 * size:
            widths[0] = max(widths[0], 1)
        order = _trellis_order(widths) if design.window else np.flatnonzero(widths)
        bits, spread = widths[order], np.sqrt(self.variance[order]).clip(1e-12)
        gains, normalized = np.ones(1), self._coordinates[:, order] / spread.astype(np.float32)
        if design.gain_bits:
            rms = np.sqrt(np.square(normalized).mean(axis=1))
            min_gain, max_gain = np.clip(np.quantile(rms, [0.01, 1]), [0.05, 2.5], [0.4, 1000])
            gains = np.geomspace(min_gain, max_gain, 1 << design.gain_bits)
            normalized /= gains[np.searchsorted(gains[:-1] * gains[1:], rms**2), None]
        tables, table_keys, weights = {}, [], self.residuals.weights
        # A very frequent row makes a spike, which no Gaussian table suits, however small the sample.
        has_spike = weights.max() > _SPIKE_SHARE * weights.sum() + 2 * np.median(weights)
        enough_rows = not self.undersampled and len(weights) >= _MIN_SHAPE_ROWS
        may_fit_tables = not design.window and (has_spike or enough_rows)
        for axis, width in enumerate(bits.tolist()):
            fit_table = may_fit_tables and _is_non_normal(normalized[:, axis], weights)
            table_keys.append(key := (axis if fit_table else -1, width))
            if fit_table:
                points, inverse = np.unique(normalized[:, axis].astype(np.float64), return_inverse=True)
                tables[key] = class_means(Distribution(points, points, np.bincount(inverse, weights)), width)
            else:
                tables[key] = trellis_table(width, design.window) if design.window else scalar_table(width)
        starts = dict(zip(tables, accumulate(map(len, tables.values()), initial=0), strict=False))
        return {
            "centroids": self.centroids.clip(-_FLOAT16_MAX, _FLOAT16_MAX),
            "gains": gains,
            "basis": self.basis[order],
            "bits": bits,
            "spread": spread,
            "window": design.window,
            "starts": np.array([starts[key] for key in table_keys], np.int64),
            "values": np.concatenate([np.zeros(0), *tables.values()]),
        }

    @cached_property
    def _coordinates(self) -> np.ndarray:
        return Matmul(self.basis.T)(self.residuals.rows)


def _trellis_order(widths: np.ndarray) -> np.ndarray:
    """Order the coded axes by rising width, alternating large and small variances so that neighbours share bits.

    A trellis starts with few paths, which harms narrow axes least: descending widths had 3% to 5% more error.
    """
    order = []
    for width in range(1, 9):
        axes = np.flatnonzero(widths == width)
        order.append(np.c_[axes, axes[::-1]].reshape(-1)[: len(axes)][::-1])
    return np.concatenate(order)


def _is_non_normal(values: np.ndarray, weights: np.ndarray) -> bool:
    squares, shares = np.square(values, dtype=np.float64), weights / weights.sum()
    variance = shares @ squares
    if not variance > 0:
        return False
    skewness, excess = shares @ (squares * values) / variance**1.5, shares @ (squares * squares) / variance**2 - 3
    return bool(max(abs(skewness), abs(excess) / 2) > _NON_NORMAL_THRESHOLD)


def _isotonic_decreasing(values: np.ndarray) -> np.ndarray:
    """The nearest sequence that never rises, by pooling adjacent violators."""
    means, sizes = [np.inf], [0]
    for mean in values.tolist():
        size = 1
        while mean > means[-1]:
            mean, size = (mean * size + means.pop() * sizes[-1]) / (size + sizes[-1]), size + sizes.pop()
        means.append(mean)
        sizes.append(size)
    return np.repeat(means, sizes)
