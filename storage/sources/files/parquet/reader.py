"""Parquet input. A piece is a range of rows."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import accumulate, chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .....quantization.errors import DataError
from ....base.columns import is_vector, item_type, plain_array
from ....filesystems.remote_file import RemoteFile
from ...options import InputOptions, Roles
from ...sizes import MAX_BATCH_BYTES
from ...source import Batch, Piece
from ..format import TypedFormat, stored_names
from ..input_file import FilePiece, InputFile
from .long_columns import LongColumns, long_columns, read_in_steps, variable_leaves
from .pages import UnsupportedChunkError, chunk_ranges
from .scalars import FLOAT_TYPES, read_scalars, scalar_leaves
from .strings import read_strings
from .vectors import read_vectors, vector_leaves

# Any buffer makes the reader stream pages, instead of loading a whole column chunk. Each column has its own.
_BUFFER_BYTES = 2**16
# Small row groups in a store are prefetched together, up to about this size.
_PREFETCH_BYTES = 2**26
# In a smaller row group, setting up the page reader for vectors or for scalars costs more than it saves.
_FAST_BYTES, _FAST_ROWS = 2**17, 2**16


class Parquet(TypedFormat):
    """Parquet files, with a piece for each row group."""

    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[FilePiece]]:
        with file.open() as opened:
            reader = pq.ParquetReader()
            reader.open(opened, arrow_extensions_enabled=False)
            pieces, start = [], 0
            for rows, weight in group_sizes(reader.metadata):
                pieces.append(Piece(file, start, start + rows, weight, rows))
                start += rows
            return reader.schema_arrow, [piece for piece in pieces if piece.stop > piece.start]

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        with piece.fragment.open() as opened:
            reader = ParquetReader(opened)
            held = dict.fromkeys(stored_names(columns, reader.schema_arrow.names))
            chosen = list({name: None for name in columns if name in held} | held)
            yield from map(Batch, read_rows(opened, reader, chosen, batch_rows, piece.start, piece.stop))


class ParquetReader(pq.ParquetFile):
    """pyarrow's reader, set to stream pages. INT96 times come in `int96_unit`, or else in nanoseconds."""

    def __init__(
        self, file: pa.NativeFile, metadata: pq.FileMetaData | None = None, int96_unit: str | None = None
    ) -> None:
        super().__init__(
            file,
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=False,
        )
        self.int96_unit = int96_unit


def group_sizes(metadata: pq.FileMetaData) -> list[tuple[int, int]]:
    """Each row group's rows, and its weight as a piece."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    # A list's count of values would weigh better, but pyarrow aborts on a damaged `group.column(i)`.
    return [(group.num_rows, max(group.total_byte_size, 4 * group.num_rows * group.num_columns)) for group in groups]


def read_rows(
    file: pa.NativeFile, reader: ParquetReader, columns: list[str], batch_rows: int, start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    """The rows from `start` to `stop` of the top-level `columns`."""
    try:
        for batch in _read_row_range(file, reader, columns, batch_rows, start, stop):
            start += len(batch)
            yield batch
    except pa.ArrowInvalid as error:
        _check_null_arrays(reader, columns, error)
        if "Expected all lists to be of size" not in str(error):
            raise
        # Arrow writes a null in a column of fixed-size lists, but can read it only as a plain list.
        plain = ParquetReader(file, _without_arrow_types(reader.metadata), reader.int96_unit)
        stored = reader.schema_arrow
        for batch in _read_row_range(file, plain, columns, batch_rows, start, stop):
            yield batch.cast(pa.schema(map(stored.field, batch.schema.names)))


def _check_null_arrays(reader: ParquetReader, columns: list[str], error: pa.ArrowInvalid) -> None:
    """DuckDB writes a null in a fixed-size array with a level for each absent value, which pyarrow miscounts."""
    signs = ("Length spanned by list offsets", "does not have the values that the footer states")
    if (reader.metadata.created_by or "").startswith("DuckDB") and any(sign in str(error) for sign in signs):
        lists = [field.name for field in reader.schema_arrow if field.name in columns and field.type.num_fields]
        raise DataError(
            f"DuckDB wrote null fixed-size arrays, which pyarrow cannot read, in {' or '.join(map(repr, lists))}. "
            f"Cast such a column to a list when you write it, as in SELECT {lists[0] if lists else 'emb'}::FLOAT[]."
        )


def _without_arrow_types(metadata: pq.FileMetaData) -> pq.FileMetaData:
    footer = pa.BufferOutputStream()
    metadata.write_metadata_file(footer)
    return pq.read_metadata(pa.BufferReader(footer.getvalue().to_pybytes().replace(b"ARROW:schema", b"ARROW:unused")))


def _read_row_group(
    file: pa.NativeFile, reader: ParquetReader, columns: list[str], batch_rows: int, group: int, leaves: dict[int, str]
) -> Iterator[pa.RecordBatch]:
    """A row group's batches. Columns with long rows are read apart, and shorten the batches of the others."""
    long = LongColumns()
    with suppress(UnsupportedChunkError):  # pyarrow reports the damage.
        long = long_columns(file, reader, group, leaves, batch_rows) if leaves else long

    def in_steps(names: list[str], mean_bytes: float) -> Iterator[pa.RecordBatch]:
        # A reader has one batch size for all its iterators.
        own = ParquetReader(file, reader.metadata, reader.int96_unit)
        yield from read_in_steps(own, _read_with_pyarrow(own, group, names, 1), mean_bytes, batch_rows)

    streams = [in_steps(long.stepped, long.row_bytes)] if long.stepped else []
    for name, leaf in long.streamed.items():
        share = MAX_BATCH_BYTES // 2 // len(long.streamed)
        strings = read_strings(file, reader, group, name, leaf, batch_rows, share)
        streams.append(_with_fallback(strings, in_steps([name], 0)))
    short = [name for name in columns if name not in long.streamed and name not in long.stepped] if streams else columns
    pages = _read_pages(file, reader, short, batch_rows, group)
    rest = _with_fallback(pages, _read_with_pyarrow(reader, group, short, batch_rows))
    return _side_by_side([rest] * bool(short) + streams) if streams else rest


def _with_fallback(pages: Iterator[pa.RecordBatch], fallback: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """If a page reader meets something that it does not support, pyarrow reads the rest."""
    done = 0
    with suppress(UnsupportedChunkError):
        for batch in pages:
            yield batch
            done += len(batch)
        return
    for batch in fallback:
        if done < len(batch):
            yield batch.slice(done) if done else batch
        done = max(done - len(batch), 0)


def _side_by_side(streams: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Join streams that have other columns of the same rows, in batches of any lengths."""
    heads = [next(stream, None) for stream in streams]
    while len(held := [head for head in heads if head is not None]) == len(streams):
        rows = min(map(len, held))
        columns = {name: head[name][:rows] for head in held for name in head.schema.names}
        yield pa.record_batch(columns)
        heads = [
            head[rows:] if len(head) > rows else next(rest, None) for head, rest in zip(held, streams, strict=True)
        ]
    if held:
        raise pa.ArrowInvalid("the columns of a row group differ in their rows")


def _read_pages(
    file: pa.NativeFile, reader: ParquetReader, columns: list[str], batch_rows: int, group: int
) -> Iterator[pa.RecordBatch]:
    """Batches whose float columns come from the page reader, and the others from pyarrow."""
    metadata = reader.metadata.row_group(group)
    names: list[str] = []
    readers: list[Iterator[list[pa.Array]]] = []
    for name, leaf in vector_leaves(reader, columns).items() if metadata.total_byte_size >= _FAST_BYTES else ():
        names.append(name)
        readers.append([array] for array in read_vectors(file, reader, group, name, leaf, batch_rows, _BUFFER_BYTES))
    for kind in FLOAT_TYPES if metadata.num_rows >= _FAST_ROWS else ():
        if leaves := scalar_leaves(reader, columns, kind):
            names += leaves
            readers.append(read_scalars(file, reader, group, list(leaves.values()), kind, batch_rows, _BUFFER_BYTES))
    if not readers:
        raise UnsupportedChunkError
    stored, fast = reader.schema_arrow, set(names)
    others = [name for name in columns if name not in fast]
    rest = _read_with_pyarrow(reader, group, others, batch_rows)
    schema = pa.schema(map(stored.field, columns))
    for (*parts,) in zip(*readers, strict=True):  # Holding zip's own tuple would make it keep an older batch alive.
        arrays = dict(zip(names, chain.from_iterable(parts), strict=True))
        if others:
            if (batch := next(rest, None)) is None or len(batch) != len(parts[0][0]):
                raise UnsupportedChunkError
            if batch.schema.names != others:  # pyarrow takes a dotted name for a struct's field too.
                raise UnsupportedChunkError
            arrays.update(zip(others, batch.columns, strict=True))
        yield pa.RecordBatch.from_arrays([arrays[name] for name in columns], schema=schema)


def _read_with_pyarrow(
    reader: ParquetReader, group: int, columns: list[str], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """Checks list lengths: pyarrow stops at the footer's row count, so corrupt levels could shift lists unnoticed."""
    metadata, rows, entries = reader.metadata.row_group(group), 0, Counter[str]()
    flat = {f.name for f in reader.schema_arrow if is_vector(f.type) and not pa.types.is_nested(item_type(f.type))}
    lists = flat.intersection(columns)
    for batch in reader.iter_batches(batch_rows, [group], columns, use_threads=False):
        rows += len(batch)
        for name in lists:
            lengths = pc.list_value_length(plain_array(batch.column(name))).fill_null(0).to_numpy()
            entries[name] += int(lengths.clip(1).sum())
        for leaf, (name, *_) in enumerate(reader.reader.column_paths) if entries and rows == metadata.num_rows else ():
            if name in entries and entries[name] != metadata.column(leaf).num_values:
                raise pa.ArrowInvalid(f"in row group {group}, {name!r} does not have the values that the footer states")
        yield batch


def _read_row_range(
    file: pa.NativeFile, reader: ParquetReader, columns: list[str], batch_rows: int, start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    sizes = (reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups))
    bounds = list(accumulate(sizes, initial=0))
    groups = [group for group in range(reader.num_row_groups) if bounds[group + 1] > start and bounds[group] < stop]
    leaves = variable_leaves(reader, columns)
    with closing(_prefetched(file, reader, columns, groups)) as prefetched:
        for group in prefetched:
            row = bounds[group]
            for batch in _read_row_group(file, reader, columns, batch_rows, group, leaves):
                first, last = max(start - row, 0), min(stop - row, len(batch))
                if first < last:
                    yield batch if last - first == len(batch) else batch.slice(first, last - first)
                row += len(batch)
                if row >= stop:
                    return
            if row != bounds[group + 1]:
                raise pa.ArrowInvalid(f"row group {group} does not have the rows that the footer states")


def _prefetched(
    file: pa.NativeFile, reader: ParquetReader, columns: list[str], groups: list[int]
) -> Generator[int, None, None]:
    """Yields `groups`. In a store, the chunks of `columns` in the current group and some after it are prefetched."""
    if not isinstance(file, RemoteFile):
        yield from groups
        return
    names = set(columns)
    leaves = [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in names]
    pending: list[int] = []
    ranges: list[tuple[int, int]] = []
    size = 0
    for group in groups:
        pending.append(group)
        with suppress(UnsupportedChunkError):  # Reading that group reports the damage.
            ranges += (group_ranges := chunk_ranges(reader, group, leaves))
            size += sum(stop - start for start, stop in group_ranges)
        if size >= _PREFETCH_BYTES or group == groups[-1]:
            with file.prefetching(ranges):
                yield from pending
            pending, ranges, size = [], [], 0
