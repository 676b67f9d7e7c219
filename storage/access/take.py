"""Gathers rows of the stored columns, such as the id or the label, from mapped shards."""

import numpy as np
import pyarrow as pa

from ...quantization.kernels.jit import frozen
from ...quantization.kernels.memory import gather_bytes
from .arrow_pages import request_values
from .mapping import ShardMap
from .paging import is_cold, major_faults, request_pages, request_slices

# Arrow takes this many rows between two checks for page faults. Each fault waits for the disk.
_ROWS_PER_CHECK = 64


def take_columns(shards: ShardMap, schema: pa.Schema, rows: np.ndarray) -> pa.Table:
    """The columns of `schema` at valid int64 `rows`, in their order."""
    arrays = {field.name: _take_by_address(shards, field, rows) for field in schema}
    if others := [field for field in schema if arrays[field.name] is None]:
        table = _take_by_batch(shards, pa.schema(others), rows)
        arrays |= dict(zip(table.column_names, table.columns, strict=True))
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def is_addressable(kind: pa.DataType) -> bool:
    """Whether each row's value is one number, at an address that follows from the row."""
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_temporal(kind))


def _take_by_address(shards: ShardMap, field: pa.Field, rows: np.ndarray) -> pa.Array | None:
    """Numbers with no nulls, at a cost that does not grow with the number of batches. None for other columns."""
    if not is_addressable(kind := field.type):
        return None
    size = kind.byte_width
    values = np.empty((len(rows), size), np.uint8)
    for view, positions in shards.groups(rows):
        if (addresses := view.column_addresses(field.name, size, frozen(rows[positions]))) is None:
            return None
        group = values[positions]
        for part in request_slices(len(addresses), size):
            if is_cold(addresses[part], size):
                request_pages(addresses[part], size)
            gather_bytes(addresses[part], size, group[part])
        if not isinstance(positions, slice):
            values[positions] = group
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(values)])


def _take_by_batch(shards: ShardMap, schema: pa.Schema, rows: np.ndarray) -> pa.Table:
    order, columns, taken = np.argsort(rows), schema.names, []
    ascending = rows[order]
    for view, positions in shards.groups(ascending):
        group = ascending[positions]
        for part in request_slices(len(group), 0):
            taken += _take_parts([(batch.select(columns), places) for batch, places in view.split(group[part])])
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return pa.Table.from_batches(taken, schema).take(inverse)


def _take_parts(parts: list[tuple[pa.RecordBatch, np.ndarray]]) -> list[pa.RecordBatch]:
    """Take positions from each batch. Once that has waited for the disk, the pages of the rest are requested."""
    batch, positions = parts[0]
    if len(positions) > 4 * _ROWS_PER_CHECK:
        parts = [(batch, positions[:_ROWS_PER_CHECK]), (batch, positions[_ROWS_PER_CHECK:]), *parts[1:]]
    taken, faults, unchecked = [], major_faults(), 0
    for batch, positions in parts:
        if unchecked >= _ROWS_PER_CHECK:
            if major_faults() != faults:
                break
            unchecked = 0
        taken.append(batch.take(positions))
        unchecked += len(positions)
    rest = parts[len(taken) :]
    request_values([(array, positions) for batch, positions in rest for array in batch.columns])
    return taken + [batch.take(positions) for batch, positions in rest]
