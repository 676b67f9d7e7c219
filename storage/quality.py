"""What packing cost each feature, and what the user should be warned of: the content of `quality.json`."""

import math
from collections import defaultdict
from typing import Any, cast

import numpy as np

from ..quantization.damage import Damage
from ..quantization.distribution import Distribution
from ..quantization.errors import listing
from ..quantization.logscale import log_scale_would_help
from ..quantization.score import table_error
from ..quantization.statistics import Statistics
from .fit import Fit
from .roles import TableSpec
from .sparse import SparseStats

BASELINE_KEYS = ("nmse", "clipped_share", "missing_share", "deviation")

_WARNINGS = {
    "all_missing": "Every value is missing in {}. Leave such a column out with --drop.",
    "infinite": "Infinite values saturate in {}.",
    "outliers": "Outliers were left out of the range, and saturate, in {}. If they matter, use --log-scale or --raw.",
    "heavy_tail": "Many non-zero values get zero's code in {}. --log-scale, with clip or means, would save them.",
    "erased": "The error is as large as the variance in {}. Use another scheme, more bits, or --raw.",
    "collapsed": "Most values share one code in {}, because a few far ones set the range. Clean those, or use "
    "--log-scale, --scheme means or --raw.",
    "coarse": "Many scattered extreme values blur the statistics of {}. Clean them, or use --raw.",
}


def assess(
    spec: TableSpec, fit: Fit, statistics: Statistics, baseline: list[dict[str, Any]] | None = None
) -> dict[str, Any]:
    """Measured if the statistics have the part "damage", and otherwise estimated from the sketches."""
    stats, damage = statistics.features, cast(Damage | None, statistics.parts.get("damage"))
    features: list[dict[str, Any]] = []
    flagged: dict[str, dict[str, str]] = defaultdict(dict)
    own_variances = variances = stats.variance
    if baseline:  # Against the larger variance, so that a few rows of nearly one value do not read as drift.
        variances = np.maximum(variances, [(before["deviation"] or 0) ** 2 for before in baseline])
    logged = fit.layout.select("--log-scale", spec.fit_options.log_scale)
    for j, (name, levels) in enumerate(zip(fit.feature_names, fit.codec.levels(), strict=True)):
        values, count, (low, high) = stats.distribution(j), int(stats.count[j]), fit.codec.limits[:, j].tolist()
        infinite, non_zero = int(stats.infinite[j]), count + int(stats.infinite[j] - stats.zeros[j])
        if damage:
            error, clipped, lost = damage.squared_error[j] / max(count, 1), int(damage.clipped[j]), int(damage.lost[j])
        else:
            error, clipped, lost = *_estimate(values, levels, low, high, infinite), None
        outliers = 0 if low == -np.inf else _outliers(values, low, high)
        feature: dict[str, Any] = {
            "name": name,
            "bits": 32 if low == -np.inf else None if levels is None else len(levels).bit_length() - 1,
            "count": count,
            "missing": int(stats.missing[j]),
            "infinite": infinite,
            "zeros": int(stats.zeros[j]),
            "min": _number(stats.minimum[j]),
            "max": _number(stats.maximum[j]),
            "mean": _number(stats.mean[j]) if count else None,
            "deviation": _number(np.sqrt(own_variances[j])) if count else None,
            "low": _number(low),
            "high": _number(high),
            "mse": _number(error),
            "nmse": _number(error / (variances[j] or stats.mean[j] ** 2 or 1)),
            "clipped": clipped,
            "clipped_share": clipped / max(count + infinite, 1),
            "missing_share": int(stats.missing[j]) / max(statistics.rows, 1),
            "lost_share": None if lost is None else lost / max(non_zero, 1),
            "outliers": outliers,
        }
        features.append(feature)
        if not count + infinite:
            flagged["all_missing"][name] = name
        if infinite and low > -np.inf:
            flagged["infinite"][name] = f"{name} ({infinite:,})"
        if feature["bits"] and feature["deviation"] and (feature["nmse"] or 0) > 0.9 and not outliers:
            flagged["erased"][name] = name
        if outliers:
            flagged["outliers"][name] = f"{name} ({outliers:,})"
        if lost and not logged[j] and log_scale_would_help(values, feature["bits"] or 0, lost / non_zero):
            flagged["heavy_tail"][name] = f"{name} ({lost / non_zero:.0%})"
        elif levels is not None and len(levels) >= 16 and (_collapsed(values, levels) or (lost or 0) > non_zero / 2):
            flagged["collapsed"][name] = name
        if low > -np.inf and _too_coarse(values):
            flagged["coarse"][name] = name
    warnings = [
        {"kind": kind, "features": list(named), "message": _WARNINGS[kind].format(listing(named.values()))}
        for kind, named in flagged.items()
    ]
    if note := _label_note(spec.label, statistics):
        warnings.append({"kind": "label", "features": [], "message": note})
    for option, name in spec.absent.items():
        note = f"The input has no column {name!r}, so these rows were packed without --{option}."
        warnings.append({"kind": "input", "features": [], "message": note})
    errors = np.array([feature["mse"] for feature in features], float)
    vectors = [column.name for column in fit.layout.columns if column.vector]
    cosines = zip(vectors, damage.cosine_error, damage.cosine_rows, strict=True) if damage else ()
    return {
        "measured": damage is not None,
        "rows": statistics.rows,
        "nmse": table_error(fit.layout, variances, errors),
        "features": features,
        "cosine_error": {name: float(total / rows) for name, total, rows in cosines if rows},
        "sparse": [_sparse(fit, index, statistics) for index in range(len(fit.sparse))],
        "baseline": baseline,
        "warnings": warnings,
    }


def baseline_of(quality: dict[str, Any]) -> list[dict[str, Any]]:
    """How each feature fared on the rows that an output's fit was made from."""
    return quality["baseline"] or [{key: feature[key] for key in BASELINE_KEYS} for feature in quality["features"]]


def failed_gates(quality: dict[str, Any], max_clipped: float | None, max_error: float | None) -> list[str]:
    """A line for each gate that some features fail."""
    lines = []
    for option, key, limit in (("--max-clipped", "clipped_share", max_clipped), ("--max-error", "nmse", max_error)):
        over = []
        for index, feature in enumerate(quality["features"]):
            if limit is not None and (feature[key] or 0) > limit:
                before = quality["baseline"] and quality["baseline"][index][key]
                was = "" if before is None else f", {before:.3g} at the fit"
                over.append((-feature[key], f"{feature['name']} ({feature[key]:.3g}{was})"))
        if over:
            lines.append(f"{option} {limit:g} is exceeded by {listing((text for _, text in sorted(over)), 20)}.")
    return lines


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _estimate(
    values: Distribution, levels: np.ndarray | None, low: float, high: float, infinite: int
) -> tuple[float, int]:
    if low == -np.inf:
        return 0.0, 0
    below, up_to = values.count_below(np.array([low, np.nextafter(high, np.inf)]))
    return np.nan if levels is None else values.error(np.sort(levels)), round(below + values.total - up_to) + infinite


def _outliers(values: Distribution, low: float, high: float) -> int:
    """Values beyond the fence that the codec clips."""
    if not len(values) or (values.low[0] >= low and values.high[-1] <= high):
        return 0
    kept = values.without_outliers()
    outside = (values.high < min(kept.low[0], low)) | (values.low > max(kept.high[-1], high))
    return int(values.count[outside].sum())


def _collapsed(values: Distribution, levels: np.ndarray) -> bool:
    """Whether the middle four fifths of the rows differ, yet are nearest to one level."""
    if len(values) < 3:
        return False
    ends = values.quantiles([0.1, 0.9])
    first, second = np.abs(ends[:, None] - levels).argmin(axis=1)
    return bool(ends[0] < ends[1] and levels[first] == levels[second])


def _too_coarse(values: Distribution) -> bool:
    """Whether a few wide bins hold most of the rows, because strays have used up the sketch."""
    spread = values.count[values.high - values.low > 0]
    return len(values) > 512 and np.sort(spread)[-8:].sum() > values.total / 2


def _label_note(label: str | None, statistics: Statistics) -> str:
    classes = statistics.classes
    if classes is None:
        return ""
    if classes.refusal or not classes.labels:
        return f"The label {label!r} has no class means: {classes.refusal or 'it has no classes (no row has one)'}."
    if len(classes.labels) > max(1000, classes.rows.sum() // 10):
        return f"The label {label!r} has {len(classes.labels):,} classes, too many for their means to say much."
    return ""


def _sparse(fit: Fit, index: int, statistics: Statistics) -> dict[str, Any]:
    feature, stats = fit.sparse[index], cast(SparseStats, statistics.parts[f"sparse_{index}"]).values
    low, high = feature.codec.limits[:, 0].tolist()
    error, _ = _estimate(stats.distribution(0), feature.codec.levels()[0], low, high, 0)
    estimate = _number(error / stats.variance[0]) if stats.variance[0] else None
    return {"name": feature.name, "size": feature.size, "entries": int(stats.count[0]), "estimated_nmse": estimate}
