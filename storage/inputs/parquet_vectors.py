"""A fast way through Parquet's commonest feature column: float32 lists of one length, with no nulls.

pyarrow expands every value's repetition and definition level to rebuild the lists, which takes most of a job's
time. Here the levels are only checked, a run at a time, against the one pattern that such a column can have.
Anything else raises `UnusualError`, and pyarrow reads the rest.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...quantization.jit import frozen, i64, kernel
from .parquet_pages import CODECS, PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY, UnusualError, read_pages

_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
_MAX_VALUES = 2**26  # Of a page or a batch.


def vector_leaves(reader: pq.ParquetFile, columns: list[str]) -> dict[str, int]:
    """Those of `columns` that are lists of float32, with the number of each one's leaf column."""
    schema = reader.schema_arrow
    lists = {f.name for f in schema if any(test(f.type) for test in _LISTS) and f.type.value_type == pa.float32()}
    leaves = {path[0]: index for index, path in enumerate(reader.reader.column_paths) if path[0] in lists}
    return {name: leaves[name] for name in columns if name in leaves}


def read_vectors(
    file: pa.NativeFile, reader: pq.ParquetFile, group: int, name: str, leaf: int, batch_rows: int, window_bytes: int
) -> Iterator[pa.Array]:
    """A row group's column in arrays of `batch_rows` rows, as pyarrow would give them."""
    # Where the column's footer entry is damaged, reading raises an error but `metadata.column` aborts the process.
    try:
        next(reader.iter_batches(1, [group], [name], use_threads=False), None)
    except pa.ArrowInvalid as error:
        raise UnusualError from error
    metadata, column = reader.metadata.row_group(group), reader.schema.column(leaf)
    chunk, kind = metadata.column(leaf), reader.schema_arrow.field(name).type
    width, uneven = divmod(chunk.num_values, max(metadata.num_rows, 1))
    plain = chunk.physical_type == "FLOAT" and column.max_repetition_level == 1 and chunk.compression in CODECS
    if uneven or not plain or not 0 < width * batch_rows <= _MAX_VALUES or getattr(kind, "list_size", width) != width:
        raise UnusualError
    pages, page = _page_values(file, chunk, width, column.max_definition_level, window_bytes), np.zeros(0, np.float32)
    for first in range(0, metadata.num_rows, batch_rows):
        rows = min(batch_rows, metadata.num_rows - first)
        values, filled = np.frombuffer(pa.allocate_buffer(4 * rows * width), np.float32), 0
        while filled < len(values):
            page = page if len(page) else next(pages)
            size = min(len(page), len(values) - filled)
            values[filled : filled + size], page, filled = page[:size], page[size:], filled + size
        if first + rows == metadata.num_rows and len(page):
            raise UnusualError
        if not len(page) and first + rows < metadata.num_rows:
            page = next(pages)  # Only its levels show that the last row does not go on.
        if pa.types.is_fixed_size_list(kind):
            yield pa.FixedSizeListArray.from_arrays(pa.array(values), type=kind)
        else:
            lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
            yield lists.from_arrays(np.arange(rows + 1) * width, pa.array(values), type=kind)


def _page_values(
    file: pa.NativeFile, chunk: pq.ColumnChunkMetaData, width: int, defined: int, window_bytes: int
) -> Iterator[np.ndarray]:
    """Never ends, but raises once the pages do."""
    dictionary, seen = None, 0
    for page in read_pages(file, chunk, window_bytes):
        whole = len(page.values) == 4 * page.size
        if page.repetition is None:
            if not whole or dictionary is not None or page.encoding not in (PLAIN, PLAIN_DICTIONARY):
                break
            dictionary = frozen(page.values.view("<f4").copy())
            continue
        if not page.size:
            continue
        if not (
            0 < page.size <= _MAX_VALUES
            and _levels_are(page.repetition, 1, page.size, seen % width, width, 0, 1)
            and _levels_are(page.definition, defined.bit_length(), page.size, 0, 2**62, defined, defined)
        ):
            break
        seen += page.size
        if page.encoding == PLAIN and whole:
            yield page.values.view("<f4")
            continue
        values = np.empty(page.size, np.float32)
        if dictionary is None or page.encoding not in (PLAIN_DICTIONARY, RLE_DICTIONARY):
            break
        if not _look_up(page.values, dictionary, values):
            break
        yield values
    raise UnusualError


@kernel
def _next_run(data: np.ndarray, at: int, bits: int) -> tuple[int, int, int, int]:
    """A run of Parquet's hybrid encoding: its length, its repeated value or -1 if bit-packed, its start and its end.

    The length is 0 if no whole run is there.
    """
    header = shift = 0
    while True:
        if at >= len(data) or shift > 28:
            return 0, 0, at, at
        header |= (i64(data[at]) & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            break
    end = at + ((header >> 1) * bits if header & 1 else (bits + 7) // 8)
    if end > len(data):
        return 0, 0, at, at
    if header & 1:
        return (header >> 1) * 8, -1, at, end
    value = 0
    for k in range(end - at):
        value |= i64(data[at + k]) << (8 * k)
    return header >> 1, value, at, end


@kernel
def _levels_are(data: np.ndarray, bits: int, count: int, phase: int, period: int, first: int, rest: int) -> bool:
    """Whether the levels are `first` at the start of each period and `rest` elsewhere. `bits` is 1 or 2."""
    end = i64(0)
    while count:
        length, value, start, end = _next_run(data, end, bits)
        length = min(length, count)
        if length == 0 or bits > 2:
            return False
        count -= length
        if value == rest and (first == rest or 0 < phase <= period - length):
            phase = 0 if phase + length == period else phase + length
            continue
        for k in range(length):
            level = value if value >= 0 else data[start + (k * bits >> 3)] >> (k * bits & 7) & ((1 << bits) - 1)
            if level != (rest if phase else first):
                return False
            phase = 0 if phase + 1 == period else phase + 1
    return True


@kernel
def _look_up(data: np.ndarray, dictionary: np.ndarray, out: np.ndarray) -> bool:
    """Decode a page of dictionary indices. False if it is cut short or an index is out of range."""
    if len(data) == 0 or data[0] > 32:
        return False
    bits, end, done = i64(data[0]), i64(1), 0
    while done < len(out):
        length, value, at, end = _next_run(data, end, bits)
        if length == 0:
            return False
        pending = held = 0
        for _ in range(min(length, len(out) - done)):
            index = value
            if value < 0:
                while held < bits:
                    pending |= i64(data[np.uint64(at)]) << held
                    at, held = at + 1, held + 8
                index, pending, held = pending & ((1 << bits) - 1), pending >> bits, held - bits
            if index >= len(dictionary):
                return False
            out[np.uint64(done)] = dictionary[np.uint64(index)]
            done += 1
    return True
