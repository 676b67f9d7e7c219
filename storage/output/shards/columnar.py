"""Shards as Arrow IPC files, which can be memory-mapped, and as Parquet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa

from ...base.columns import for_parquet
from .format import BatchWriter, ShardFormat, Stamp

_ROW_GROUP_BYTES = 2**25
_BATCH_BYTES = 2**16


class _Gathering:
    """Hands batches on in tables of at least `size` bytes, so that tiny input files do not make tiny batches."""

    def __init__(self, write: Callable[[pa.Table], None], size: int) -> None:
        self._write, self._size = write, size
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0

    def write_batch(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._bytes += batch.nbytes
        if self._bytes >= self._size:
            self.flush()

    def flush(self) -> None:
        if self._batches:
            self._write(pa.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0


class ArrowShards(ShardFormat):
    """Arrow IPC files, which readers can memory-map."""

    name = "arrow"
    suffix = ".arrow"

    @contextmanager
    def writer(self, sink: BinaryIO, schema: pa.Schema, stamp: Stamp) -> Iterator[BatchWriter]:
        with pa.ipc.new_file(sink, schema.with_metadata(stamp.metadata())) as writer:
            batches = _Gathering(lambda table: writer.write_table(table.combine_chunks()), _BATCH_BYTES)
            yield batches
            batches.flush()

    def stamp(self, file: pa.NativeFile) -> Stamp:
        return Stamp.of(pa.ipc.open_file(file).schema.metadata)

    def read(self, file: pa.NativeFile, schema: pa.Schema, columns: list[str]) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        if not reader.schema.equals(schema):
            raise ValueError("its columns are not those that the manifest lists")
        for index in range(reader.num_record_batches):
            batch = reader.get_batch(index).select(columns)
            batch.validate()
            yield batch


class ParquetShards(ShardFormat):
    """Parquet files, for tools that query tables."""

    name = "parquet"
    suffix = ".parquet"

    @contextmanager
    def writer(self, sink: BinaryIO, schema: pa.Schema, stamp: Stamp) -> Iterator[BatchWriter]:
        import pyarrow.parquet as pq

        repeating = [field.name for field in schema if not pa.types.is_fixed_size_binary(field.type)]
        options = {"use_dictionary": repeating, "write_statistics": repeating, "write_page_checksum": True}
        schema = pa.schema([field.with_type(for_parquet(field.type)) for field in schema])
        with pq.ParquetWriter(sink, schema.with_metadata(stamp.metadata()), compression="zstd", **options) as writer:
            groups = _Gathering(lambda table: writer.write_table(table.cast(writer.schema)), _ROW_GROUP_BYTES)
            yield groups
            groups.flush()

    def stamp(self, file: pa.NativeFile) -> Stamp:
        import pyarrow.parquet as pq

        return Stamp.of(pq.read_schema(file).metadata)

    def read(self, file: pa.NativeFile, schema: pa.Schema, columns: list[str]) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        wanted = pa.schema([schema.field(name) for name in columns])
        reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        for group in range(reader.num_row_groups):  # The writer bounds a row group in bytes.
            for batch in reader.iter_batches(16_384, [group], columns, use_threads=False):
                yield batch.select(columns).cast(wanted) if columns else batch
