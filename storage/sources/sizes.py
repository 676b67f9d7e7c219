"""Bounding a batch in bytes. The caller's row limit covers the dense features, but not long text, bytes or lists."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.columns import is_bytes, is_text, is_vector
from .source import Batch

MAX_BATCH_BYTES = 20 * 2**20
"""A float counts as one byte, so that the 2^24 dense values that `batch_rows` allows are never cut."""


def is_small(kind: pa.DataType) -> bool:
    """Whether a value of the type is one number, date or the like."""
    return bool(pa.types.is_primitive(kind) or pa.types.is_null(kind) or pa.types.is_decimal(kind))


def row_bytes(array: pa.Array) -> np.ndarray | int:
    """The bytes of each row once decoded, or one number for all rows."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return row_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        sizes = row_bytes(array.dictionary)
        return sizes[array.indices.fill_null(0).to_numpy()] if np.size(sizes) > 1 else int(np.sum(sizes))  # type: ignore[index]
    if isinstance(array, pa.RunEndEncodedArray):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), "right")
        return np.broadcast_to(row_bytes(array.values), len(array.values))[runs]
    if not len(array) or pa.types.is_null(kind) or pa.types.is_union(kind):
        return 0
    if pa.types.is_struct(kind):
        return sum(map(row_bytes, array.flatten()))
    if pa.types.is_map(kind):
        return row_bytes(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_vector(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        items = _small_bytes(kind.value_type) if is_small(kind.value_type) else row_bytes(array.flatten())
        if isinstance(items, int):
            return lengths * items
        return np.diff(np.r_[0, np.cumsum(items)][np.r_[0, np.cumsum(lengths)]])
    if kind in (pa.string_view(), pa.binary_view()):  # A view is 16 bytes, and starts with its length.
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return lengths * array.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
    if is_text(kind) or is_bytes(kind):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return _small_bytes(kind)


def _small_bytes(kind: pa.DataType) -> int:
    return 1 if pa.types.is_floating(kind) or pa.types.is_null(kind) else max(int(kind.bit_width) // 8, 1)


def bounded(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same rows, in slices of at most `MAX_BATCH_BYTES` and one more row."""
    schema, large = pa.schema([]), list[int]()
    for batch in batches:
        data = batch.data
        if not data.schema.equals(schema):
            schema, large = data.schema, [at for at, kind in enumerate(data.schema.types) if not is_small(kind)]
        sizes = np.broadcast_to(sum(row_bytes(data.column(at)) for at in large), len(data))
        if not large or sizes.sum() <= MAX_BATCH_BYTES:
            yield batch
            continue
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // MAX_BATCH_BYTES, prepend=-1))
        yield from (batch.slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(data)]))
