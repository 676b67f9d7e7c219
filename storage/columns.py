"""From Arrow columns to the float32 matrix and the label classes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..quantization.classes import Labels
from ..quantization.errors import BadValueError, DataError
from ..quantization.layout import Column, Layout

_TYPES = pa.types


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type beneath a dictionary or an extension type."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if _TYPES.is_dictionary(kind) else kind


def plain_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        return plain_array(array.storage)
    return plain_array(array.dictionary_decode()) if isinstance(array, pa.DictionaryArray) else array


def is_vector(kind: pa.DataType) -> bool:
    tests = (_TYPES.is_list, _TYPES.is_large_list, _TYPES.is_fixed_size_list, _TYPES.is_list_view)
    return any(test(plain_type(kind)) for test in (*tests, _TYPES.is_large_list_view))


def item_type(kind: pa.DataType) -> pa.DataType:
    """The type of a scalar column, or of a vector column's elements."""
    return plain_type(plain_type(kind).value_type if is_vector(kind) else kind)


def is_fractional(kind: pa.DataType) -> bool:
    """Whether a column is a feature unless the user says otherwise."""
    item = item_type(kind)
    return bool(_TYPES.is_floating(item) or (_TYPES.is_decimal(item) and item.scale > 0))


def is_numeric(kind: pa.DataType) -> bool:
    """Whether a column can be a feature."""
    tests = (_TYPES.is_floating, _TYPES.is_decimal, _TYPES.is_integer, _TYPES.is_boolean, _TYPES.is_null)
    return any(test(item_type(kind)) for test in tests)


def is_text(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (_TYPES.is_string, _TYPES.is_large_string, _TYPES.is_string_view))


def is_bytes(kind: pa.DataType) -> bool:
    tests = (_TYPES.is_binary, _TYPES.is_large_binary, _TYPES.is_binary_view, _TYPES.is_fixed_size_binary)
    return any(test(kind) for test in tests)


def for_parquet(kind: pa.DataType) -> pa.DataType:
    """With plain lists for fixed-size ones, since pyarrow cannot read back a null that it wrote in those."""
    if _TYPES.is_struct(kind):
        return pa.struct([field.with_type(for_parquet(field.type)) for field in kind])
    if _TYPES.is_fixed_size_list(kind) or _TYPES.is_list(kind):
        return pa.list_(kind.value_field.with_type(for_parquet(kind.value_type)))
    return kind


def check_contents(batch: pa.RecordBatch) -> None:
    """Raise `ArrowInvalid` for offsets that point astray or text that is not UTF-8. Using either would crash."""
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if _TYPES.is_nested(array.type) or array.type.num_buffers > 2:
            try:
                array.validate(full=True)
            except pa.ArrowException as error:
                raise pa.ArrowInvalid(f"the column {name!r} is invalid: {error}") from None


def to_floats(array: pa.Array) -> tuple[np.ndarray, list[tuple[int, str]]]:
    """Numbers as float32 with NaN for null, and the index and problem of each that float32 cannot hold."""
    array = plain_array(array)
    if array.type == pa.float32():
        return array.to_numpy(zero_copy_only=False), []
    if _TYPES.is_decimal(array.type):
        array = array.cast(pa.string())  # Arrow's direct cast can be a float64 step off; the text is exact.
    wide = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(np.float32)
    beyond = [index for index in np.flatnonzero(np.isinf(narrow)).tolist() if np.isfinite(wide[index])]
    advice = "is beyond the range of float32. Rescale the column, or leave it out with --drop."
    return narrow, [(index, f"{wide[index]:g} {advice}") for index in beyond]


def _vector_values(array: pa.Array, column: Column, problems: list[BadValueError]) -> np.ndarray:
    lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
    whole = lengths == column.width
    for row in np.flatnonzero(~whole & (lengths >= 0)).tolist():
        problem = (
            f"the vector has {lengths[row]:,} values, not {column.width:,}. "
            "Give every row the same length (a missing vector is null), or leave the column out with --drop."
        )
        problems.append(BadValueError(row, column.name, problem))
    complete = bool(whole.all())
    values, beyond = to_floats((array if complete else array.filter(whole)).flatten())
    if beyond:
        rows = np.flatnonzero(whole)
        for index, problem in beyond:
            row, item = divmod(index, column.width)
            problems.append(BadValueError(int(rows[row]), f"{column.name}[{item}]", problem))
    if complete:
        return values.reshape(len(array), column.width)
    padded = np.full((len(array), column.width), np.nan, np.float32)
    padded[whole] = values.reshape(-1, column.width)
    return padded


def _column_values(array: pa.Array, column: Column, problems: list[BadValueError]) -> np.ndarray:
    """float32 `[rows, column.width]`."""
    if array.type != pa.float32() or column.vector:
        array = plain_array(array)
        if _TYPES.is_null(array.type):
            return np.full((len(array), column.width), np.nan, np.float32)
        if not is_numeric(array.type) or (not is_vector(array.type) and column.width > 1):
            wanted = f"vectors of {column.width} numbers" if column.vector else "numbers"
            raise DataError(f"the column {column.name!r} holds {array.type}, but the feature needs {wanted}.")
        if is_vector(array.type):
            return _vector_values(array, column, problems)
    values, beyond = to_floats(array)
    problems.extend(BadValueError(row, column.name, problem) for row, problem in beyond)
    return values[:, None]


def to_matrix(arrays: Sequence[pa.Array], layout: Layout, rows: int) -> tuple[np.ndarray, list[BadValueError]]:
    """float32 `[rows, layout.width]`, in whichever memory order copies least, and every value that is unusable."""
    problems: list[BadValueError] = []
    parts = [_column_values(array, column, problems) for array, column in zip(arrays, layout.columns, strict=True)]
    if len(parts) == 1:
        return parts[0], problems
    x = np.empty((rows, layout.width), np.float32, order="F" if 2 * len(parts) > layout.width else "C")
    return np.concatenate(parts, axis=1, out=x) if parts else x, problems


def batch_matrix(batch: pa.RecordBatch, layout: Layout) -> tuple[np.ndarray, list[BadValueError]]:
    """`to_matrix` of a batch that has just the layout's columns. Float32 scalars take one call instead of one each."""
    if len(layout.columns) == layout.width > 1 and len(batch) and set(batch.schema.types) == {pa.float32()}:
        x = _side_by_side(batch.columns)
        return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy() if x is None else x, []
    return to_matrix(batch.columns, layout, len(batch))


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


def to_labels(array: pa.Array) -> Labels:
    """The classes of a label column. Null and NaN are no class."""
    array = plain_array(array)
    kind, none = array.type, np.zeros(0, np.int64)
    if _TYPES.is_floating(kind) or _TYPES.is_decimal(kind):
        values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        present = ~np.isnan(values)
        if ((values != np.rint(values)) | (np.abs(values) >= 2.0**63))[present].any():
            return Labels([], none, "it has no classes (its values are not all whole numbers)")
        array = pa.array(np.where(present, values, 0).astype(np.int64), mask=~present)
    elif is_text(kind) or _TYPES.is_null(kind):
        array = array.cast(pa.large_string())
    elif not (_TYPES.is_integer(kind) or _TYPES.is_boolean(kind) or is_bytes(kind)):
        return Labels([], none, f"it has no classes (it holds {kind})")
    encoded = array.dictionary_encode()
    classes = encoded.dictionary.to_pylist()
    if is_bytes(kind):
        classes = [label.replace(b"\\", b"\\\\").decode(errors="backslashreplace") for label in classes]
    return Labels(classes, encoded.indices.fill_null(-1).to_numpy())
