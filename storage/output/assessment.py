"""What packing cost a table, and what the user should be warned of: making the `Quality` record."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from ...quantization.base.layout import Layout
from ...quantization.errors import listing
from ...quantization.quality.damage import Damage
from ...quantization.quality.goal_advice import features_helped_by_goal
from ...quantization.quality.profile import Profile
from ...quantization.quality.score import scaled_table_error, table_error
from ...quantization.rotation.groups import sampled_rows
from ...quantization.statistics.table import Statistics
from ..table.fit import Fit
from ..table.roles import TableSpec
from ..table.sparse import sparse_stats
from .category_quality import category_qualities, category_warnings
from .codec_quality import CodecQuality
from .feature_warnings import feature_warnings, timestamp_advice
from .quality import Baseline, FeatureQuality, Quality, QualityWarning, SparseQuality

# The error under a reused fit has risen once it is this many times the expected one, and above it by this much.
_ERROR_FACTOR, _ERROR_MARGIN = 2, 0.005


def assess(
    spec: TableSpec,
    fit: Fit,
    statistics: Statistics,
    baseline: Baseline | None = None,
    sparse_baseline: Baseline | None = None,
    notes: Sequence[tuple[str, str]] = (),
) -> Quality:
    """Measured if the statistics have the part "damage", and otherwise estimated from the sketches and the sample.

    The baselines are those of a reused fit. `notes` are more warnings, each a kind and a message.
    """
    padding_warnings = _padding_warnings(fit, statistics)
    statistics = statistics.with_padding_as_values(fit.codec.unmarked_matrices)  # As they were packed.
    damage, layout = cast(Damage | None, statistics.parts.get("damage")), fit.layout
    profiles: Sequence[Profile | None] = fit.profiles or [None] * (1 + len(fit.sparse))
    logged = layout.select("--log-scale", spec.fit_options.log_scale)
    dense = CodecQuality(fit.feature_names, fit.codec, statistics, baseline, profiles[0], logged)
    assessed, sparse = dense.features(), []
    features = [feature.quality for feature in assessed]
    for index, feature in enumerate(fit.sparse):
        values = sparse_stats(statistics, index).as_table(statistics.parts.get(f"damage_sparse_{index}"))
        before = sparse_baseline[index : index + 1] if sparse_baseline else None
        is_logged = np.array([feature.name in fit.fit_options.log_scale])
        (entries,) = CodecQuality(
            [feature.name], feature.codec, values, before, profiles[1 + index], is_logged
        ).features()
        figures = entries.quality
        assessed += [entries] * bool(figures.count)
        sparse.append(
            SparseQuality(
                **figures.model_copy(update={"bits": feature.bits}).model_dump(),
                size=feature.size,
                entries=figures.count,
                estimated_nmse=figures.nmse if figures.deviation or figures.nmse else None,
                baseline=entries.baseline,
            )
        )
    variances, errors = dense.variances, dense.errors
    is_scaled = not np.isnan(dense.scaled_errors).all()
    vectors = [column.name for column in layout.columns if column.vector]
    cosines = zip(vectors, damage.cosine_error, damage.cosine_rows, strict=True) if damage else ()
    general = [
        ("error_rose", _error_note(dense, layout, features)),
        ("label", _label_note(spec.label, statistics)),
        ("target", _target_note(spec, variances, errors)),
    ]
    for option, name in spec.absent.items():
        general.append(("input", f"The input has no column {name!r}, so these rows were packed without --{option}."))
    warnings = padding_warnings + feature_warnings(assessed, fit.fit_options, {feature.name for feature in fit.sparse})
    vocabularies = list(fit.vocabularies.values())
    categories = category_qualities(vocabularies, statistics, is_reused=baseline is not None)
    warnings += category_warnings(vocabularies, categories)
    warnings += [QualityWarning(kind=kind, features=[], message=note) for kind, note in [*general, *notes] if note]
    return Quality(
        measured=damage is not None,
        rows=statistics.rows,
        nmse=table_error(layout, variances, errors),
        scaled_nmse=scaled_table_error(layout, variances, errors, dense.scaled_errors) if is_scaled else None,
        held_out_nmse=table_error(layout, dense.fit_variances, dense.held_out_errors),
        features=features,
        cosine_error={name: float(total / rows) for name, total, rows in cosines if rows},
        sparse=sparse,
        categories=categories,
        baseline=dense.baseline,
        warnings=warnings,
        sampled_rows=sampled_rows(statistics),
        advice=[] if baseline else _goal_advice(spec, fit, statistics) + timestamp_advice(assessed),
    )


def _padding_warnings(fit: Fit, statistics: Statistics) -> list[QualityWarning]:
    """A warning for each matrix column whose vectors of zeros the fit has no bits for, or that holds nothing else."""
    warnings = []
    for matrix in fit.codec.matrices:
        if not (vectors := int(statistics.padding[matrix.features[:, 0]].sum())):
            continue
        if not statistics.features.count[matrix.span].any():
            message = f"Every position of {matrix.name} is padding or missing, in all of these rows."
            warnings.append(QualityWarning(kind="all_padding", features=[], message=message))
        if matrix in fit.codec.unmarked_matrices:
            message = (
                f"The fitted rows had no padding in {matrix.name}, so its vectors of zeros ({vectors:,}) were packed "
                "as ordinary values. Do not rely on them to come back exactly, or to stay zero when normalized. Fit "
                f"again with --columns '{{{matrix.name}: {{padded: true}}}}', or with false if they are not padding."
            )
            warnings.append(QualityWarning(kind="padding", features=[], message=message))
    return warnings


def _error_note(dense: CodecQuality, layout: Layout, features: list[FeatureQuality]) -> str:
    """A warning if rows under a reused fit lose clearly more than held-out rows of the fit would.

    A feature that has not drifted owes any rise to a few extreme values, by chance, unless it shares its codes with
    other features and none of its values was clipped.
    """
    if not dense.baseline:
        return ""
    at_fit = np.array([before.expected_error for before in dense.baseline], float)
    now = np.array([feature.error for feature in features], float)
    is_lasting = [feature.drifted or (feature.bits is None and not feature.clipped) for feature in features]
    error, expected, lasting = (
        table_error(layout, dense.fit_variances, shares * dense.fit_variances)
        for shares in (now, at_fit, np.where(is_lasting, now, at_fit))
    )
    if error is None or expected is None or lasting is None:
        return ""
    if min(error, lasting) <= max(_ERROR_FACTOR * expected, expected + _ERROR_MARGIN):
        return ""
    return (
        f"The error on these rows is {error:.3g}, against {expected:.3g} on new rows like those of the fit. "
        "If that lasts, fit again."
    )


def _target_note(spec: TableSpec, variances: np.ndarray, errors: np.ndarray) -> str:
    target = spec.fit_options.target_error
    error = table_error(spec.layout, variances, errors, spec.fit_options.settings(spec.layout)) if target else None
    if error is None or target is None or error <= target:
        return ""
    return (
        f"The fit aimed at --target-error {target:g}, but the error on these rows is {error:.3g}. "
        "Fit with a lower target, and set --max-error to refuse such a result."
    )


def _label_note(label: str | None, statistics: Statistics) -> str:
    classes = statistics.classes
    if classes is None:
        return ""
    if classes.refusal or not classes.labels:
        return f"The label {label!r} has no class means: {classes.refusal or 'it has no classes (no row has one)'}."
    if len(classes.labels) > max(1000, classes.rows.sum() // 10):
        return f"The label {label!r} has {len(classes.labels):,} classes, too many for their means to say much."
    return ""


def _goal_advice(spec: TableSpec, fit: Fit, statistics: Statistics) -> list[str]:
    """For a `clip` fit, a recommendation of `--goal model` if that would keep much more of some features."""
    options = spec.fit_options
    if fit.codec.scheme != "clip" or not fit.layout.width:
        return []
    helped = features_helped_by_goal(fit.codec, fit.layout, options, statistics.features)
    removed = [f"--{name}" for name in ("scheme", "range", "percentiles") if name in options.model_fields_set]
    removed += ["the ranges in --columns"] * any(each.range or each.percentiles for each in options.columns.values())
    added = "--goal model"
    if fit.codec.mask and options.bits in (1, 2):  # So few bits cannot spare a code, but the mask's bytes can.
        added, removed = f"{added} --bytes-per-row {fit.codec.bytes_per_row}", [*removed, "--bits"]
    text = (
        f"Evenly spaced levels blur the order of the values in {listing(fit.feature_names[j] for j in helped)}. "
        f"To keep much more of that for a model, in no more bytes, add {added}"
        + (f" and leave out {listing(removed)}." if removed else ".")
    )
    return [text] * bool(helped)
