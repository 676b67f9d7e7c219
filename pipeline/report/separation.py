"""The label's class means, and how much of the differences between them survives packing."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from ...quantization.levels.allocation import units
from ...quantization.quality.damage import Damage
from ...quantization.statistics.classes import ClassSums
from ...quantization.statistics.table import Statistics
from ...storage import Fit
from .features import short

_DRAWN_CLASSES, _DRAWN_FEATURES = 24, 32
# A smaller share of the variance between classes is floating-point rounding of equal means.
_ROUNDING = 1e-14
_CHUNK_VALUES = 2**18


def separation(fit: Fit, statistics: Statistics) -> dict[str, Any] | None:
    """The class means to show, by feature and class, and the share of the gaps between them that is kept.

    That share is the slope of the centred class means after packing on those before, with classes weighted by their
    rows. For two classes it is the gap after over the gap before. A gap counts only along its original direction, so
    that noise cannot pass for separation.
    """
    classes, damage = statistics.classes, cast(Damage | None, statistics.parts.get("damage"))
    if classes is None or len(classes.labels) < 2 or not fit.layout.width:
        return None
    variance = statistics.features.variance
    unit = units(fit.layout, variance, [None] * fit.layout.width)
    scale = (variance > 0) / np.sqrt(unit)
    before = _CentredMeans(classes, classes, scale)
    between = before.covariance(before)
    separates = between > _ROUNDING * variance / unit
    if not separates.any():
        return None
    largest = np.sort(np.argsort(-classes.rows, kind="stable")[:_DRAWN_CLASSES])
    telling = np.argsort(-between, kind="stable")[:_DRAWN_FEATURES]

    def drawn(means: _CentredMeans) -> list[list[float]]:
        return means.at(largest)[:, telling].T.round(3).tolist()

    result = {
        "count": len(classes.labels),
        "labels": [str(classes.labels[index]) for index in largest],
        "features": [fit.feature_names[index] for index in telling],
        "explained": float(between.sum() / (variance / unit).sum()),
        "before": drawn(before),
        "reach": float(np.abs(before.at(largest)[:, telling]).max()) or 1.0,
        "after": None,
        "kept": None,
        "kept_by_feature": None,
        "refusal": damage.classes.refusal if damage and damage.classes else "",
    }
    if damage and damage.classes and damage.classes.labels == classes.labels:
        after = _CentredMeans(damage.classes, classes, scale)
        remaining = after.covariance(before)
        kept = remaining / np.where(separates, between, np.nan)
        result["after"], result["kept_by_feature"] = drawn(after), [short(share) for share in kept]
        result["kept"] = float(remaining.sum() / between.sum())
    return result


class _CentredMeans:
    """The class means of `sums` about their mean, times `scale`. They are made a few classes at a time, to save memory.

    In each feature, a class weighs as many values as it has in `counted`.
    """

    def __init__(self, sums: ClassSums, counted: ClassSums, scale: np.ndarray) -> None:
        self._sums, self._counts, self._scale = sums, counted.counts, scale
        self._totals = np.maximum(counted.counts.sum(axis=0), 1)
        self._mean = sum(self._weighted(chunk, self._means(chunk)) for chunk in self._chunks())

    def at(self, classes: slice | np.ndarray) -> np.ndarray:
        """float64 `[classes, features]`, 0 where a class has no value."""
        return np.where(self._counts[classes] > 0, self._means(classes) - self._mean, 0) * self._scale

    def covariance(self, other: "_CentredMeans") -> np.ndarray:
        """Each feature's covariance over the classes, between these means and the other's."""
        return np.asarray(sum(self._weighted(chunk, self.at(chunk) * other.at(chunk)) for chunk in self._chunks()))

    def _means(self, classes: slice | np.ndarray) -> np.ndarray:
        return self._sums.sums[classes] / np.maximum(self._sums.counts[classes], 1)

    def _weighted(self, classes: slice, values: np.ndarray) -> np.ndarray:
        return np.asarray((self._counts[classes] / self._totals * values).sum(axis=0))

    def _chunks(self) -> Iterator[slice]:
        step = max(_CHUNK_VALUES // len(self._scale), 1)
        return (slice(start, start + step) for start in range(0, len(self._counts), step))
