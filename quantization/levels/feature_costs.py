"""Each feature's weight, and its codebook and error at every bit width, computed from the sketch."""

from dataclasses import replace

import numpy as np

from ..errors import ConfigError
from ..forms import Table
from ..forms.thresholds import Thresholds
from ..scheme import FitRequest
from ..statistics.distribution import Distribution
from .allocation import units
from .codebooks import Codebook, is_lossless, rounding_error
from .logscale import log_codebook, log_scale_would_help
from .model_goal import exact_widths, ranked_features
from .rankscale import RankScale, rank_codebook

_NUM_WIDTHS = 9  # 0 to 8 bits.
# The error of a width that leaves no code for the values. It is above any weight, so those bits are given out first.
_NO_CODE_ERROR = 1e9


class FeatureCosts:
    """The inputs of bit allocation, as arrays over all features. Extremes and moments exclude outliers."""

    def __init__(self, request: FitRequest) -> None:
        self._stats, self.settings = request.stats, list(request.settings)
        summary = np.zeros((request.layout.width, 5))
        for feature in request.features:
            values = self._stats.distribution(feature)
            if len(inliers := values.without_outliers()):
                has_outliers = inliers is not values
                summary[feature] = inliers.low[0], inliers.high[-1], inliers.mean, inliers.variance, has_outliers
        self.low, self.high, self.mean, self.variance, self.has_outliers = summary.T
        self.units = units(request.layout, self.variance, [settings.one_scale for settings in self.settings])
        self.weights = np.array([settings.weight for settings in self.settings])
        self.widths = np.array([8 if settings.bits is None else settings.bits for settings in self.settings])
        self._errors, self._exact_up_to = np.zeros((len(summary), _NUM_WIDTHS)), np.full(len(summary), -1)
        self.ranked = ranked_features(request.layout, request.options, self._stats)
        """The features that are fitted on a `RankScale`. Their errors are measured on it too."""
        self._scales = {j: RankScale.fit(self._stats.distribution(j)) for j in np.flatnonzero(self.ranked).tolist()}
        nullable = request.layout.select("--nullable", request.options.nullable)
        self._has_missing_code = self.ranked & (nullable | (self._stats.missing > 0))
        self._names = request.layout.feature_names
        self._rank_codebooks: dict[tuple[int, int], tuple[Codebook, float]] = {}
        if self._scales:
            self._pin_exact_widths(request)

    def _pin_exact_widths(self, request: FitRequest) -> None:
        pinned = np.array([settings.pinned for settings in self.settings])[request.features]
        bits, free = self.widths[request.features].sum(), request.features[~pinned]
        if request.options.bytes_per_row:
            bits = 8 * (request.options.bytes_per_row - request.reserved_bytes)
        bits -= self.widths[request.features[pinned]].sum()
        counts = {j: len(values) for j in free[self.ranked[free]] if (values := self._stats.distribution(j)).discrete}
        for feature, width in exact_widths(counts, self._has_missing_code, len(free), int(bits)).items():
            self.settings[feature] = replace(self.settings[feature], bits=width, pinned=True)

    @property
    def total_variance(self) -> float:
        """The weighted variance, of which an error target is a share."""
        return float((self.weights * self.variance / self.units).sum())

    def errors(self, columns: np.ndarray) -> np.ndarray:
        """`[len(columns), 9]`: the weighted squared error at 0 to 8 bits. Some are estimates until `refine`d."""
        self.refine(columns, np.ones_like(columns))
        return self._errors[columns]

    def refine(self, columns: np.ndarray, widths: np.ndarray) -> bool:
        """Compute these features' exact errors up to these widths. Returns whether any estimate was replaced.

        Wide codebooks take the longest to fit and most budgets never reach them, so until then each further bit
        is taken to leave a quarter of the error.
        """
        stale = self._exact_up_to[columns] < np.minimum(widths, _NUM_WIDTHS - 1)
        for feature, widest in zip(columns[stale].tolist(), widths[stale].tolist(), strict=True):
            values, errors = self._stats.distribution(feature), self._errors[feature]
            inliers = values.without_outliers()
            for bits in range(self._exact_up_to[feature] + 1, _NUM_WIDTHS):
                if self.ranked[feature] and bits <= widest:
                    errors[bits] = self._rank_error(values, feature, bits)
                elif is_lossless(values, bits) and not self.ranked[feature]:
                    errors[bits] = 0
                elif bits <= widest:
                    codebook = self._fit_codebook(values, feature, bits)
                    errors[bits] = rounding_error(inliers, codebook.levels, codebook.edges) / self.units[feature]
                    errors[bits] *= self.weights[feature]
                else:
                    errors[bits] = errors[bits - 1] / 4
            self._exact_up_to[feature] = widest
        return bool(stale.any())

    def _rank_error(self, values: Distribution, feature: int, bits: int) -> float:
        """The weighted error on the feature's scale, over all rows: a missing value has none."""
        if self._has_missing_code[feature] and not bits:
            return _NO_CODE_ERROR
        present = values.total / max(values.total + self._stats.missing[feature], 1)
        return self._rank_codebook(values, feature, bits)[1] * present * self.weights[feature]

    def _rank_codebook(self, values: Distribution, feature: int, bits: int) -> tuple[Codebook, float]:
        if (feature, bits) not in self._rank_codebooks:
            has_missing_code = bool(self._has_missing_code[feature])
            if has_missing_code and not bits:
                raise ConfigError(
                    f"the feature {self._names[feature]!r} needs a bit to mark its missing values, and none is left "
                    "for it. Allow more bits or bytes, or use --fill."
                )
            codebook, error = rank_codebook(values, self._scales[feature], (1 << bits) - has_missing_code)
            self._rank_codebooks[feature, bits] = codebook.with_missing_code() if has_missing_code else codebook, error
        return self._rank_codebooks[feature, bits]

    def _fit_codebook(self, values: Distribution, feature: int, bits: int) -> Codebook:
        if self.ranked[feature]:
            return self._rank_codebook(values, feature, bits)[0]
        if self.settings[feature].log_scale and bits and not is_lossless(values, bits):
            return log_codebook(values, bits)
        return Codebook.fit(values, bits)

    def table(self, columns: np.ndarray, widths: np.ndarray) -> tuple[Table, np.ndarray]:
        """Build the `Table` segment for these columns and widths, and its `[2, len(columns)]` clip limits."""
        pairs = zip(columns.tolist(), widths.tolist(), strict=True)
        codebooks = [self._fit_codebook(self._stats.distribution(j), j, bits) for j, bits in pairs]
        thresholds = Thresholds.between([codebook.edges for codebook in codebooks])
        limits = np.array([(codebook.low, codebook.high) for codebook in codebooks]).T
        return Table.of_levels(columns, [codebook.levels for codebook in codebooks], thresholds), limits

    def has_few_values(self, feature: int) -> bool:
        """Whether a feature varies, but among so few values that 3 bits keep it exact."""
        return bool(self.variance[feature]) and is_lossless(self._stats.distribution(feature), 3)

    def is_long_tailed_count(self, feature: int) -> bool:
        """Whether a feature's small values are integers, and its tail is long enough to blur them together."""
        values = self._stats.distribution(feature)
        small = values.centers[(np.abs(values.centers) < 16) & (np.abs(values.centers) > 1e-37)]
        return bool(len(small) and (small == np.rint(small)).all()) and log_scale_would_help(values, 8, 1.0)

    def collapses(self, feature: int, bits: int) -> bool:
        """Whether class means would round many non-zero values as zero, which a log scale would keep apart."""
        values = self._stats.distribution(feature)
        edges = self._fit_codebook(values, feature, bits).edges
        codes, nonzero = np.searchsorted(edges, values.centers, "right"), np.abs(values.centers) > 1e-37
        on_zero = nonzero & (codes == np.searchsorted(edges, 0, "right"))
        return log_scale_would_help(values, bits, values.count[on_zero].sum() / values.count[nonzero].sum())

    def use_log_scale(self, feature: int) -> None:
        """Switch a feature to a log scale, and discard its cached errors."""
        self.settings[feature] = replace(self.settings[feature], log_scale=True)
        self._exact_up_to[feature] = -1
