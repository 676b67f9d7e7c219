"""All that the page says of one table. What is under `charts` goes to its script."""

import math
from itertools import chain
from typing import Any

import numpy as np

from ...quantization.base.layout import Layout
from ...quantization.errors import listing
from ...quantization.levels.allocation import units
from ...quantization.quality.score import scaled_table_error
from ...storage.base.batches import shown
from ...storage.categories.vocabulary import FIRST_CODE
from ...storage.output.folder import OutputTable
from ...storage.output.quality import Quality
from ..forecast.forecaster import Forecaster, flags_of
from .advice import advise
from .backfill import backfilled
from .curve import curve, own_setting
from .drift import drift, has_baseline
from .features import differs, feature_rows
from .separation import separation

# A feature has lost much at this squared error over variance.
_MUCH_ERROR = 0.25


def section(table: OutputTable) -> dict[str, Any]:
    """The values that the report's template and charts show for one table."""
    entry, fit, statistics = table.entry, table.fit(), table.statistics()
    quality = backfilled(table.read_quality(), fit, statistics)
    forecaster = Forecaster(statistics, fit, fit.fit_options)
    runs = [(run, table.read_quality(run)) for run in entry.runs]
    classes, changes = separation(fit, statistics), drift(runs)
    rows = feature_rows(fit, statistics, quality, classes.pop("kept_by_feature") if classes else None)
    error, held_out = quality.error, _held_out_error(quality, fit.layout, statistics.source_variance)
    reused = has_baseline(quality) or changes is not None
    predicted = curve(forecaster, quality, held_out, reused)
    # Rows that were packed under an earlier fit are new to it, and may fare worse than it expected.
    on_new_rows = max(error or 0, held_out or 0) if reused else held_out
    drifted = {name for _, run_quality in runs for name in run_quality.drifted_features()}
    damaged, negligible = _damaged(quality, fit.layout, statistics.source_variance, drifted)
    current = {
        "bytes": entry.bytes_per_row,
        "error": error,
        "held_out_error": held_out,
        "differs": differs(error, held_out),
        "reused": reused,
    }
    points = [
        {
            "line": point.line,
            "own": point.line == predicted.own_line,
            "flags": flags_of(point.setting),
            "bytes": point.bytes,
            "error": point.error,
            "held_out_error": point.held_out_error,
        }
        for point in predicted.points
    ]
    stored = {field.name for feature in fit.sparse for field in feature.fields(feature.name)} | set(fit.vocabularies)
    sparse_bytes = forecaster.sparse_bytes(fit.sparse[0].bits) if fit.sparse else 0
    notices: dict[str, list[str]] = {}  # Of each kind, the table's warnings, or else the latest run's that has some.
    for warnings in (*(run_quality.warnings for _, run_quality in runs), quality.warnings):
        kinds = dict.fromkeys(warning.kind for warning in warnings)
        notices |= {kind: [warning.message for warning in warnings if warning.kind == kind] for kind in kinds}
    return {
        "name": table.name,
        "entry": entry,
        "rows": quality.rows,
        "width": fit.layout.width,
        "flags": flags_of(own_setting(fit.fit_options)),
        "measured": quality.measured,
        "error": error,
        "nmse": quality.nmse,
        "scales": sorted({feature.scale for feature in quality.features if feature.scale}),
        "negligible": negligible,
        "float32_bytes": forecaster.float32_bytes,
        "packed_bytes": quality.rows * entry.bytes_per_row + sparse_bytes,
        "passed": listing((name for name in table.columns if name not in stored), 12),
        "warnings": [*damaged, *chain(*notices.values())],
        "job_advice": quality.advice,
        "advice": advise(table, forecaster, predicted.points, on_new_rows, reused),
        "curve_notes": predicted.notes,
        "vectors": [
            {
                "name": name,
                "width": fit.layout.spans[name].stop - fit.layout.spans[name].start,
                "error": max(cosine, 0),
                "degrees": math.degrees(math.acos(min(max(1 - cosine, -1), 1))),
            }
            for name, cosine in quality.cosine_error.items()
        ],
        "sparse": [
            measured.model_dump() | {"bits": fitted.bits}
            for measured, fitted in zip(quality.sparse, fit.sparse, strict=True)
        ],
        "categories": [
            measured.model_dump()
            | {"drifted": measured.name in drifted, "top": listing(map(shown, vocabulary[FIRST_CODE : FIRST_CODE + 5]))}
            for measured, vocabulary in zip(quality.categories, fit.vocabularies.values(), strict=True)
        ],
        "runs": [
            {"run": run, "error": run_quality.error, "drifted": len(run_quality.drifted_features())}
            for run, run_quality in runs
        ],
        "classes": classes,
        "drift": changes,
        "charts": {"features": rows, "curve": points, "current": current, "drift": changes and changes["features"]},
    }


def _held_out_error(quality: Quality, layout: Layout, variance: np.ndarray) -> float | None:
    """`quality.error` on new rows."""
    if not any(feature.scale for feature in quality.features):
        return quality.held_out_nmse
    held_out = np.array([feature.held_out_nmse for feature in quality.features], float)
    scaled = np.array([feature.scaled_nmse for feature in quality.features], float)
    return scaled_table_error(layout, variance, held_out * variance, scaled)


def _damaged(quality: Quality, layout: Layout, variance: np.ndarray, drifted: set[str]) -> tuple[list[str], str]:
    """A warning of the features that fare far worse than their table, and the names of those that only seem to.

    More bits would not help a feature that has `drifted`, and the job has its own warning for those.
    """
    limit, damaged, negligible = max(_MUCH_ERROR, 3 * (quality.error or 0)), [], []
    weighed = zip(quality.features, variance / units(layout, variance, [None] * layout.width), strict=True)
    for feature, weight in sorted(weighed, key=lambda pair: -(pair[0].error or 0)):
        if (feature.error or 0) * weight > limit and feature.name not in drifted:
            damaged.append(f"{feature.name} ({feature.error:.2g})")
        elif (feature.error or 0) > limit and weight < 0.01:
            negligible.append(feature.name)
    warning = (
        f"The error is far above the table's in {listing(damaged)}. If that matters, give them more bits with "
        "--columns or keep them as they are with --raw."
    )
    return [warning] * bool(damaged), listing(negligible)
