"""The quality gates `--max-clipped` and `--max-error`: their limits by feature, and what fails them."""

from collections.abc import Iterator, Sequence

from ...quantization.base.layout import Layout, match_names
from ...quantization.errors import listing
from .quality import Quality

Limits = float | dict[str, float | None] | None
"""One limit for all features, or limits by name or glob, where None exempts a feature."""


def limits_by_feature(option: str, limits: Limits, layout: Layout, sparse: Sequence[str]) -> dict[str, float]:
    """The limit of each dense or sparse feature that has one. Raises `ConfigError` if a pattern matches nothing.

    The most specific entry holds: a feature's name, then its column's, then the longest glob.
    """
    columns = {column.name: column.feature_names for column in layout.columns} | {name: [name] for name in sparse}
    dimensions = set(layout.feature_names) - columns.keys()
    patterns = (limits if isinstance(limits, dict) else {"*": limits}) if columns else {}
    resolved: dict[str, float | None] = {}
    for pattern in sorted(patterns, key=lambda name: (name in dimensions, name in columns, len(name), name)):
        if pattern in dimensions:
            resolved[pattern] = patterns[pattern]
            continue
        for column in match_names(option, [pattern], list(columns), "feature"):
            resolved |= dict.fromkeys(columns[column], patterns[pattern])
    return {name: limit for name, limit in resolved.items() if limit is not None}


def failed_gates(quality: Quality, layout: Layout, max_clipped: Limits, max_error: Limits) -> Iterator[str]:
    """A message for each limit that some features exceed. A feature whose figure is unknown fails."""
    sparse = [feature.name for feature in quality.sparse]
    for option, limits in (("--max-clipped", max_clipped), ("--max-error", max_error)):
        by_feature = limits_by_feature(option, limits, layout, sparse)
        over: dict[float, list[tuple[float, str]]] = {}
        unknown: dict[float, list[str]] = {}
        for feature, baseline in quality.with_baselines():
            if (limit := by_feature.get(feature.name)) is None:
                continue
            is_error = option == "--max-error"
            value = feature.error if is_error else feature.clipped_share
            at_fit = baseline and (baseline.expected_error if is_error else baseline.clipped_share)
            if value is None:
                unknown.setdefault(limit, []).append(feature.name)
            elif value > limit:
                scale = f" on its {feature.scale} scale" if is_error and feature.scale else ""
                was = "" if at_fit is None else f", {at_fit:.3g} at the fit"
                over.setdefault(limit, []).append((-value, f"{feature.name} ({value:.3g}{scale}{was})"))
        for limit, features in sorted(over.items()):
            yield f"{option} {limit:g} is exceeded by {listing((text for _, text in sorted(features)), 20)}."
        for limit, names in sorted(unknown.items()):
            advice = "" if quality.measured else " Give the gate to `featpack run`, which measures every row."
            yield f"{option} {limit:g} cannot be checked: the error is unknown for {listing(names)}.{advice}"
