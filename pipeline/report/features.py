"""Each feature's row in the page's table, with its histogram."""

from typing import Any

import numpy as np

from ...quantization.statistics.distribution import Distribution
from ...quantization.statistics.table import Statistics
from ...storage import Fit
from ...storage.output.quality import Quality

_BARS = 48
# More levels than this would run together, so only their range is drawn.
_DRAWN_LEVELS = 64
_TAIL = 0.001
# Errors this close are the same, as far as a prediction can tell.
_SAME_ERROR, _EXACT = 0.05, 1e-9
_UNLIMITED = float(np.finfo(np.float32).max)
_COLUMNS = ("error", "nmse", "clipped_share", "missing_share", "lost_share")


def short(value: float | None) -> float | None:
    """Four digits keep the page small. JSON has no NaN."""
    return float(f"{value:.4g}") if value is not None and np.isfinite(value) else None


def differs(error: float | None, held_out: float | None) -> bool:
    """Whether the error on new rows says anything that the error on the packed rows does not."""
    if error is None or held_out is None:
        return False
    return abs(held_out - error) > max(_SAME_ERROR * error, _EXACT)


def feature_rows(
    fit: Fit, statistics: Statistics, quality: Quality, kept: list[float | None] | None
) -> list[dict[str, Any]]:
    """One JSON-ready row per feature. `kept` is the share of its class separation that packing keeps."""
    rows = []
    for j, (feature, levels) in enumerate(zip(quality.features, fit.codec.levels(), strict=True)):
        values = statistics.features.distribution(j)
        distinct = None if levels is None else np.unique(levels[~np.isnan(levels)]).astype(np.float64)
        missing_code = levels is not None and bool(feature.missing and np.isnan(levels).any())
        rows.append(
            {
                "name": feature.name,
                "bits": feature.bits,
                "scale": feature.scale,
                # A rotation stores it as float32, where that of a nearly constant dimension underflows to 0.
                "held_out_error": short(feature.expected_error or (None if feature.error else 0)),
                **{key: short(getattr(feature, key)) for key in _COLUMNS},
                "codes": None if distinct is None else codes_used(values, distinct) + missing_code,
                "kept": kept[j] if kept else None,
                "histogram": histogram(values, distinct, *fit.codec.limits[:, j].tolist()),
            }
        )
    return rows


def codes_used(values: Distribution, levels: np.ndarray) -> int:
    """How many of the ascending levels are the nearest to some value."""
    below = values.count_below((levels[:-1] + levels[1:]) / 2)
    return round(np.diff(below, prepend=0, append=values.total).clip(0, 1).sum())


def histogram(values: Distribution, levels: np.ndarray | None, low: float, high: float) -> dict[str, Any] | None:
    """Even bars from `start` to `stop`, which leave out `beyond` values. `levels` are in thousandths of that span."""
    if not len(values):
        return None
    start, stop = values.quantiles([_TAIL, 1 - _TAIL]).tolist()
    if start == stop:
        start, stop = float(values.low[0]), float(values.high[-1])
    # The codec's range and the extremes are shown too, unless they would squeeze the bars.
    near = [x for x in (low, high, values.low[0], values.high[-1]) if 2 * start - stop <= x <= 2 * stop - start]
    start, stop = float(min([start, *near])), float(max([stop, *near]))
    bars = _BARS // 3 if len(values) <= 4 else _BARS
    whole = values.discrete and bool((values.low == np.rint(values.low)).all())
    if whole and _BARS / 4 <= stop - start < 2**24:  # Integer data needs integer widths, or some bars stay empty.
        step = float(np.ceil((stop - start) / _BARS))
        start = float(np.floor(start)) - 0.5
        bars = int((stop - start) // step) + 1
        stop = start + bars * step
    else:
        margin = (stop - start or abs(start) or 1) / (2 * bars - 2)
        start, stop = start - margin, stop + margin
    counts = np.diff(np.rint(values.count_below(np.linspace(start, stop, bars + 1)))).astype(np.int64)
    drawn = levels if levels is not None and len(levels) <= _DRAWN_LEVELS else np.zeros(0)
    drawn = drawn[(drawn >= start) & (drawn <= stop)]
    return {
        "start": start,
        "stop": stop,
        "counts": counts.tolist(),
        "beyond": int(values.total - counts.sum()),
        "range": [low, high] if max(-low, high) < _UNLIMITED else None,
        "levels": np.rint(1000 * (drawn - start) / (stop - start)).astype(int).tolist(),
    }
