"""Building Arrow record batches, naming their bad values, and the limits of formats that are read row by row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...quantization.errors import BadValueError

MAX_RECORD_BYTES = 2**26
"""Of one TFRecord record or one line of text."""
MAX_COLUMNS = 2**16
"""Of a format without a schema of its own, where every row could bring new ones."""
WHOLE_ROW = "*"
"""The column named in a problem that concerns all of a row."""


def bad_value_message(place: str, bad: BadValueError) -> str:
    """The message for a bad value, led by its file and row (`place`) and its column."""
    return f"{place}, column {bad.column!r}: {bad.problem}" if bad.column != WHOLE_ROW else f"{place}: {bad.problem}"


def shown(value: object) -> str:
    """A value for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:50]}…"


def pooled(dtype: Any, *shape: int) -> np.ndarray:
    """`np.empty` from Arrow's pool, which spares each batch the page faults of fresh memory."""
    return np.frombuffer(pa.allocate_buffer(np.dtype(dtype).itemsize * math.prod(shape)), dtype).reshape(shape)


def record_batch(arrays: Sequence[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """A batch that keeps its number of rows even with no columns."""
    if arrays:
        return pa.RecordBatch.from_arrays(arrays, schema=schema)
    return pa.record_batch({"": pa.nulls(rows)}).select([])


def packed_array(packed: np.ndarray) -> pa.Array:
    """C-contiguous uint8 `[rows, bytes]` as a fixed-size binary column, without a copy."""
    return pa.Array.from_buffers(pa.binary(packed.shape[1]), len(packed), [None, pa.py_buffer(packed)])


def packed_matrix(batch: pa.RecordBatch, column: str) -> np.ndarray:
    """The inverse of `packed_array`. A table with no dense feature has no such column, and rows of no bytes."""
    if column not in batch.schema.names:
        return np.zeros((len(batch), 0), np.uint8)
    array = batch.column(column)
    size = array.type.byte_width
    return np.frombuffer(array.buffers()[1] or b"", np.uint8, len(array) * size, array.offset * size).reshape(-1, size)
