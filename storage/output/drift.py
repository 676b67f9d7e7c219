"""Whether a feature's distribution differs from that of the rows that its fit was made from.

The error takes no part in this: it is higher on any new rows, and a rotation spreads one feature's error to all.
"""

import math
from statistics import NormalDist

import numpy as np

from ...quantization.quality.profile import Profile
from ...quantization.statistics.distribution import Distribution
from ..categories.vocabulary import FIRST_CODE, MISSING, UNKNOWN
from .quality import FeatureQuality, Figures, share_changed

# A gap between cumulative shares matters from this size on. Shifting a normal by a quarter of its deviation gives it.
_NOTABLE_DISTANCE = 0.1
_NOTABLE_RATIO = 5
# The chance that unchanged, independent rows fail one kind of test in any feature of a table.
_FALSE_ALARMS = 1e-3


def judge_drift(
    feature: FeatureQuality, values: Distribution, baseline: Figures, profile: Profile, index: int
) -> tuple[float | None, bool]:
    """The largest gap between the two distributions, and whether a difference is both notable and more than chance.

    The non-zero values are compared as a distribution, and the zeros, the missing values and the clipped ones as
    shares. `index` is the feature's place in `profile`.
    """
    chance = _FALSE_ALARMS / len(profile.cuts)
    fit_count, fit_zeros = profile.counts[:, index].tolist()
    rows = feature.count + feature.infinite + feature.missing
    shares, gaps = [(baseline.missing_share or 0, profile.rows, feature.missing_share, rows)], []
    if fit_count and feature.count:
        shares.append((fit_zeros / fit_count, fit_count, feature.zeros / feature.count, feature.count))
        gaps.append(abs(fit_zeros / fit_count - feature.zeros / feature.count))
    notable = [(old, n, new, m) for old, n, new, m in shares if share_changed(old, new) or _rate_changed(old, new)]
    clipped_at_fit = baseline.clipped_share or 0
    if feature.clipped_share > clipped_at_fit and share_changed(clipped_at_fit, feature.clipped_share):
        notable.append((clipped_at_fit, fit_count, feature.clipped_share, feature.count + feature.infinite))
    drifted = any(n and m and _is_significant(old, n, new, m, chance) for old, n, new, m in notable)
    if (distance := profile.distance(index, values)) is not None:
        inverse_sizes = 1 / (fit_count - fit_zeros) + 1 / max(feature.count - feature.zeros, 1)
        critical = math.sqrt(math.log(2 / chance) / 2 * inverse_sizes)  # Of the Kolmogorov-Smirnov test.
        drifted |= distance > max(_NOTABLE_DISTANCE, critical)
        gaps.append(distance)
    return max(gaps, default=None), drifted


def judge_code_drift(at_fit: np.ndarray, now: np.ndarray, expected_unknown: float, columns: int) -> tuple[float, bool]:
    """`judge_drift` for a categorical column, one of `columns`, from the counts of its `CodeUsage`.

    The unknown values are compared with the share to expect on new rows, and only a rise counts. Each of the most
    frequent values is compared by its share. The last bin is not: new rows lose some of a long tail to the unknown.
    """
    chance = _FALSE_ALARMS / (columns * len(now))

    def compared(code: int, first: int) -> tuple[float, int, float, int]:
        n, m = int(at_fit[first:].sum()), int(now[first:].sum())
        return at_fit[code] / max(n, 1), n, now[code] / max(m, 1), m

    _, n, unknown, m = compared(UNKNOWN, UNKNOWN)
    shares = [compared(MISSING, MISSING), (expected_unknown, n, max(unknown, expected_unknown), m)]
    notable = [(old, n, new, m) for old, n, new, m in shares if share_changed(old, new) or _rate_changed(old, new)]
    known = [compared(code, UNKNOWN) for code in range(FIRST_CODE, len(now) - 1) if n and m]
    notable += [(old, n, new, m) for old, n, new, m in known if abs(new - old) > _NOTABLE_DISTANCE]
    # With no value at the fit, any is unknown, and there is no sample whose size could make that chance.
    is_new = not n and m > 0
    drifted = is_new or any(n and m and _is_significant(old, n, new, m, chance) for old, n, new, m in notable)
    return float(max(abs(new - old) for old, _, new, _ in shares + known)), bool(drifted)


def _rate_changed(first: float, second: float) -> bool:
    """Whether something rare, or its absence, has become several times more or less frequent."""
    return any(max(a, b) > _NOTABLE_RATIO * min(a, b) for a, b in ((first, second), (1 - first, 1 - second)))


def _is_significant(first: float, n: int, second: float, m: int, chance: float) -> bool:
    """A z-test of two shares of `n` and `m` rows. The arcsine keeps it sound for shares near 0 and 1."""
    gap = 2 * abs(math.asin(math.sqrt(first)) - math.asin(math.sqrt(second)))
    return gap > -NormalDist().inv_cdf(chance / 2) * math.sqrt(1 / n + 1 / m)
