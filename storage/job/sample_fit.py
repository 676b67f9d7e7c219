"""The fit of a sample, for `--fit-rows`: where it is saved, and whether it is good enough for all the rows."""

import numpy as np

from ...quantization.errors import listing
from ...quantization.quality.score import scaled_table_error
from ...quantization.statistics.table import Statistics
from ..categories.vocabulary import UNKNOWN
from ..output.assessment import assess
from ..output.codec_quality import CodecQuality
from ..output.gates import failed_gates
from ..table.fit import Fit
from ..table.packing import without_damage
from ..table.sparse import sparse_stats
from .folder import Fitted
from .plan import Plan, TablePlan

# The promise is 5%. The rest allows for the error of the full fit being a prediction.
_ERROR_MARGIN = 0.04
# A feature is ruined if it loses this much more of its variance, as a flag does that the sample never saw set.
_RUINED = 0.5
# A mean to fill with may be off by this many standard deviations.
_FILL_MARGIN = 0.1
# Errors below this share of the variance are rounding.
_NEGLIGIBLE = 1e-12


def read_sample_fit(plan: Plan, table: int) -> Fitted | None:
    """The fit of a table's sample, if there is one."""
    content = plan.folder.read(plan.folder.sample_fitted(table))
    return None if content is None else Fitted.model_validate_json(content)


def shortfall(table: TablePlan, sampled: Fit, full: Fit, statistics: Statistics) -> str:
    """Why the `sampled` fit must give way to the `full` one, or "" if it need not.

    `statistics` are of all rows, with the errors measured under the sampled fit. Both fits' profiles are of them.
    """
    if sampled.fit_id == full.fit_id:
        return ""
    for name, vocabulary in sampled.vocabularies.items():
        if vocabulary.counts[UNKNOWN] > full.vocabularies[name].counts[UNKNOWN] * (1 + _ERROR_MARGIN):
            return f"lacked categories of {name}"
    if sampled.codec.bytes_per_row > full.codec.bytes_per_row:
        return f"took {sampled.codec.bytes_per_row:,} bytes a row, where {full.codec.bytes_per_row:,} are enough"
    pairs = zip(_qualities(sampled, statistics), _qualities(full, without_damage(statistics)), strict=True)
    for index, (measured, predicted) in enumerate(pairs):
        now, best = _shares(measured), _shares(predicted)
        ruined = (now > best + _RUINED) | ((best < _NEGLIGIBLE) & (now >= _NEGLIGIBLE))
        if ruined.any():
            return f"lacked values of {listing(measured.names[j] for j in np.flatnonzero(ruined).tolist())}"
        error, least = (float(now[0]), float(best[0])) if index else (_total(full, measured), _total(full, predicted))
        if error > least * (1 + _ERROR_MARGIN) + _NEGLIGIBLE:
            return f"had an error of {error:.3g}, against {least:.3g}"
    if broken := _broken_option(table, sampled, full, statistics):
        return broken
    target = table.spec.options.target_error
    if target or table.max_clipped is not None or table.max_error is not None:
        quality = assess(table.spec, sampled, statistics)
        if any(warning.kind == "target" for warning in quality.warnings):
            return f"missed --target-error {target:g}"
        if any(failed_gates(quality, sampled.layout, table.max_clipped, table.max_error)):
            return "failed a quality gate"
    return ""


def _broken_option(table: TablePlan, sampled: Fit, full: Fit, statistics: Statistics) -> str:
    """What `--fill mean` or `--range minmax` promises of all rows, and the `sampled` fit does not keep."""
    stats, names = statistics.features, np.array(full.feature_names)
    if sampled.codec.fill is not None and full.codec.fill is not None:
        is_far = np.abs(sampled.codec.fill - full.codec.fill) > _FILL_MARGIN * np.sqrt(statistics.source_variance)
        if (wrong := is_far & (stats.missing > 0)).any():
            return f"had another mean to fill {listing(names[wrong].tolist())} with"
    is_minmax = np.array([each.range == "minmax" for each in table.spec.options.settings(full.layout)], bool)
    low, high = sampled.codec.limits
    is_narrower = (low > np.maximum(stats.minimum, full.codec.limits[0])) | (
        high < np.minimum(stats.maximum, full.codec.limits[1])
    )
    if (clipped := is_minmax & is_narrower).any():
        return f"lacked the extremes of {listing(names[clipped].tolist())}, which --range minmax keeps"
    return ""


def _qualities(fit: Fit, statistics: Statistics) -> list[CodecQuality]:
    """The errors of the dense features, then of each sparse one."""
    groups = [(fit.feature_names, fit.codec, statistics)]
    for index, feature in enumerate(fit.sparse):
        values = sparse_stats(statistics, index).as_table(statistics.parts.get(f"damage_sparse_{index}"))
        groups.append(([feature.name], feature.codec, values))
    return [
        CodecQuality(names, codec, values, None, profile, np.zeros(len(names), bool))
        for (names, codec, values), profile in zip(groups, fit.profiles, strict=True)
    ]


def _shares(quality: CodecQuality) -> np.ndarray:
    """Each feature's error over its variance, on the scale that it was fitted on."""
    plain = quality.errors / quality.units
    return np.where(np.isnan(quality.scaled_errors), plain, quality.scaled_errors)


def _total(fit: Fit, quality: CodecQuality) -> float:
    error = scaled_table_error(fit.layout, quality.variances, quality.errors, quality.scaled_errors)
    return np.nan if error is None else error
