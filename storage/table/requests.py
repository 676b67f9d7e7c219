"""From what a caller hands to `Fit.encode`, such as a data frame or row dicts, to an Arrow batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.base.layout import Column, Layout
from ...quantization.errors import BadValueError, DataError, did_you_mean, listing
from ..base.batches import record_batch
from ..base.columns import plain_array
from ..categories.column import Categorical
from ..categories.vocabulary import values_array
from ..sources.matrices import other_shape, shape_of
from ..sources.structs import holders


def request_batch(data: Any, layout: Layout) -> pa.RecordBatch:
    """The layout's columns, or the structs that hold them. Raises `DataError` if one is absent or unusable."""
    if isinstance(data, Sequence) and not len(data):
        return pa.record_batch(dict.fromkeys(layout.spans, pa.nulls(0)))
    names, columns = _columns(data)
    features = {column.name: column for column in layout.columns}
    parents = set(holders(features))
    counts = Counter(map(str, names))
    arrays = {}
    for name in (name for name in names if str(name) in features or name in parents):
        if counts[str(name)] > 1:
            raise DataError(f"there are {counts[str(name)]} columns named {name!r}. Rename all but one.")
        column = features.get(str(name), Column(str(name)))
        try:
            arrays[column.name] = _as_arrow(columns(name), column, in_frame=getattr(data, "ndim", 0) == 2)
        except BadValueError:
            raise
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"the column {column.name!r} does not hold numbers: {error}") from None
    for parent in sorted(parents & arrays.keys() - features.keys()):
        if arrays[parent].null_count == len(arrays[parent]):  # Its type, and so its fields, cannot be inferred.
            nulls = pa.nulls(len(arrays.pop(parent)))
            arrays = {name: nulls for name in features if name.startswith(f"{parent}.")} | arrays
    for name in features:
        if name not in arrays and not any(name.startswith(f"{parent}.") for parent in parents & arrays.keys()):
            raise absent_column(name, counts.keys() - features.keys())
    first, rows = next(((name, len(array)) for name, array in sorted(arrays.items())), ("", 0))
    for name, array in arrays.items():
        if len(array) != rows:
            raise DataError(f"the column {name!r} has {len(array)} rows, but {first!r} has {rows}.")
    return record_batch(list(arrays.values()), pa.schema({name: array.type for name, array in arrays.items()}), rows)


def request_categories(data: Any, wanted: Sequence[Categorical]) -> dict[str, pa.Array]:
    """The categorical columns as Arrow arrays of one length. Raises `DataError` if one is absent or unusable."""
    if isinstance(data, Sequence) and not len(data):
        return {column.name: pa.nulls(0) for column in wanted if not column.is_label}
    names, columns = _columns(data)
    by_text, counts, arrays = {str(name): name for name in names}, Counter(map(str, names)), {}
    for column in wanted:
        enclosing = [column.name, *holders([column.name])]
        if (holder := next(filter(by_text.__contains__, enclosing), None)) is None:
            if column.is_label:
                continue
            raise absent_column(column.name, counts.keys() - {each.name for each in wanted})
        if counts[holder] > 1:
            raise DataError(f"there are {counts[holder]} columns named {holder!r}. Rename all but one.")
        try:
            is_list, in_frame = column.is_list and holder == column.name, getattr(data, "ndim", 0) == 2
            values = columns(by_text[holder])
            is_list = is_list and not _is_column_of_nulls(values, map(columns, names))
            array = _categories_as_arrow(values, is_list, in_frame)
            for part in column.name[len(holder) :].split(".")[1:]:
                array = array if array.null_count == len(array) else pc.struct_field(array, [part])
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"the column {column.name!r} does not hold values of one type: {error}") from None
        arrays[column.name] = array
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = listing(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise DataError(f"the columns differ in their number of rows: {lengths}.")
    return arrays


def request_rows(data: Any, categorical: Sequence[Categorical]) -> int:
    """The number of rows, for a fit without dense features. A dict that has a single value is one row."""
    if isinstance(data, Sequence) and not len(data):
        return 0
    if arrays := request_categories(data, categorical):
        return len(next(iter(arrays.values())))
    names, columns = _columns(data)
    values = list(map(columns, names))
    if any(_is_one_value(_as_numpy(each), Column("")) for each in values):
        return 1
    return len(values[0]) if values else 0


def request_ids(data: Any, name: str, is_list: bool) -> pa.Array:
    """A column of ids, or of lists of them. In a dict that has a single value, a list is taken as one row's."""
    data = data._asdict() if hasattr(data, "_asdict") else data
    if hasattr(data, "keys") and getattr(data, "ndim", 1) == 1 and name in data and not is_list:
        is_one_row = any(np.isscalar(data[key]) for key in data.keys())  # noqa: SIM118  A series iterates over values.
        is_list = is_one_row and isinstance(_as_python(data[name]), list)
    return request_categories(data, [Categorical(name, "string", is_list)])[name]


def _is_column_of_nulls(values: Any, all_columns: Iterable[Any]) -> bool:
    """Whether `[None, None]` is two null lists, not one list of nulls. It is if every column has two entries."""
    if not (isinstance(values, list | tuple) and values and all(value is None for value in values)):
        return False
    return all(not _is_one_value(_as_numpy(each), Column("")) and len(each) == len(values) for each in all_columns)


def _categories_as_arrow(values: Any, is_list: bool, in_frame: bool) -> pa.Array:
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return plain_array(values)
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return plain_array(pa.chunked_array(values))
    if hasattr(values, "iloc") and in_frame:
        return plain_array(pa.array(values, from_pandas=True))
    is_column, values = isinstance(values, _Cells), _as_python(values)
    if not is_column and not (isinstance(values, list) and (not is_list or list in map(type, values))):
        values = [values]
    return values_array(values)


def _as_python(value: Any) -> Any:
    """With lists in place of arrays, tensors and tuples."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_as_python(item) for item in value] if isinstance(value, list | tuple) else value


def absent_column(name: str, unused: set[str]) -> DataError:
    """The error for a missing column, with a suggestion from the `unused` ones."""
    return DataError(f"the fit needs the column {name!r}, which is absent.{did_you_mean(name, unused)}")


class _Cells(list[Any]):
    """A column's values, one for each row. A plain list may instead be one row's vector."""


def _columns(data: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The names of the columns, and a function from a name to the column's values."""
    if hasattr(data, "_asdict"):
        data = data._asdict()
    if hasattr(data, "keys"):  # A mapping, or a pandas frame or row. Columns that the fit ignores are not converted.
        return list(data.keys()), data.__getitem__
    if isinstance(data, np.ndarray | np.void) and data.dtype.names:
        return list(data.dtype.names), data.__getitem__
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pa.Table | pa.RecordBatch | pa.ChunkedArray):
        try:
            data = pa.table(data)
        except (pa.ArrowException, TypeError) as error:
            raise DataError(f"a {type(data).__name__} is not a table of named columns: {error}") from None
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data.schema.names, data.column
    if isinstance(data, list | tuple):
        rows = [row._asdict() if hasattr(row, "_asdict") else row for row in data]
        if all(isinstance(row, Mapping) for row in rows):
            names = list(dict.fromkeys(name for row in rows for name in row))
            return names, lambda name: _Cells(row.get(name) for row in rows)
    raise DataError(
        f"features are found by name, and this {type(data).__name__} has no names. Pass a data frame, an Arrow table, "
        "a dict or a list of row dicts. For a matrix in the order of `feature_names`, use `codec.encode`."
    )


def _as_arrow(values: Any, column: Column, in_frame: bool) -> pa.Array:
    if hasattr(values, "__arrow_c_stream__") and not (hasattr(values, "iloc") or isinstance(values, pa.ChunkedArray)):
        values = pa.chunked_array(values)
    if isinstance(values, pa.ChunkedArray | pa.Array):
        _check_shape(shape_of(pa.field(column.name, values.type)), column, 0)
        return plain_array(values)
    if hasattr(values, "iloc") and values.ndim == 1 and (in_frame or not _is_one_value(values.array, column)):
        if not (column.vector and any(getattr(cell, "ndim", 0) > 1 for cell in values)):
            return plain_array(pa.array(values, from_pandas=True))
        values = _Cells(values)
    values = _as_numpy(values)
    if not isinstance(values, _Cells) and _is_one_value(values, column):
        values = values[None] if isinstance(values, np.ndarray) else [values]
    if not isinstance(values, np.ndarray):
        cells = list(map(_as_numpy, values))
        for row, cell in enumerate(cells if column.shape else ()):
            _check_shape(getattr(cell, "shape", ()), column, row)
        return pa.array([cell.ravel() if isinstance(cell, np.ndarray) else cell for cell in cells], from_pandas=True)
    _check_shape(values.shape[1:], column, 0)
    if values.ndim > 1 and (width := int(np.prod(values.shape[1:]))):
        return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), width)
    return pa.array(values, from_pandas=True)


def _check_shape(shape: tuple[int, ...], column: Column, row: int) -> None:
    """A matrix may also come flat, in row-major order."""
    if column.shape and len(shape) > 1 and shape != column.shape:
        raise BadValueError(row, column.name, other_shape(shape, column.shape))


def _as_numpy(values: Any) -> Any:
    """A tensor or another library's array as NumPy's, in the machine's byte order. Anything else is left alone."""
    if not hasattr(values, "__array__") or isinstance(values, np.generic):
        return values
    if str(getattr(values, "dtype", "")).endswith("bfloat16"):  # NumPy has no such type.
        values = values.float() if hasattr(values, "float") else values.astype(np.float32)
    values = np.asanyarray(values)
    return values.astype(values.dtype.newbyteorder("="), copy=False) if values.ndim else values[()]


def _is_one_value(values: Any, column: Column) -> bool:
    """Whether this is one row's number, vector or struct, rather than a column of them."""
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        return True
    if column.shape:
        axes, cell = list[int](), values
        while hasattr(cell, "__len__") and not isinstance(cell, str | bytes | Mapping) and getattr(cell, "ndim", 1) > 0:
            axes.append(len(cell))
            cell = next((item for item in cell if item is not None), None)
        if len(axes) > 1:  # Rows that are flat have two axes too.
            return tuple(axes) == column.shape or (len(axes) == len(column.shape) and axes[1:] != [column.width])
    if not column.vector or column.width == 1:
        return False
    if isinstance(values, np.ndarray) and values.dtype != object:
        return len(values) > 0 and (values.ndim == 1 or (values.size == column.width and len(values) > 1))
    present = [value for value in values if value is not None]
    return bool(present) and not any(hasattr(value, "__len__") and not isinstance(value, bytes) for value in present)
