"""Fitting a codec to rows or statistics. Handles raw features, fills, padding and the mask for every scheme."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from .base.layout import Column, Layout
from .base.matrices import Matrix, matrices_of
from .base.options import FitOptions
from .codec import Codec
from .errors import ConfigError, DataError
from .forms import Mask, Raw, Segment
from .forms.padding import Padding
from .kernels.arrays import FLOAT32_MAX, column_names, float_matrix, select_columns, side_by_side
from .kernels.frames import as_numpy, frame_blocks
from .levels.model_goal import ranked_features
from .scheme import Coding, FitRequest, get_scheme
from .statistics.features import FeatureStats
from .statistics.padding import fitted_stats
from .statistics.table import Statistics, StatisticsCollector

_BATCH_VALUES = 2**24


def check_options(layout: Layout, options: FitOptions) -> None:
    """Raise `ConfigError` if the options are invalid for their scheme or these columns."""
    get_scheme(options.scheme).check(layout, options)
    layout.select("--raw", options.raw)
    layout.select("--nullable", options.nullable)
    if any(matrix.padded for matrix in matrices_of(layout, options)) and not get_scheme(options.scheme).has_mask:
        raise ConfigError(f"the {options.scheme} format has no place for padding bits. Leave `padded` out.")


def scheme_matrices(layout: Layout, options: FitOptions) -> list[Matrix]:
    """The matrix columns under the options' scheme. Another project's format has no padding bits."""
    return matrices_of(layout, options, can_pad=get_scheme(options.scheme).has_mask) if layout.shapes else []


def stats_to_fit(statistics: Statistics, layout: Layout, options: FitOptions) -> FeatureStats:
    """The statistics that each feature's levels and normalization come from."""
    return fitted_stats(statistics.features, statistics.padding, scheme_matrices(layout, options))


def new_collector(layout: Layout, options: FitOptions) -> StatisticsCollector:
    """Create a collector of the statistics that `fit_statistics` needs for these options."""
    extras = get_scheme(options.scheme).collectors(layout, options)
    return StatisticsCollector(layout, extras, scheme_matrices(layout, options))


def fit_statistics(statistics: Statistics, layout: Layout, options: FitOptions) -> Codec:
    """Fit a codec to statistics that were already gathered, without reading any rows.

    Args:
        statistics: The statistics of the rows.
        layout: The feature columns that they describe.
        options: The scheme and its options.

    Returns:
        The codec that `fit` would give for the same rows.

    Raises:
        ConfigError: The options are invalid, or the scheme needs a statistic that was not gathered.
        DataError: There are no rows, or the scheme cannot represent their values.
    """
    check_options(layout, options)
    if not statistics.rows:
        raise DataError("there are no rows to fit.")
    scheme, stats = get_scheme(options.scheme), stats_to_fit(statistics, layout, options)
    raw, nullable = layout.select("--raw", options.raw), layout.select("--nullable", options.nullable)
    fill = None
    if options.fill is not None:
        fill = np.where(nullable, np.nan, stats.exact_mean if options.fill == "mean" else options.fill).astype("f4")
        stats = stats.filled(fill)
    raw_and_mask: list[Segment] = [Raw(np.flatnonzero(raw))] if raw.any() else []
    matrices = scheme_matrices(layout, options)
    if padded := [matrix for matrix in matrices if _has_padding_bits(matrix, statistics)]:
        # A rotation was fitted with these in place of both missing values and padding.
        placeholders = stats.exact_mean if fill is None else np.where(np.isnan(fill), stats.exact_mean, fill)
        raw_and_mask.append(_padding(padded, placeholders))
    # Under --goal model, a scalar feature marks a missing value with one of its codes.
    masked = (nullable | (stats.missing > 0)) & ~raw & ~ranked_features(layout, options, stats)
    if scheme.has_mask and masked.any():
        slots = _mask_slots(layout, statistics, masked, nullable)
        raw_and_mask.append(Mask(np.flatnonzero(masked), slots, stats.exact_mean[masked]))
    features, reserved = np.flatnonzero(~raw), sum(segment.size for segment in raw_and_mask)
    request = FitRequest(layout, options, options.settings(layout), features, statistics, stats, fill, reserved)
    coding = scheme.fit(request) if len(features) else Coding([])
    limits = _limits(layout.width, features, coding)
    codec = Codec(scheme.name, layout.width, coding.segments + raw_and_mask, limits, fill, coding.params)
    codec.column_order = list(layout.spans) if _hides_order(codec, layout) else []
    codec.matrices = matrices
    return codec


def _has_padding_bits(matrix: Matrix, statistics: Statistics) -> bool:
    return bool(statistics.padding[matrix.span].any()) if matrix.padded is None else matrix.padded


def _padding(matrices: list[Matrix], placeholders: np.ndarray) -> Padding:
    positions = [features for matrix in matrices for features in matrix.features]
    columns, slots = np.concatenate(positions), np.repeat(np.arange(len(positions)), list(map(len, positions)))
    return Padding(columns, slots, placeholders[columns])


def _hides_order(codec: Codec, layout: Layout) -> bool:
    """Whether reordering the columns could give the same codec, because some columns are coded identically.

    Among the orders that give one codec, the one with ascending names is not recorded, so most fit ids depend on the
    codes alone. A codec with no params that codes all columns identically (a block format, say) records any order.
    """
    levels, names_by_coding = codec.levels(), defaultdict(list)
    for name, span in layout.spans.items():
        codes = (b"" if feature is None else feature.tobytes() for feature in levels[span])
        names_by_coding[codec.limits[:, span].tobytes(), hash(tuple(codes))].append(name)
    if len(names_by_coding) == 1 and len(layout.columns) > 1 and not codec.params:
        return True
    return any(names != sorted(names, key=_natural_sort_key) for names in names_by_coding.values())


def _natural_sort_key(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name), name


def _mask_slots(layout: Layout, statistics: Statistics, masked: np.ndarray, nullable: np.ndarray) -> np.ndarray:
    """Each masked feature's bit. A vector shares one bit if it was never partly missing and is not `nullable`."""
    group = np.arange(layout.width)
    for (start, stop), absent in zip(layout.vectors, statistics.absent, strict=True):
        if (statistics.features.missing[start:stop] == absent).all() and not nullable[start:stop].any():
            group[start:stop] = start
    return np.unique(group[masked], return_inverse=True)[1]


def _limits(width: int, features: np.ndarray, coding: Coding) -> np.ndarray:
    """`Codec.limits`: finite for the coded `features`, so that infinities count as clipped; infinite for raw ones."""
    limits = np.tile([[-np.inf], [np.inf]], width)
    bounds = limits[:, features] if coding.limits is None else coding.limits
    limits[:, features] = np.clip(np.asarray(bounds, np.float64), -FLOAT32_MAX, FLOAT32_MAX)
    return limits


def fit(
    x: Any, scheme: str | None = None, bits: int | None = None, *, names: list[str] | None = None, **options: Any
) -> Codec:
    """Fit a codec to rows in memory. The result is the one that the pipeline gives for the same rows.

    Args:
        x: Numbers `[rows, features]`, as an array or a tensor, or a matrix for each row. Or a data frame, an Arrow
            table or a Hugging Face data set, whose columns may be vectors or matrices, and which `encode` then finds by
            name. NaN is a missing value.
        scheme: One of `scheme_names()`. The default is `clip`, or `auto` with a budget, an error target or a goal.
        bits: Bits per feature. The default is 8, or the scheme's fixed width.
        names: A name per feature, which makes each a scalar column. If all are columns of the frame, they select
            those. Without names, the matrix is one vector column called `x`. With `goal="model"`, a frame's columns are
            scalars even so.
        **options: The other fields of `FitOptions`. They may refer to a feature by name or by index.

    Returns:
        The fitted codec.

    Raises:
        ConfigError: An option is invalid, or `x` is not a matrix of numbers.
        DataError: There are no rows, or the scheme cannot represent their values.
    """
    names = None if names is None else list(names)
    if names and set(names) <= set(column_names(x)):
        x = select_columns(x, [names])
    name_lists = [labels for labels in (column_names(x), names) if labels and len(set(labels)) == len(labels)]
    if names is None and name_lists and options.get("goal") == "model":
        names = name_lists[0]
    blocks = frame_blocks(x) or {}
    if not blocks and names is None and (x := as_numpy(x)).ndim > 2:
        blocks = {"x": np.ma.filled(x.astype(np.float64), np.nan) if np.ma.isMaskedArray(x) else x}
    x = float_matrix(side_by_side(blocks) if blocks else x)
    if any(block.ndim > 1 for block in blocks.values()) and names in (None, list(blocks)):
        layout = Layout(tuple(Column.of_shape(name, block.shape[1:]) for name, block in blocks.items()))
    elif names is not None and not len(set(names)) == len(names) == x.shape[1]:
        raise ConfigError(f"names must hold {x.shape[1]} different names, one per feature")
    else:
        layout = Layout((Column("x", x.shape[1], vector=True),) if names is None else tuple(map(Column, names)))

    def feature_name(feature: Any) -> Any:
        if isinstance(feature, str):
            return feature
        if isinstance(feature, bool) or not isinstance(feature, int | np.integer) or not 0 <= feature < layout.width:
            raise ConfigError(f"a feature is a name or an index below {layout.width}, not {feature!r}")
        return layout.feature_names[feature]

    for key in {"raw", "log_scale", "nullable"} & options.keys():
        if not isinstance(options[key], str):
            options[key] = [feature_name(item) for item in np.atleast_1d(np.array(options[key], object))]
    if "columns" in options:
        options["columns"] = {feature_name(key): value for key, value in options["columns"].items()}
    if scheme is not None:
        options["scheme"] = scheme
    fit_options = FitOptions(bits=bits, **options)
    check_options(layout, fit_options)
    collector, step = new_collector(layout, fit_options), _BATCH_VALUES // layout.width
    for start in range(0, len(x), step):
        collector.add(x[start : start + step])
    codec = fit_statistics(collector.result(), layout, fit_options)
    codec.frame_columns = name_lists
    return codec


def from_params(scheme: str, width: int, **params: Any) -> Codec:
    """Build a codec from known parameters, such as those in another project's metadata, without data.

    Args:
        scheme: `gigl`, `daphne`, an ONNX type, a block format, or a custom scheme that defines `from_params`.
        width: The number of features.
        **params: The scheme's parameters, such as `scale` and `zero_point` for `int4`.

    Returns:
        The codec.

    Raises:
        ConfigError: The scheme is unknown or needs data, or the width or a parameter is invalid.
    """
    if not isinstance(width, int | np.integer) or width < 1:
        raise ConfigError(f"width must be a whole number from 1 up, not {width!r}")
    coding = get_scheme(scheme).from_params(int(width), **params)
    return Codec(scheme, int(width), coding.segments, _limits(width, np.arange(width), coding), params=coding.params)
