"""What a fit remembers of its rows, so that later rows can be compared with them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..base.serialization import Plain, checked_array
from ..codec import Codec
from ..fitting import stats_to_fit
from ..kernels.arrays import FLOAT32_MAX
from ..levels.logscale import LogScale
from ..levels.rankscale import RankScale
from ..statistics.distribution import Distribution
from ..statistics.marginals import Marginals
from ..statistics.table import Statistics
from .scaled import Scale, fitted_scales

_CUT_SHARES = np.linspace(0, 1, 17)
_OUTER_CUT_BITS = 5


@dataclass(eq=False)
class Profile(Plain):
    """Each feature's distribution in brief, and the scales that some were fitted on. Decoding needs none of it.

    Args:
        rows: The number of fitted rows.
        counts: int64 `[2, width]`, each feature's finite values and its zeros.
        cuts: float32 `[width, cuts]`, values that divide the non-zero ones into about equal parts.
        shares: float32 `[width, cuts]`, the share of the non-zero values at or below each cut.
        scaled: int64 `[scales, 2]`, each scale's feature and its number of knots. A log scale has none.
        scale_params: float64 `[scales, 3]`, each one's center, unit and slope.
        knots: float32 `[2, all knots]`, the rank scales' knots and ranks, concatenated.
        marginals: What normalizing needs. Earlier releases saved none.
    """

    rows: int
    counts: np.ndarray
    cuts: np.ndarray
    shares: np.ndarray
    scaled: np.ndarray
    scale_params: np.ndarray
    knots: np.ndarray
    marginals: Marginals | None = None

    def __post_init__(self) -> None:
        self.counts = checked_array("counts", self.counts, np.int64, 2, None)
        self.cuts = checked_array("cuts", self.cuts, np.float32, self.counts.shape[1], None)
        self.shares = checked_array("shares", self.shares, np.float32, *self.cuts.shape)
        self.scaled = checked_array("scaled", self.scaled, np.int64, None, 2)
        self.scale_params = checked_array("scale_params", self.scale_params, np.float64, len(self.scaled), 3)
        self.knots = checked_array("knots", self.knots, np.float32, 2, int(self.scaled[:, 1].sum()))

    @classmethod
    def of(cls, codec: Codec, layout: Layout, options: FitOptions, statistics: Statistics) -> "Profile":
        """The profile of the statistics that `codec` was fitted on, under these options."""
        stats, fitted = statistics.features, stats_to_fit(statistics, layout, options)
        cuts, shares = np.zeros((2, layout.width, len(_CUT_SHARES)))
        for feature in range(layout.width):
            if len(values := _non_zero(stats.distribution(feature))):
                cuts[feature], shares[feature] = _cut(values)
        scaled, params, knots = [], [], [np.zeros((2, 0))]
        for feature, scale in (fitted_scales(codec, layout, options, fitted) if layout.width else {}).items():
            knots.append(np.array([scale.knots, scale.ranks]) if isinstance(scale, RankScale) else np.zeros((2, 0)))
            scaled.append((feature, knots[-1].shape[1]))
            params.append((scale.center if isinstance(scale, RankScale) else 0.0, scale.unit, scale.slope))
        counts, scale_params = np.array([stats.count, stats.zeros]), np.reshape(params, (-1, 3))
        scales = np.reshape(scaled, (-1, 2)), scale_params, np.hstack(knots)
        return cls(statistics.rows, counts, cuts, shares, *scales, Marginals.of(fitted))

    @cached_property
    def scales(self) -> dict[int, Scale]:
        """The scales, by feature."""
        scales: dict[int, Scale] = {}
        ends = np.cumsum(self.scaled[:, 1])
        for (feature, size), end, params in zip(self.scaled.tolist(), ends, self.scale_params, strict=True):
            (center, unit, slope), (knots, ranks) = params, self.knots[:, end - size : end]
            scales[feature] = RankScale(center, unit, slope, knots, ranks) if size else LogScale(unit, slope)
        return scales

    def without_scales(self) -> "Profile":
        """A copy under which every feature is judged in plain units."""
        return replace(self, scaled=self.scaled[:0], scale_params=self.scale_params[:0], knots=self.knots[:, :0])

    def cumulative(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Ascending values of a feature, and about what share of its rows lies below each, counting ties as half."""
        (count, zeros), (cuts, first) = self.counts[:, feature], np.unique(self.cuts[feature], return_index=True)
        if count == zeros:
            return np.zeros(0), np.zeros(0)
        cuts, shares = cuts.astype(np.float64), self.shares[feature, first].astype(np.float64)
        # An interval with much more than its part of the rows holds a frequent value, which is taken to be its middle.
        is_heavy = np.diff(shares) > 1.5 * _CUT_SHARES[1]
        is_kept = ~(np.r_[False, is_heavy] | np.r_[is_heavy, False])
        values = np.unique(np.r_[cuts[is_kept], ((cuts[:-1] + cuts[1:]) / 2)[is_heavy], np.zeros(int(zeros > 0))])
        below = np.interp(values, cuts, shares) * (count - zeros) + zeros * (1 + np.sign(values)) / 2
        return values, below.clip(0.5, count - 0.5) / count

    def distance(self, feature: int, values: Distribution) -> float | None:
        """The largest gap between the cumulative shares of the fitted non-zero values and of those in `values`.

        That is the Kolmogorov-Smirnov distance, at the cuts. It is None if either side has no such values.
        """
        values, (count, zeros) = _non_zero(values), self.counts[:, feature]
        if not len(values) or count == zeros:
            return None
        # A bin that spans a cut may hold one repeated value, so it counts on whichever side is nearer to the fit.
        cumulative, cuts = np.r_[0, np.cumsum(values.count)] / values.total, self.cuts[feature].astype(np.float64)
        least, most = (cumulative[np.searchsorted(ends, cuts, "right")] for ends in (values.high, values.low))
        return float(np.abs(self.shares[feature] - self.shares[feature].clip(least, most)).max())


def _non_zero(values: Distribution) -> Distribution:
    return values.where(np.abs(values.centers) > 1e-37)


def _cut(values: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """Cuts just below the minimum, between bins, and just above the maximum, with the share at or below each."""
    shares, last = np.cumsum(values.count) / values.total, len(values) - 1
    at = np.minimum(np.searchsorted(shares, _CUT_SHARES), last)  # The bin that each cut follows.
    at[0] = -1
    # A frequent value takes several cuts, and the first of them goes below it.
    at[1:-1] -= (at[1:-1] == at[2:]) & (at[1:-1] > np.maximum(at[:-2], 0))
    above = values.low[np.minimum(at + 1, last)]
    with np.errstate(over="ignore"):
        just_below = np.nextafter(above.astype(np.float32), np.float32(-np.inf))
    cuts = np.where(at == last, values.high[last], np.minimum((values.high[at] + above) / 2, just_below))
    cuts[0] = just_below[0]
    return _widened(cuts, values.low[0], values.high[last]), np.where(at < 0, 0, shares[at])


def _widened(cuts: np.ndarray, low: float, high: float) -> np.ndarray:
    """Round the outer cuts outwards by a small part of their gap to the next, so that they are not input values."""
    inner = cuts[(low <= cuts) & (cuts < high)]
    if not len(inner) or not np.isfinite(cuts[0]):
        return cuts
    gaps = np.array([inner[0] - cuts[0], high - inner[-1]])
    down, up = 2.0 ** np.floor(np.log2(gaps) - _OUTER_CUT_BITS)
    widened = np.where(cuts < high, cuts, (np.floor(high / up) + 1) * up)
    widened[0] = np.floor(cuts[0] / down) * down
    return widened.clip(-FLOAT32_MAX, FLOAT32_MAX)
