"""Arrow column types, and the classes of a label column."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.statistics.classes import Labels

_TYPES = pa.types
_VIEWED = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type beneath a dictionary, a run-end encoding or an extension type."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if _TYPES.is_dictionary(kind) or _TYPES.is_run_end_encoded(kind) else kind


def plain_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of the plain type. A tensor's values come in the row-major order of its logical shape."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation:
        order = np.arange(kind.storage_type.list_size).reshape(kind.shape).transpose(kind.permutation).reshape(-1)
        return map_items(
            array.storage, lambda values: values.take(np.arange(len(values)).reshape(-1, len(order))[:, order].ravel())
        )
    if isinstance(array, pa.ExtensionArray):
        return plain_array(array.storage)
    if isinstance(array, pa.DictionaryArray):
        values = array.dictionary  # Arrow cannot take from views.
        values = values.cast(_VIEWED[values.type]) if values.type in (pa.string_view(), pa.binary_view()) else values
        return plain_array(values.take(array.indices))
    if isinstance(array, pa.RunEndEncodedArray):
        return plain_array(pc.run_end_decode(array))
    return map_items(array, plain_array) if isinstance(array, pa.ListViewArray | pa.LargeListViewArray) else array


def map_items(lists: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Plain lists of converted values, without whatever lies outside a slice or behind a null."""
    offsets = np.r_[0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())]
    mask = lists.is_null() if lists.null_count else None
    return pa.ListArray.from_arrays(offsets, convert(lists.flatten()), mask=mask)


def is_vector(kind: pa.DataType) -> bool:
    """Whether the type is a list of any kind, also beneath an extension or dictionary type."""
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
    """Whether the type is a string of any kind."""
    return any(test(kind) for test in (_TYPES.is_string, _TYPES.is_large_string, _TYPES.is_string_view))


def is_bytes(kind: pa.DataType) -> bool:
    """Whether the type is binary, of variable or fixed size."""
    tests = (_TYPES.is_binary, _TYPES.is_large_binary, _TYPES.is_binary_view, _TYPES.is_fixed_size_binary)
    return any(test(kind) for test in tests)


def index_entries(schema: pa.Schema) -> list[str | dict[str, Any]]:
    """A data frame's index as pandas records it: the name of each stored column, or the description of a range."""
    try:
        entries = json.loads(schema.metadata[b"pandas"])["index_columns"]
        return [entry for entry in entries if isinstance(entry, str | dict)]
    except (TypeError, ValueError, LookupError, RecursionError):
        return []


def index_columns(schema: pa.Schema) -> list[str]:
    """The columns that hold a data frame's index."""
    return [entry for entry in index_entries(schema) if isinstance(entry, str)]


def with_index_columns(schema: pa.Schema, names: list[str]) -> pa.Schema:
    """The schema for which `index_columns` gives these names."""
    return schema.with_metadata({"pandas": json.dumps({"index_columns": names})}) if names else schema


def for_parquet(kind: pa.DataType) -> pa.DataType:
    """With plain lists for fixed-size ones, since pyarrow cannot read back a null that it wrote in those."""
    if _TYPES.is_struct(kind):
        return pa.struct([field.with_type(for_parquet(field.type)) for field in kind])
    if _TYPES.is_fixed_size_list(kind) or _TYPES.is_list(kind):
        return pa.list_(kind.value_field.with_type(for_parquet(kind.value_type)))
    return kind


def has_offsets(kind: pa.DataType) -> bool:
    """Whether `check_contents` reads the whole of a column of this type."""
    return bool(_TYPES.is_nested(kind) or kind.num_buffers > 2)


def check_contents(batch: pa.RecordBatch) -> None:
    """Raise `ArrowInvalid` for offsets that point astray or text that is not UTF-8. Using either would crash."""
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if has_offsets(array.type):
            try:
                array.validate(full=True)
            except pa.ArrowException as error:
                raise pa.ArrowInvalid(f"the column {name!r} is invalid: {error}") from None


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
