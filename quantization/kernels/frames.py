"""Other libraries' tensors as NumPy arrays, and their data frames as Arrow, without importing those libraries."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import BadValueError, ConfigError

if TYPE_CHECKING:
    import pyarrow as pa

_FLOATS_THAT_NUMPY_LACKS = ("bfloat16", "float8")


def as_numpy(values: Any) -> np.ndarray:
    """An array or a tensor on any device, in the machine's byte order. bfloat16 and 8-bit floats become float32."""
    if getattr(values, "is_sparse", False) is True:
        raise ConfigError("expected a dense tensor. Call to_dense() on it.")
    is_narrow = any(name in str(getattr(values, "dtype", "")) for name in _FLOATS_THAT_NUMPY_LACKS)
    if hasattr(values, "detach"):  # torch's `__array__` refuses a tensor that has a gradient or is on a GPU.
        values = values.detach().cpu()
        values = values.float() if is_narrow else values
    array = np.asanyarray(values)
    return array.astype(np.float32 if is_narrow else array.dtype.newbyteorder("="), copy=False)


def is_hugging_face(data: Any) -> bool:
    """Whether this is a Hugging Face data set. It has no Arrow interface, and its `data` ignores a shuffle."""
    return hasattr(data, "with_format") and hasattr(data, "features")


def hugging_face_view(data: Any) -> Any:
    """The data set in Arrow format, without the columns that its own format hides."""
    shown = getattr(data, "format", None) or {}
    if shown.get("columns") is not None and not shown["output_all_columns"]:
        data = data.select_columns([name for name in data.column_names if name in shown["columns"]])
    return data.with_format("arrow")


def frame_table(frame: Any) -> "pa.Table":
    """A data frame's columns as an Arrow table, without its index. Raises `ConfigError` if Arrow cannot hold them."""
    import pyarrow as pa

    if not hasattr(frame, "__len__"):
        raise ConfigError("expected rows that are all in memory. To fit on a stream, use featpack.storage.pack.")
    try:
        table = hugging_face_view(frame)[:] if is_hugging_face(frame) else pa.table(_with_nested_lists(frame))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ConfigError(f"expected a frame of numbers: {error}") from None
    return table.select(range(len(frame.columns))) if hasattr(frame, "index") else table


def _with_nested_lists(frame: Any) -> Any:
    """Arrow cannot convert a pandas column whose cells are matrices, but it can their nested lists."""

    def is_matrix(cell: Any) -> bool:
        return getattr(cell, "ndim", 0) > 1

    if not hasattr(frame, "iloc"):
        return frame
    original = frame
    for at in (at for at, kind in enumerate(frame.dtypes) if str(kind) == "object"):
        if any(map(is_matrix, cells := frame.iloc[:, at])):
            frame = frame.copy(deep=False) if frame is original else frame
            frame.isetitem(at, cells.map(lambda cell: as_numpy(cell).tolist() if is_matrix(cell) else cell))
    return frame


def holds_vectors(frame: Any) -> bool:
    """Whether a data frame has a column of lists or arrays."""
    return any(getattr(kind, "storage_type", kind).num_fields for kind in frame_table(frame).schema.types)


def frame_blocks(frame: Any) -> dict[str, np.ndarray] | None:
    """A frame's columns as numbers: `[rows]` for scalars, `[rows, *shape]` for lists, with NaN for nulls.

    None if this is not a frame, or is one that NumPy converts by itself.
    """
    is_frame = is_hugging_face(frame) or (hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "columns"))
    if not is_frame or all(
        isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in getattr(frame, "dtypes", "?")
    ):
        return None
    table = frame_table(frame)
    if len(set(table.column_names)) < table.num_columns:
        raise ConfigError("the frame has columns of the same name. Rename all but one.")
    return {name: _numbers(table[name].combine_chunks(), name) for name in table.column_names} or None


def _numbers(array: "pa.Array", name: str) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if isinstance(array, pa.FixedShapeTensorArray):
        tensors = _numbers(array.storage, name).reshape(len(array), *array.type.shape)
        return tensors.transpose(0, *(axis + 1 for axis in array.type.permutation or range(tensors.ndim - 1)))
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
        present = np.flatnonzero(lengths >= 0)
        width = int(np.bincount(lengths[present], minlength=1).argmax())
        for row in present[lengths[present] != width][:1].tolist():
            raise BadValueError(row, name, f"the vector has {lengths[row]:,} values, not {width:,}.")
        if not width:
            raise ConfigError(f"the vector column {name!r} is null or empty in every row. Leave it out.")
        try:
            items = _numbers(array.flatten(), name)
        except BadValueError as bad:
            raise BadValueError(int(present[bad.row // width]), name, bad.problem) from None
        values = items.reshape(len(present), width, *items.shape[1:])
        if len(present) == len(array):
            return values
        padded = np.full((len(array), *values.shape[1:]), np.nan, values.dtype)
        padded[present] = values
        return padded
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    if not any(test(array.type) for test in tests):
        raise ConfigError(
            f"expected a matrix of numbers, but the column {name!r} holds {array.type}. Select the features first."
        )
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # Arrow's direct cast can be a float64 step off.
    array = array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
    return np.asarray(array.to_numpy(zero_copy_only=False))
