"""From Arrow columns to the float32 feature matrix: the one conversion behind the job, `Quantize` and serving."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.base.layout import Column, Layout
from ...quantization.errors import BadValueError, DataError
from ...quantization.statistics.cast import CastColumn
from ..base.columns import is_numeric, is_vector, plain_array
from ..sources.matrices import PADDING_ADVICE


class Floats(NamedTuple):
    """Numbers as float32, with NaN for the missing ones."""

    values: np.ndarray
    exact: tuple[np.ndarray, ...] = ()
    """The `source`, and the `excess` if there is any, of a `CastColumn`. Empty if the conversion is exact."""
    too_large: Sequence[tuple[int, str]] = ()
    """The index and the problem of each value that float32 cannot hold."""


class FeatureMatrix(NamedTuple):
    """A batch's dense features, its unusable values, and the columns that were cast to float32."""

    x: np.ndarray
    """float32 `[rows, features]`, in whichever memory order took the fewest copies."""
    problems: list[BadValueError]
    casts: list[CastColumn]


def to_floats(array: pa.Array, missing_values: Sequence[float] = ()) -> Floats:
    """Convert a column of numbers. Nulls and `missing_values` become NaN."""
    array = plain_array(array)
    if array.type == pa.float32():
        values = array.to_numpy(zero_copy_only=False)
        return Floats(_without(values, missing_values))
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # Arrow's direct cast can be a float64 step off; the text is exact.
    if missing_values and pa.types.is_floating(array.type):
        # A sentinel is still one after float32 has rounded it, and in the only form that this column can hold.
        kinds = (np.float64, np.float32, array.type.to_pandas_dtype())
        with np.errstate(over="ignore"):
            missing_values = [float(kind(value)) for value in missing_values for kind in kinds]
    wide = _without(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), missing_values)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(np.float32)
    beyond = [index for index in np.flatnonzero(np.isinf(narrow)).tolist() if np.isfinite(wide[index])]
    advice = "is beyond the range of float32. Rescale the column, or leave it out with --drop."
    too_large = [(index, f"{wide[index]:g} {advice}") for index in beyond]
    return Floats(narrow, _exact_values(array, wide), too_large)


def _exact_values(array: pa.Array, wide: np.ndarray) -> tuple[np.ndarray, ...]:
    if not pa.types.is_integer(array.type):
        return (wide,) if array.type in (pa.float64(), pa.string()) else ()
    low, high = (end or 0 for end in pc.min_max(array).as_py().values())
    if max(-low, high) <= 2**53:
        return (wide,) if max(-low, high) > 2**24 else ()
    whole = array.fill_null(0).to_numpy()  # float64 holds each half exactly.
    return wide, ((whole >> 32) * 2.0**32 - wide) + (whole & 0xFFFFFFFF)


def _without(values: np.ndarray, missing_values: Sequence[float]) -> np.ndarray:
    if not missing_values:
        return values
    with np.errstate(over="ignore"):
        sentinels = np.array(missing_values, values.dtype)
    return np.where(np.isin(values, sentinels[np.isfinite(sentinels)]), np.nan, values)


def _vector_values(
    array: pa.Array, column: Column, missing_values: Sequence[float], problems: list[BadValueError]
) -> Floats:
    lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
    whole = lengths == column.width
    for row in np.flatnonzero(~whole & (lengths >= 0)).tolist():
        problem = (
            f"the vector has {lengths[row]:,} values, not {column.width:,}. "
            "Give every row the same length (a missing vector is null), or leave the column out with --drop."
        )
        if column.shape:
            problem = f"the matrix has {lengths[row]:,} values, not the shape {list(column.shape)}. {PADDING_ADVICE}"
        problems.append(BadValueError(row, column.name, problem))
    complete = bool(whole.all())
    values, exact, too_large = to_floats((array if complete else array.filter(whole)).flatten(), missing_values)
    if too_large:
        rows = np.flatnonzero(whole)
        for index, problem in too_large:
            row, item = divmod(index, column.width)
            problems.append(BadValueError(int(rows[row]), f"{column.name}[{item}]", problem))

    def as_rows(flat: np.ndarray) -> np.ndarray:
        if complete:
            return flat.reshape(len(array), column.width)
        padded = np.full((len(array), column.width), np.nan, flat.dtype)
        padded[whole] = flat.reshape(-1, column.width)
        return padded

    return Floats(as_rows(values), tuple(map(as_rows, exact)))


def _column_values(
    array: pa.Array, column: Column, missing_values: Sequence[float], problems: list[BadValueError]
) -> Floats:
    """With arrays of shape `[rows, column.width]`."""
    if array.type != pa.float32() or column.vector:
        array = plain_array(array)
        if array.null_count == len(array):
            return Floats(np.full((len(array), column.width), np.nan, np.float32))
        if not is_numeric(array.type) or (not is_vector(array.type) and column.width > 1):
            wanted = f"vectors of {column.width} numbers" if column.vector else "numbers"
            raise DataError(f"the column {column.name!r} holds {array.type}, but the feature needs {wanted}.")
        if is_vector(array.type):
            return _vector_values(array, column, missing_values, problems)
    values, exact, too_large = to_floats(array, missing_values)
    problems.extend(BadValueError(row, column.name, problem) for row, problem in too_large)
    return Floats(values[:, None], tuple(part[:, None] for part in exact))


def feature_matrix(batch: pa.RecordBatch, layout: Layout, missing_values: Sequence[float] = ()) -> FeatureMatrix:
    """The features of a batch that has the layout's columns, with every value that is unusable."""
    batch = batch.select(list(layout.spans))
    if len(layout.columns) == layout.width > 1 and len(batch) and set(batch.schema.types) == {pa.float32()}:
        x = _side_by_side(batch.columns)  # Float32 scalars take one call instead of one each.
        x = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy() if x is None else x
        return FeatureMatrix(_without(x, missing_values), [], [])
    problems: list[BadValueError] = []
    parts, casts = [], []
    for array, column in zip(batch.columns, layout.columns, strict=True):
        values, exact, _ = _column_values(array, column, missing_values, problems)
        parts.append(values)
        if exact:
            casts.append(CastColumn(layout.spans[column.name].start, *exact))
    if len(parts) == 1:
        return FeatureMatrix(parts[0], problems, casts)
    x = np.empty((len(batch), layout.width), np.float32, order="F" if 2 * len(parts) > layout.width else "C")
    return FeatureMatrix(np.concatenate(parts, axis=1, out=x) if parts else x, problems, casts)


def _side_by_side(arrays: list[pa.Array]) -> np.ndarray | None:
    """Float32 columns as a matrix without a copy, if they have no nulls and lie evenly spaced in one buffer."""
    if any(array.null_count for array in arrays):
        return None
    starts = [array.buffers()[1].address + 4 * array.offset for array in arrays]
    rows, memory, stride = len(arrays[0]), arrays[0].buffers()[1], starts[1] - starts[0]
    if stride < 4 * rows or stride % 4 or starts[-1] + 4 * rows > memory.address + memory.size:
        return None
    if starts != list(range(starts[0], starts[-1] + 1, stride)):
        return None
    return np.ndarray((rows, len(arrays)), np.float32, memory, starts[0] - memory.address, (4, stride))
