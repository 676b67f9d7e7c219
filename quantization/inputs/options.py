"""Resolves the options `features`, `normalize`, `fill` and `missing_marks` against a table's columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from ..base.layout import Column, Layout, match_names
from ..codec import Codec
from ..errors import ConfigError, did_you_mean
from ..statistics.marginals import Marginals
from .model_inputs import ModelInputs
from .normalization import Normalization

Method = Literal["standard", "quantile"]
Names = str | Sequence[str] | None
Normalize = Method | Mapping[str, Method | None] | None
Fill = Literal["mean"] | float | None
Marks = bool | Names

# A column of `x`, and the codec's features that it holds.
_Selection = list[tuple[Column, np.ndarray]]


def model_inputs(
    codec: Codec,
    layout: Layout,
    means: np.ndarray,
    marginals: Callable[[], Marginals],
    *,
    features: Names,
    normalize: Normalize,
    fill: Fill,
    missing_marks: Marks,
) -> ModelInputs:
    """The work of `Fit.inputs`, which describes the options. `marginals` is called only if a feature is normalized."""
    selection = _select(layout, features)
    selected = np.concatenate([np.zeros(0, np.int64), *(indices for _, indices in selection)])
    methods = _methods(layout, normalize)[selected]
    normalization = Normalization.identity(len(selected))
    if (methods != "").any():
        normalization = _normalization(methods, means[selected], marginals(), selected)
    if isinstance(fill, str) and fill != "mean":
        raise ConfigError(f"fill must be 'mean', a number or None, not {fill!r}")
    marks = _marks(codec, selection, missing_marks)
    positions = np.zeros(layout.width, np.int64)
    positions[selected] = np.arange(len(selected))
    marked = np.array([positions[feature] for _, indices in marks for feature in indices], np.int64)
    columns = tuple(column for column, _ in selection + marks)
    return ModelInputs(
        codec, selected, normalization, means[selected] if isinstance(fill, str) else fill, marked, columns
    )


def _patterns(option: str, names: Any) -> list[str]:
    patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if isinstance(names, set | frozenset) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{option} must be a list of column names or globs, not {names!r}")
    return patterns


def _select(layout: Layout, features: Names) -> _Selection:
    indices = np.arange(layout.width)
    columns = {column.name: (column, indices[layout.spans[column.name]]) for column in layout.columns}
    if features is None:
        return list(columns.values())
    singles = {name: j for j, name in enumerate(layout.feature_names) if name not in columns}
    chosen: dict[str, tuple[Column, np.ndarray]] = {}
    for pattern in _patterns("features", features):
        if pattern in singles:
            chosen[pattern] = Column(pattern), indices[[singles[pattern]]]
        else:
            chosen |= {name: columns[name] for name in match_names("features", [pattern], list(columns), "feature")}
    counts = np.bincount(np.concatenate([indices[:0], *(part for _, part in chosen.values())]))
    for feature in np.flatnonzero(counts > 1):
        raise ConfigError(f"features: {layout.feature_names[feature]!r} is named both alone and with its column.")
    return list(chosen.values())


def _methods(layout: Layout, normalize: Normalize) -> np.ndarray:
    """Each feature's method, or "". Its own name goes before its column's, and that before a glob. Later globs win."""
    by_pattern = normalize if isinstance(normalize, Mapping) else {"*": normalize}
    for method in by_pattern.values():
        if method is not None and not (isinstance(method, str) and method in get_args(Method)):
            hint = did_you_mean(method, get_args(Method)) if isinstance(method, str) else ""
            raise ConfigError(
                f"normalize must be 'standard', 'quantile', None or a dict of those by column, not {method!r}.{hint}"
            )
    if not isinstance(normalize, Mapping):
        return np.full(layout.width, normalize or "", object)
    methods, singles = np.full(layout.width, "", object), set(layout.feature_names)
    patterns = _patterns("normalize's keys", list(normalize))
    for pattern in sorted(patterns, key=lambda pattern: (pattern in singles, pattern in layout.spans)):
        methods[layout.select("normalize", [pattern])] = normalize[pattern] or ""
    return methods


def _normalization(methods: np.ndarray, means: np.ndarray, marginals: Marginals, selected: np.ndarray) -> Normalization:
    is_standard, deviations = methods == "standard", marginals.deviations[selected]
    shift, scale = np.where(is_standard, means, 0), np.where(is_standard & (deviations > 0), deviations, 1)
    normalization, ranked = Normalization.identity(len(selected)), np.flatnonzero(methods == "quantile")
    if len(ranked):
        if not marginals.knots.shape[1]:
            raise ConfigError(
                "normalize='quantile' needs the quantiles of the fitted rows, which this output lacks: the first "
                "release packed it with another output's fit. Use 'standard', or pack again with --fit naming that one."
            )
        knots, scores = marginals.knots[selected[ranked]], marginals.scores[selected[ranked]]
        normalization = replace(normalization, ranked=ranked, knots=knots, scores=scores)
    return replace(normalization, shift=shift, scale=scale)


def _marks(codec: Codec, selection: _Selection, missing_marks: Marks) -> _Selection:
    """The columns of marks. A vector that can only be missing as a whole, or never, has a single mark."""
    if missing_marks is None or missing_marks is False:
        return []
    flags = _missing_flags(codec)
    by_name = {column.name: (column, indices) for column, indices in selection}
    if missing_marks is True:
        names = [name for name, (_, indices) in by_name.items() if (flags[indices] >= 0).any()]
    else:
        names = match_names(
            "missing_marks", _patterns("missing_marks", missing_marks), list(by_name), "selected column"
        )
    marks: _Selection = []
    for column, indices in (by_name[name] for name in names):
        if missing_marks is not True and codec.fill is not None and not np.isnan(codec.fill[indices]).all():
            raise ConfigError(
                f"missing_marks: {column.name!r} was packed with --fill, so its rows do not record what was missing. "
                "Pack it without --fill, and pass fill when you read it."
            )
        if (name := f"missing({column.name})") in by_name:
            raise ConfigError(f"missing_marks: the name {name!r} is that of a feature. Leave one of the two out.")
        is_shared = (flags[indices] == flags[indices[0]]).all()
        marks.append((Column(name), indices[:1]) if is_shared else (replace(column, name=name), indices))
    return marks


def _missing_flags(codec: Codec) -> np.ndarray:
    """Per feature, -1 if it is never missing. Otherwise a number, which features share if they share a mask bit."""
    flags = np.full(codec.width, -1)
    if codec.mask:
        flags[codec.mask.columns] = codec.width + codec.mask.slots
    for segment in codec.segments:
        if segment is not codec.mask:
            nullable = segment.columns[segment.marks_missing]
            flags[nullable] = nullable
    return flags if codec.fill is None else np.where(np.isnan(codec.fill), flags, -1)
