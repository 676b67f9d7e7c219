"""What `--lean` keeps of a table's statistics: a `Quality` for each run with no input value, and their pool."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from ...quantization.base.layout import Layout
from ...quantization.quality.score import scaled_table_error, table_error
from .category_quality import pooled_category
from .manifest import Run
from .quality import FeatureQuality, Figures, Quality, SparseQuality

PLACEHOLDER = b"This output was written with --lean, and keeps no statistics.\n"
"""The content of the file that the manifest names in place of each file of statistics."""

# The moments and errors of fewer values than this would come close to giving the values away.
_FEW_VALUES = 8
_COUNTS = ("count", "missing", "infinite", "zeros", "clipped", "outliers", "entries")
_ERRORS = ("mse", "nmse", "scaled_nmse", "held_out_nmse", "cast_nmse", "estimated_nmse")
# These warnings tell of one job's input, and not of the table's rows.
_JOB_WARNINGS = frozenset({"input", "rejected", "empty_rows", "passed", "replaced", "label"})

_Feature = TypeVar("_Feature", FeatureQuality, SparseQuality)


def without_values(quality: Quality) -> Quality:
    """The quality with no feature's minimum or maximum, and with rough figures for a feature of very few values."""
    stripped = [_without_values(feature, baseline) for feature, baseline in quality.with_baselines()]
    dense = len(quality.features)
    changes: dict[str, Any] = {"features": stripped[:dense], "sparse": stripped[dense:], "sampled_rows": 0}
    changes["warnings"] = [warning for warning in quality.warnings if warning.kind != "label"]
    if quality.rows < _FEW_VALUES:
        changes |= {key: _two_digits(getattr(quality, key)) for key in ("nmse", "scaled_nmse")}
    return quality.model_copy(update=changes)


def _without_values(feature: FeatureQuality | SparseQuality, baseline: Figures | None) -> Any:
    figures, changes = dict(feature), dict[str, Any](min=None, max=None)
    if 0 < figures.get("count", 0) < _FEW_VALUES:
        changes |= {key: _two_digits(figures[key]) for key in (*_ERRORS, "deviation") if key in figures}
        spread = max(feature.deviation or 0, (baseline and baseline.deviation) or 0)
        if spread and figures["mean"] is not None:
            step = 2.0 ** math.floor(math.log2(spread) - 3)
            changes["mean"] = round(figures["mean"] / step) * step
        else:
            changes["mean"] = _two_digits(figures["mean"])
    return feature.model_copy(update=changes)


def _two_digits(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.2g}")


def of_run(quality: Quality, name: str) -> Quality:
    """A run's quality, ready for `pooled`: it has only the warnings about its rows, and they name the run."""
    warnings = [
        warning.model_copy(update={"message": f"In the run {name}: {warning.message}"})
        for warning in quality.warnings
        if warning.kind not in _JOB_WARNINGS
    ]
    return quality.model_copy(update={"warnings": warnings})


def pooled_runs(layout: Layout, runs: Iterable[tuple[Run, Quality]]) -> Quality:
    """The quality of a table, from that of each of its runs in order."""
    return reduce(partial(pooled, layout), (of_run(quality, run.name) for run, quality in runs))


def pooled(layout: Layout, earlier: Quality, later: Quality) -> Quality:
    """The quality of two sets of rows that were packed with one fit, with no need of their statistics.

    Counts, moments and errors combine as the statistics would. Distributions do not, so a feature has drifted if it has
    in either set, and each kind of warning is that of the last set to have one.
    """
    rows, judged = earlier.rows + later.rows, later if later.baseline is not None else earlier
    baselines = [baseline for _, baseline in judged.with_baselines()]
    sides: list[list[Any]] = [[*each.features, *each.sparse] for each in (earlier, later)]
    pairs = zip(sides[0], sides[1], baselines, strict=True)
    merged = [_pool_feature(first, second, baseline, rows) for first, second, baseline in pairs]
    features, sparse = merged[: layout.width], merged[layout.width :]
    variances = np.array(
        [_variance(dict(feature), before) for feature, before in zip(features, baselines, strict=False)]
    )
    errors, scaled = (np.array([getattr(each, key) for each in features], float) for key in ("mse", "scaled_nmse"))
    renewed = {warning.kind for warning in later.warnings}
    return Quality(
        measured=earlier.measured and later.measured,
        rows=rows,
        nmse=table_error(layout, variances, errors),
        scaled_nmse=None if np.isnan(scaled).all() else scaled_table_error(layout, variances, errors, scaled),
        held_out_nmse=judged.held_out_nmse,
        features=features,
        cosine_error={
            name: _average([each.cosine_error.get(name) for each in (earlier, later)], [earlier.rows, later.rows]) or 0
            for name in earlier.cosine_error | later.cosine_error
        },
        sparse=sparse,
        categories=list(map(pooled_category, earlier.categories, later.categories)),
        baseline=judged.baseline,
        warnings=[*(warning for warning in earlier.warnings if warning.kind not in renewed), *later.warnings],
        sampled_rows=(earlier.sampled_rows or 0) + (later.sampled_rows or 0),
    )


def _pool_feature(earlier: _Feature, later: _Feature, baseline: Figures | None, rows: int) -> Any:
    parts = dict(earlier), dict(later)

    def values(key: str) -> list[Any]:
        return [part.get(key) for part in parts]

    def counts(key: str) -> list[int]:
        return [count or 0 for count in values(key)]

    changes: dict[str, Any] = {key: sum(counts(key)) for key in _COUNTS if key in parts[1]}
    if "count" not in changes:  # The first release recorded no more than this of a sparse feature.
        return later.model_copy(update=changes)
    weights = counts("count")
    changes |= {key: _average(values(key), weights) for key in ("mean", "mse", "scaled_nmse")}
    mean = changes["mean"]
    spreads = [part["deviation"] ** 2 + (part["mean"] - mean) ** 2 if part.get("count") else None for part in parts]
    changes["deviation"] = None if mean is None else math.sqrt(_average(spreads, weights) or 0)
    unit = _unit(changes, baseline)
    cast_errors = [(part.get("cast_nmse") or 0) * _unit(part, baseline) for part in parts]
    present = [count + infinite for count, infinite in zip(weights, counts("infinite"), strict=True)]
    non_zero = [count - zeros for count, zeros in zip(present, counts("zeros"), strict=True)]
    changes |= {
        "min": None,
        "max": None,
        "nmse": (changes["mse"] or 0) / unit,
        "cast_nmse": (_average(cast_errors, weights) or 0) / unit,
        "clipped_share": changes["clipped"] / max(sum(present), 1),
        "missing_share": changes["missing"] / max(rows, 1),
        "lost_share": _average(values("lost_share"), non_zero) or 0.0,
        "drift": max((drift for drift in values("drift") if drift is not None), default=None),
        "drifted": any(values("drifted")) if baseline else None,
    }
    changes["mse"] = changes["mse"] or 0.0
    if isinstance(later, SparseQuality):
        changes |= {"estimated_nmse": changes["nmse"], "baseline": baseline}
    return later.model_copy(update=changes)


def _variance(figures: dict[str, Any], baseline: Figures | None) -> float:
    """The larger of the rows' variance and the fit's, as in `CodecQuality`."""
    return float(max(figures.get("deviation") or 0, (baseline and baseline.deviation) or 0) ** 2)


def _unit(figures: dict[str, Any], baseline: Figures | None) -> float:
    return _variance(figures, baseline) or float(figures.get("mean") or 1) ** 2


def _average(values: Sequence[float | None], weights: Sequence[int]) -> float | None:
    """The weighted mean of the known values, which is exact if they are equal. None if they have no weight."""
    known = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None and weight]
    if not known:
        return None
    origin = known[0][0]
    return origin + sum((value - origin) * weight for value, weight in known) / sum(weight for _, weight in known)
