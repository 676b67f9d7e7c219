"""Writing a packed table out as floats, a batch at a time."""

from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...quantization.errors import ConfigError
from ..access.decoded import RowDecoder
from ..base.batches import packed_matrix
from ..base.columns import for_parquet
from ..filesystems import files
from ..output.folder import OutputTable
from ..table.fit import Fit


def write_decoded(table: OutputTable, path: str) -> None:
    """`.npy` gets the float32 matrix. `.parquet` gets each feature column, and the columns passed through."""
    writers = {".npy": _write_npy, ".parquet": _write_parquet}
    suffix = path[path.rfind(".") :].lower()
    if suffix not in writers:
        raise ConfigError(f"--output {path}: the name must end in .parquet or .npy.")
    table.require_rows()
    for shard in table.entry.shards:
        table.check_checksum(shard)
    path = files.absolute(path)
    with files.filesystem(path).create(path) as sink:
        writers[suffix](table, table.fit(), sink)


def _write_npy(table: OutputTable, fit: Fit, sink: BinaryIO) -> None:
    if fit.sparse or not fit.codec.width:
        raise ConfigError("this table has columns that a matrix cannot hold. Decode it to .parquet.")
    header = {"descr": "<f4", "fortran_order": False, "shape": (table.entry.rows, fit.codec.width)}
    np.lib.format.write_array_header_1_0(sink, header)
    for batch in table.all_batches([table.entry.packed_column]):
        sink.write(fit.codec.decode(packed_matrix(batch, table.entry.packed_column)).data)


def _write_parquet(table: OutputTable, fit: Fit, sink: BinaryIO) -> None:
    decoder = RowDecoder(table, fit)
    schema = pa.schema([f.with_type(for_parquet(f.type)) if f.name in decoder.kept else f for f in decoder.schema])
    with pq.ParquetWriter(sink, schema) as writer:
        for batch in decoder.decode(table.all_batches(decoder.stored_columns)):
            writer.write_batch(batch.cast(schema))
