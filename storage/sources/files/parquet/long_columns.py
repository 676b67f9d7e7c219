"""Columns whose rows may be so long that a full batch of them would not fit in memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...sizes import MAX_BATCH_BYTES, row_bytes
from .pages import UnsupportedChunkError, chunk_ranges, page_header

# As `row_bytes` counts them.
_VALUE_BYTES = {"BOOLEAN": 1, "FLOAT": 1, "DOUBLE": 1, "INT32": 4, "INT64": 8, "INT96": 8}
# The footer gives only totals. A chunk of at most this size may be read in full batches, however uneven its rows.
_SAFE_CHUNK_BYTES = 2**26
# An uneven chunk is read in steps of this many rows, or of this many bytes if its rows are short on average.
_STEP_ROWS, _STEP_BYTES = 256, 2**18
# pyarrow checks a page's size every 1,024 values, so from this length on its pages are far over their limit.
_LONG_VALUE_BYTES = 2**13


@dataclass
class LongColumns:
    """The columns of a row group that cannot be read in full batches."""

    stepped: list[str] = field(default_factory=list)
    """Those for `read_in_steps`."""
    streamed: dict[str, int] = field(default_factory=dict)
    """Those for `strings.read_strings`, with the number of each one's leaf column."""
    row_bytes: float = 0
    """The likely size of a row of the stepped columns."""


def variable_leaves(reader: pq.ParquetFile, columns: list[str]) -> dict[int, str]:
    """The leaf columns that may have more than a number in a row, with the column that each belongs to."""
    names, schema = set(columns), reader.schema
    leaves = {leaf: path[0] for leaf, path in enumerate(reader.reader.column_paths) if path[0] in names}
    return {
        leaf: name
        for leaf, name in leaves.items()
        if (column := schema.column(leaf)).max_repetition_level
        or column.physical_type == "BYTE_ARRAY"
        or column.length > 32
    }


def long_columns(
    file: pa.NativeFile, reader: pq.ParquetFile, group: int, leaves: dict[int, str], batch_rows: int
) -> LongColumns:
    """Judge `leaves` by the footer, and by their dictionaries. Raises `UnsupportedChunkError` if that is damaged."""
    metadata, found = reader.metadata.row_group(group), LongColumns()
    rows, uneven = max(metadata.num_rows, 1), False
    batch_rows = min(batch_rows, rows)
    for (leaf, name), (start, stop) in zip(leaves.items(), chunk_ranges(reader, group, list(leaves)), strict=True):
        entry, column = metadata.column(leaf), reader.schema.column(leaf)
        if column.physical_type == "BYTE_ARRAY":
            size, flat = entry.total_uncompressed_size, len(reader.reader.column_paths[leaf]) == 1
            if (
                flat
                and size > MAX_BATCH_BYTES
                and (size > rows * _LONG_VALUE_BYTES or _starts_large(file, start, stop))
            ):
                found.streamed[name] = leaf
                continue
            repeats = entry.has_dictionary_page or "DELTA_BYTE_ARRAY" in entry.encodings
            # One long value may stand for every row.
            if repeats and size <= _SAFE_CHUNK_BYTES and size * entry.num_values > MAX_BATCH_BYTES:
                longest = _longest_entry(file, reader, group, leaf) if flat else None
                uneven |= longest is None or longest * batch_rows > MAX_BATCH_BYTES
            uneven |= size > _SAFE_CHUNK_BYTES
        else:
            size = entry.num_values * _VALUE_BYTES.get(column.physical_type, column.length)
            if entry.num_values % rows:
                uneven |= max(size, 4 * entry.num_values) > _SAFE_CHUNK_BYTES
            elif size * batch_rows <= MAX_BATCH_BYTES * rows:  # Vectors of one length.
                continue
        found.stepped += [name] * (name not in found.stepped)
        found.row_bytes += size / rows
    if not uneven and found.row_bytes * batch_rows <= MAX_BATCH_BYTES:
        found.stepped = []
    return found


def _starts_large(file: pa.NativeFile, start: int, stop: int) -> bool:
    """Whether a chunk's first page, which is its dictionary if it has one, is larger than a batch."""
    with suppress(UnsupportedChunkError):
        return page_header(file, start, stop)[1][2] > MAX_BATCH_BYTES
    return False


def _longest_entry(file: pa.NativeFile, reader: pq.ParquetFile, group: int, leaf: int) -> int | None:
    """The length of the longest value in a chunk's dictionary, if it has one."""
    if "DELTA_BYTE_ARRAY" in reader.metadata.row_group(group).column(leaf).encodings:
        return None
    peek = pq.ParquetReader()
    peek.open(file, metadata=reader.metadata, read_dictionary=[leaf], buffer_size=2**16, arrow_extensions_enabled=False)
    batch = next(peek.iter_batches(1, [group], [leaf], use_threads=False), None)
    if batch is None or not isinstance(batch[0], pa.DictionaryArray):
        return None
    return pc.max(pc.binary_length(batch[0].dictionary)).as_py()


def read_in_steps(
    reader: pq.ParquetFile, batches: Iterator[pa.RecordBatch], mean_bytes: float, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """Gather `batches`, which `reader` yields in steps that start at one row and follow the length of the rows."""
    most, step = max(_STEP_ROWS, int(_STEP_BYTES / max(mean_bytes, 1))), 1
    parts, rows, size = list[pa.RecordBatch](), 0, 0
    for part in batches:
        part_size = sum(int(np.broadcast_to(row_bytes(array), len(part)).sum()) for array in part.columns)
        parts, rows, size = [*parts, part], rows + len(part), size + part_size
        if rows >= batch_rows or size >= MAX_BATCH_BYTES // 2:
            yield pa.concat_batches(parts) if len(parts) > 1 else part
            parts, rows, size = [], 0, 0
        fitting = int(MAX_BATCH_BYTES / 2 / max(mean_bytes, part_size / max(len(part), 1), 1))
        step = max(min(4 * step, most, fitting), 1)
        reader.reader.set_batch_size(min(step, batch_rows - rows))
    if parts:
        yield pa.concat_batches(parts)
