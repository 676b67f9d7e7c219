"""The label's class means, and how much of the differences between them survives packing."""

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
    weights = classes.counts / np.maximum(classes.counts.sum(axis=0), 1)
    before = _centred(classes, weights) * (variance > 0) / np.sqrt(unit)
    between = (weights * before**2).sum(axis=0)
    separates = between > _ROUNDING * variance / unit
    if not separates.any():
        return None
    largest = np.sort(np.argsort(-classes.rows, kind="stable")[:_DRAWN_CLASSES])
    telling = np.argsort(-between, kind="stable")[:_DRAWN_FEATURES]

    def drawn(means: np.ndarray) -> list[list[float]]:
        return means[np.ix_(largest, telling)].T.round(3).tolist()

    result = {
        "count": len(classes.labels),
        "labels": [str(classes.labels[index]) for index in largest],
        "features": [fit.feature_names[index] for index in telling],
        "explained": float(between.sum() / (variance / unit).sum()),
        "before": drawn(before),
        "reach": float(np.abs(before[np.ix_(largest, telling)]).max()) or 1.0,
        "after": None,
        "kept": None,
        "kept_by_feature": None,
    }
    if damage and damage.classes and damage.classes.labels == classes.labels:
        after = _centred(damage.classes, weights) * (variance > 0) / np.sqrt(unit)
        remaining = (weights * after * before).sum(axis=0)
        kept = remaining / np.where(separates, between, np.nan)
        result["after"], result["kept_by_feature"] = drawn(after), [short(share) for share in kept]
        result["kept"] = float(remaining.sum() / between.sum())
    return result


def _centred(classes: ClassSums, weights: np.ndarray) -> np.ndarray:
    means = np.where(weights > 0, np.nan_to_num(classes.means), 0)
    return np.where(weights > 0, means - (weights * means).sum(axis=0), 0)
