"""Each feature's spread and cumulative distribution in a few numbers, for normalizing it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..base.serialization import Plain, checked_array
from ..kernels.arrays import FLOAT32_MAX
from ..kernels.jit import kernel
from .distribution import Distribution
from .features import FeatureStats

KNOTS = 32
_MAX_KNOT = FLOAT32_MAX / 2  # The distance between any two knots is then finite.
# A value with fewer repeats than this is rounded to a small part of the gap to its neighbours, as `--lean` needs.
_MIN_REPEATS, _GAP_BITS = 8, 5
_SCORE_GRID = np.linspace(-7, 7, 3585)
_NORMAL_CDF = np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in _SCORE_GRID])


@dataclass(eq=False)
class Marginals(Plain):
    """The standard deviation of each feature, and a piecewise-linear map from its values to normal scores.

    Args:
        deviations: float32 `[width]`. It is 0 for a feature with one value or none.
        knots: float32 `[width, KNOTS]`, ascending values. A feature that needs fewer repeats its last.
            The shape is `[width, 0]` if the quantiles are unknown.
        scores: float32 in that shape: the standard normal quantile at each knot's mid-rank.
    """

    deviations: np.ndarray
    knots: np.ndarray
    scores: np.ndarray

    def __post_init__(self) -> None:
        self.deviations = checked_array("deviations", self.deviations, np.float32, None)
        self.knots = checked_array("knots", self.knots, np.float32, len(self.deviations), None)
        self.scores = checked_array("scores", self.scores, np.float32, *self.knots.shape)

    @classmethod
    def of(cls, stats: FeatureStats) -> "Marginals":
        """The marginals of the finite values. They come from the sketch, so the order of the rows does not matter."""
        deviations, curves = np.zeros(len(stats)), np.zeros((len(stats), 2, KNOTS))
        for feature in np.flatnonzero(stats.minimum < stats.maximum).tolist():
            values = stats.distribution(feature)
            deviations[feature] = math.sqrt(values.variance)
            mid_ranks = (np.cumsum(values.count) - values.count / 2) / values.total
            curves[feature] = _curve(_rounded_centers(values), mid_ranks)
        return cls(deviations, curves[:, 0], curves[:, 1])

    @classmethod
    def of_points(cls, deviations: np.ndarray, points: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Marginals":
        """The marginals from each feature's ascending values, and the share of its rows below each."""
        curves = np.reshape([_curve(values, shares) for values, shares in points], (len(points), 2, KNOTS))
        return cls(deviations, curves[:, 0], curves[:, 1])


def _rounded_centers(values: Distribution) -> np.ndarray:
    gaps = np.diff(values.centers, prepend=-np.inf, append=np.inf)
    steps = np.ldexp(1.0, np.frexp(np.minimum(gaps[:-1], gaps[1:]))[1] - 1 - _GAP_BITS)
    return np.where(values.count < _MIN_REPEATS, np.rint(values.centers / steps) * steps, values.centers)


def _curve(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """`[2, KNOTS]`: the knots that best follow these points, and their scores."""
    values = values.clip(-_MAX_KNOT, _MAX_KNOT).astype(np.float32).astype(np.float64)
    distinct = np.diff(values, prepend=-np.inf) > 0
    if distinct.sum() < 2:
        return np.zeros((2, KNOTS))
    values, scores = values[distinct], np.interp(shares[distinct], _NORMAL_CDF, _SCORE_GRID)
    chosen = np.full(KNOTS, len(values) - 1)
    _choose_knots(values, scores, np.zeros(len(values)), chosen)
    chosen.sort()
    return np.stack([values[chosen], scores[chosen]])


@kernel
def _choose_knots(values: np.ndarray, scores: np.ndarray, errors: np.ndarray, chosen: np.ndarray) -> None:
    """Start with the two ends, and keep adding the point that lies furthest from the line between its knots.

    `chosen` starts as the last point's index throughout, and `errors` as zeros.
    """
    chosen[1] = 0
    first, middle, last = 0, 0, len(values) - 1
    for count in range(2, len(chosen)):
        _measure(values, scores, first, middle, errors)
        _measure(values, scores, middle, last, errors)
        worst = 0.0
        for point in range(len(errors)):
            if errors[point] > worst:
                middle, worst = point, errors[point]
        if worst == 0:
            return
        first, last = 0, len(values) - 1
        for k in range(count):
            if chosen[k] < middle:
                first = max(first, chosen[k])
            else:
                last = min(last, chosen[k])
        chosen[count], errors[middle] = middle, 0.0


@kernel
def _measure(values: np.ndarray, scores: np.ndarray, first: int, last: int, errors: np.ndarray) -> None:
    """Each point's distance from the line between two knots. The tails count less, since their scores are noisy."""
    slope = (scores[last] - scores[first]) / (values[last] - values[first])
    for point in range(first + 1, last):
        distance = abs(scores[first] + slope * (values[point] - values[first]) - scores[point])
        errors[point] = distance / (2 + scores[point] * scores[point])
