"""A categorical column's figures in `quality.json`: how many values are unknown, and whether it has drifted."""

from collections.abc import Iterator, Sequence
from typing import cast

from ...quantization.errors import listing
from ...quantization.statistics.table import Statistics
from ..categories.column import DEFAULT_MAX_CATEGORIES
from ..categories.usage import CodeUsage
from ..categories.vocabulary import FIRST_CODE, MISSING, UNKNOWN, Vocabulary
from ..table.categorical import usage_part, value_counts
from .drift import judge_code_drift
from .quality import CategoryQuality, QualityWarning


def category_qualities(
    vocabularies: Sequence[Vocabulary], statistics: Statistics, is_reused: bool
) -> list[CategoryQuality]:
    """The figures of the packed rows, or of the fitted ones if none were packed. Drift needs a reused fit."""
    qualities = []
    for index, vocabulary in enumerate(vocabularies):
        at_fit = CodeUsage.of_counts(vocabulary.counts).counts
        now = cast(CodeUsage, statistics.parts.get(usage_part(index), CodeUsage(at_fit))).counts
        count, missing, unknown = int(now[UNKNOWN:].sum()), int(now[MISSING]), int(now[UNKNOWN])
        expected = _expected_unknown_share(vocabulary)
        drift, drifted = judge_code_drift(at_fit, now, expected, len(vocabularies)) if is_reused else (None, None)
        qualities.append(
            CategoryQuality(
                name=vocabulary.name,
                size=len(vocabulary),
                distinct=value_counts(statistics, index).distinct,
                count=count,
                missing=missing,
                unknown=unknown,
                missing_share=missing / max(count + missing, 1),
                unknown_share=unknown / max(count, 1),
                expected_unknown_share=expected,
                drift=drift,
                drifted=drifted,
            )
        )
    return qualities


def _expected_unknown_share(vocabulary: Vocabulary) -> float:
    """Good and Turing's estimate for new rows: the share of values that would be unknown if each in turn were new."""
    known = vocabulary.counts[FIRST_CODE:]
    unknown = vocabulary.counts[UNKNOWN] + known[known <= vocabulary.column.min_count].sum()
    return float(unknown / max(vocabulary.counts[UNKNOWN:].sum(), 1))


def category_warnings(
    vocabularies: Sequence[Vocabulary], qualities: Sequence[CategoryQuality]
) -> Iterator[QualityWarning]:
    """Of columns that have drifted, and of new vocabularies that are empty or that the default limit has cut."""
    if drifted := [quality for quality in qualities if quality.drifted]:
        shares = (
            f"{each.name} ({each.unknown_share:.1%} unknown, {each.expected_unknown_share:.1%} expected)"
            for each in drifted
        )
        message = f"The categories differ from those of the fit's rows in {listing(shares)}. If that lasts, fit again."
        yield QualityWarning(kind="category_drift", features=[each.name for each in drifted], message=message)
    for vocabulary, quality in zip(vocabularies, qualities, strict=True):
        if quality.drifted is not None:
            continue
        if len(vocabulary) == FIRST_CODE:
            reason = "no value reaches --min-count" if quality.count else "it has no value"
            message = f"The vocabulary of {quality.name} is empty: {reason}."
        elif len(vocabulary.values) == vocabulary.column.max_categories == DEFAULT_MAX_CATEGORIES < quality.distinct:
            message = (
                f"The vocabulary of {quality.name} has the {DEFAULT_MAX_CATEGORIES:,} most frequent of its "
                f"{quality.distinct:,} values, so {quality.unknown_share:.1%} are unknown. --max-categories sets that."
            )
        else:
            continue
        yield QualityWarning(kind="vocabulary", features=[quality.name], message=message)


def pooled_category(earlier: CategoryQuality, later: CategoryQuality) -> CategoryQuality:
    """The figures of two sets of rows under one vocabulary. `distinct` becomes a lower bound."""
    count, missing, unknown = (getattr(earlier, key) + getattr(later, key) for key in ("count", "missing", "unknown"))
    judged = [each for each in (earlier, later) if each.drifted is not None]
    changes = {
        "distinct": max(earlier.distinct, later.distinct),
        "count": count,
        "missing": missing,
        "unknown": unknown,
        "missing_share": missing / max(count + missing, 1),
        "unknown_share": unknown / max(count, 1),
        "drift": max((each.drift or 0 for each in judged), default=None),
        "drifted": any(each.drifted for each in judged) if judged else None,
    }
    return later.model_copy(update=changes)
