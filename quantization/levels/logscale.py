"""Levels evenly spaced in a signed logarithm, for counts and other heavy tails."""

from dataclasses import dataclass, replace

import numpy as np

from ..base.options import FeatureSettings
from ..kernels.arrays import FLOAT32_MAX
from ..statistics.distribution import Distribution
from .codebooks import Codebook
from .ranges import choose_grid


def magnitudes(values: Distribution) -> Distribution:
    """The distribution of the non-zero values' magnitudes, as points."""
    absolute = np.abs(values.centers)
    order = np.argsort(absolute, kind="stable")[np.count_nonzero(absolute == 0) :]
    return Distribution(absolute[order], absolute[order], values.count[order])


@dataclass
class LogScale:
    """Maps x to `slope * sign(x) * log1p(|x| / unit)`."""

    unit: float
    slope: float = 1.0

    @classmethod
    def fit(cls, values: Distribution) -> "LogScale":
        """The scale whose unit is a small non-zero magnitude of the feature."""
        nonzero = magnitudes(values)
        return cls(float(nonzero.quantiles([0.01])[0]) if len(nonzero) else 1.0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The positions of values on the scale."""
        return self.slope * np.sign(x) * np.log1p(np.abs(x) / self.unit)

    def inverse(self, y: np.ndarray) -> np.ndarray:
        """The float32 values at these positions."""
        values = np.sign(y) * np.expm1(np.abs(y) / self.slope) * self.unit
        return values.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def log_codebook(values: Distribution, bits: int, settings: FeatureSettings | None = None) -> Codebook:
    """Fit levels that are evenly spaced on the feature's `LogScale`."""
    settings = settings or FeatureSettings(bits, range="mse", percentiles=None, log_scale=True)
    scale = LogScale.fit(values)
    if isinstance(settings.range, tuple):
        settings = replace(settings, range=tuple(scale(np.array(settings.range))))
    elif bits == 8:  # With this many levels, clipping the tail gains next to nothing and costs its largest values.
        settings = replace(settings, range="minmax")
    max_code, has_zero = 2**bits - 1, bool((values.centers == 0).any())
    grid = choose_grid(values.mapped(scale), max_code, settings, keep_zero=has_zero)
    levels = grid.levels(max_code)
    levels[np.abs(levels) < grid.step * 1e-6] = 0
    low, high = scale.inverse(np.array([grid.low, grid.high])).tolist()
    slack = 2e-7  # The round trip through the logarithm may move a bound by one float32 step.
    edges = scale.inverse((levels[:-1] + levels[1:]) / 2)
    return Codebook(scale.inverse(levels), edges, low - abs(low) * slack, high + abs(high) * slack)


def log_scale_would_help(values: Distribution, bits: int, lost_share: float) -> bool:
    """Whether a log scale would halve `lost_share`, the share of non-zero values that get the same code as zero.

    That needs a heavy tail: any bell curve puts a tenth of its values on the middle code, which no logarithm fixes.
    """
    if lost_share <= 0.1 or bits < 2 or not len(nonzero := magnitudes(values)):
        return False
    median, tail = nonzero.quantiles([0.5, 0.999])
    if tail < 20 * median:
        return False
    edges = np.r_[-np.inf, log_codebook(values, bits).edges, np.inf]
    code = np.searchsorted(edges, 0, "right")
    on_zero = (values.centers >= edges[code - 1]) & (values.centers < edges[code]) & (values.centers != 0)
    return bool(values.count[on_zero].sum() < lost_share * nonzero.total / 2)
