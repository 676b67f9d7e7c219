"""Parquet input. A piece is a range of rows."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from .. import files
from .format import Batch, InputFile, Piece, TypedFormat, holders
from .options import InputOptions, Roles

# Any buffer makes the reader stream pages, instead of loading a whole column chunk. Each column has its own.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**16, 2**26


class Parquet(TypedFormat):
    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[Piece]]:
        with file.open() as opened:
            reader = pq.ParquetReader()
            reader.open(opened, arrow_extensions_enabled=False)
            metadata, pieces, start = reader.metadata, [], 0
            lists = [index for index, path in enumerate(reader.column_paths) if len(path) > 1]
            for group in map(metadata.row_group, range(metadata.num_row_groups)):
                values = group.num_rows * group.num_columns + sum(group.column(index).num_values for index in lists)
                weight = max(group.total_byte_size, 4 * values)
                pieces.append(Piece(file, start, start + group.num_rows, weight, group.num_rows))
                start += group.num_rows
            return reader.schema_arrow, [piece for piece in pieces if piece.stop > piece.start]

    def read(self, piece: Piece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        remote = files.is_remote(piece.file.path)
        buffer = min(max(_REMOTE_BUFFER_BYTES // (len(columns) + 1), _LOCAL_BUFFER_BYTES), 2**23)
        with piece.file.open() as opened:
            reader = pq.ParquetFile(
                opened,
                buffer_size=buffer if remote else _LOCAL_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                arrow_extensions_enabled=False,
            )
            names = set(reader.schema_arrow.names)
            nested = holders([name for name in columns if name not in names], list(names))
            chosen, end = list(dict.fromkeys([*(name for name in columns if name in names), *nested])), 0
            for group in range(reader.num_row_groups):
                row, end = end, end + reader.metadata.row_group(group).num_rows
                if row >= piece.stop:
                    break
                if end <= piece.start:
                    continue
                for batch in reader.iter_batches(batch_rows, [group], chosen, use_threads=False):
                    first, stop = max(piece.start - row, 0), min(piece.stop - row, len(batch))
                    if first < stop:
                        yield Batch(batch if stop - first == len(batch) else batch.slice(first, stop - first))
                    row += len(batch)
                    if row >= piece.stop:
                        break
                if row < min(end, piece.stop):
                    raise pa.ArrowInvalid(f"row group {group} has fewer rows than the footer states")
