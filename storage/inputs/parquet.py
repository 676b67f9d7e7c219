"""Parquet input. A piece is a range of rows."""

from collections.abc import Iterator
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from ..files import filesystem
from .format import Batch, InputFile, InputFormat, InputOptions, Piece, Roles

_BUFFER_BYTES = 2**16  # Any buffer makes the reader stream pages, instead of loading a whole column chunk.


class Parquet(InputFormat):
    name = "parquet"

    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[Piece]]:
        with filesystem(file.path).open(file.path) as opened:
            reader = pq.ParquetFile(opened)
            pieces, start = [], 0
            for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
                weight = max(group.total_byte_size, 4 * group.num_rows * group.num_columns)
                pieces.append(Piece(file, start, start + group.num_rows, weight, group.num_rows))
                start += group.num_rows
            return reader.schema_arrow, [piece for piece in pieces if piece.rows]

    def read(self, piece: Piece, schema: pa.Schema, options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        with filesystem(piece.file.path).open(piece.file.path) as opened:
            reader = pq.ParquetFile(
                opened, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            present = set(reader.schema_arrow.names)
            columns, end = [name for name in schema.names if name in present], 0
            for group in range(reader.num_row_groups):
                row, end = end, end + reader.metadata.row_group(group).num_rows
                if end <= piece.start or row >= piece.stop:
                    continue
                for batch in reader.iter_batches(batch_rows, [group], columns, use_threads=False):
                    first, stop = max(piece.start - row, 0), min(piece.stop - row, len(batch))
                    if first < stop:
                        yield Batch(batch.slice(first, stop - first))
                    row += len(batch)
                    if row >= piece.stop:
                        break

    def cut(self, piece: Piece, parts: int) -> list[Piece]:
        """A later part of a row group has to decode the rows before it."""
        bounds = sorted({piece.start + (piece.stop - piece.start) * part // parts for part in range(parts + 1)})
        return [Piece(piece.file, a, b, max(piece.weight // parts, 1), b - a) for a, b in pairwise(bounds)]

    def place(self, piece: Piece, row: int, options: InputOptions) -> str:
        return f"row {piece.start + row} (counting from 0)"
