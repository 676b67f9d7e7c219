"""Which features `--goal model` treats as scalars, and which of those it keeps exact."""

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..statistics.distribution import Distribution
from ..statistics.features import FeatureStats

# A vector may be a table's columns side by side if it is this narrow, or if its largest standard deviation is this
# many times the tenth percentile. Measured ratios: embeddings under 2, TF-IDF 4.2, tables over 400.
_NARROW, _MIXED_UNITS_RATIO = 32, 10
_FEW_VALUES = 16
# A tail is heavy if it reaches this many interquartile ranges from the median. A normal one reaches 2.3.
_HEAVY_TAIL = 5
# Categories of up to this many bits are kept exact even if the average feature gets fewer.
_SMALL_CATEGORY_BITS = 3


def ranked_features(layout: Layout, options: FitOptions, stats: FeatureStats) -> np.ndarray:
    """A bool mask `[width]` of the features that are fitted on a `RankScale`."""
    if options.goal != "model":
        return np.zeros(layout.width, bool)
    ranked, settings = ~layout.select("--raw", options.raw), options.settings(layout)
    for start, stop in layout.vectors.tolist():
        one_scale = settings[start].one_scale
        if not (_holds_table(stats, range(start, stop)) if one_scale is None else not one_scale):
            ranked[start:stop] = False
    return ranked


def _holds_table(stats: FeatureStats, dimensions: range) -> bool:
    """Whether a vector looks like unrelated columns, as a table saved as one matrix does, rather than an embedding."""
    if len(dimensions) > _NARROW:
        variances = np.array([stats.distribution(j).variance for j in dimensions])
        varying = variances[variances > 0]
        if not len(varying) or varying.max() <= _MIXED_UNITS_RATIO**2 * np.quantile(varying, 0.1, method="lower"):
            return False
    return not all(_is_bell_shaped(stats.distribution(j)) for j in dimensions)


def _is_bell_shaped(values: Distribution) -> bool:
    """Whether a feature is constant, or has many values and light tails. Zeros, which may be padding, are ignored."""
    if len(values) <= _FEW_VALUES:
        return len(values) < 2
    lowest, lower, median, upper, highest = values.where(values.centers != 0).quantiles([0.001, 0.25, 0.5, 0.75, 0.999])
    return bool(max(median - lowest, highest - median) <= _HEAVY_TAIL * (upper - lower))


def exact_widths(counts: dict[int, int], has_missing: np.ndarray, features: int, bits: int) -> dict[int, int]:
    """Choose the flags and categories to keep exact, and return the bits that each of them needs.

    Args:
        counts: The number of distinct values, by candidate feature.
        has_missing: bool `[width]`, whether a feature also needs a code for a missing value.
        features: How many features share the budget, the candidates included.
        bits: The budget. The narrowest candidates are served first, while the other features keep at least half of
            their average share, and lose at most one bit of it.
    """
    average, widths = bits / max(features, 1), {}
    needed = {j: (max(count, 1) + int(has_missing[j]) - 1).bit_length() for j, count in counts.items()}
    others_missing = int(has_missing.sum())
    for feature in sorted(needed, key=needed.__getitem__):
        is_small = counts[feature] <= 2 ** max(_SMALL_CATEGORY_BITS, min(int(average), 8)) and needed[feature] <= 8
        reserve = max((features - 1) * max(average - 1, average / 2), others_missing - has_missing[feature])
        if is_small and bits - needed[feature] >= reserve:
            widths[feature] = needed[feature]
            bits, features, others_missing = bits - needed[feature], features - 1, others_missing - has_missing[feature]
    return widths
