"""What Delta and Iceberg share: their libraries list the files and the deleted rows, and featpack reads the files.

Neither library can read part of a file, and featpack's own Parquet reader is faster on floats.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from ...filesystems import files
from ..files.format import stored_names
from ..options import InputOptions
from ..reshape import Conformer
from ..source import Batch, Piece
from ..unify import simple_type
from .data_files import DataFile, absent_file, reading
from .filters import named_columns
from .projection import Projection, keys_by_name
from .records import Part
from .source import TablePiece, TableSource

_FILTER_BATCH_ROWS = 2**16


class FileTableSource(TableSource):
    """A table of Parquet files. A piece is a range of a file's rows, which counts the deleted ones."""

    @abstractmethod
    def deleted_rows(self, part: Part) -> np.ndarray:
        """The positions of the deleted rows in a part that has some."""

    @abstractmethod
    def passing_rows(self, batches: pa.RecordBatchReader, where: str) -> np.ndarray:
        """The values of the last column, in any order, for the rows that pass the filter."""

    @cached_property
    def column_keys(self) -> Mapping[str, object]:
        return dict(keys_by_name(self.columns))

    def check_file(self, part: Part, schema: pa.Schema) -> None:
        """Raise `DataError` if the part, whose file has this schema, cannot be read."""

    def open_file(self, path: str, size: int) -> pa.NativeFile:
        """Open one of the table's files."""
        return files.filesystem(path).open(path)

    def open_needed(self, part: Part, path: str, size: int) -> pa.NativeFile:
        """Like `open_file`, but raises `DataError` if a file that the part needs is absent."""
        try:
            return self.open_file(path, size)
        except FileNotFoundError:
            raise absent_file(path, self.name, part.version) from None

    def _reading(self, part: Part) -> AbstractContextManager[DataFile]:
        return reading(part.path, self.open_needed(part, part.path, part.size), part.format)

    def pieces(self, parts: list[Part]) -> list[TablePiece]:
        def of_part(part: Part) -> list[TablePiece]:
            with self._reading(part) as file:
                self.check_file(part, file.schema)
                return [Piece(part, a, b, weight, b - a if _is_whole(part) else None) for a, b, weight in file.spans()]

        return [piece for pieces in files.parallel_map(of_part, parts) for piece in pieces]

    def stored_batches(
        self, piece: TablePiece, names: Sequence[str], batch_rows: int
    ) -> Generator[pa.RecordBatch, None, None]:
        part, wanted = piece.fragment, stored_names(names, self.columns.names)
        with self._reading(part) as file:
            project = Projection(map(self.columns.field, wanted), file.schema, part.constants)
            if _is_whole(part):
                yield from map(project, file.read(project.columns, batch_rows, piece.start, piece.stop))
                return
            kept = self._kept(piece, file)
            for row, stop in _spans_with_rows(file, piece, kept):
                for batch in file.read(project.columns, batch_rows, row, stop):
                    mask = kept[row - piece.start :][: len(batch)]
                    row += len(batch)
                    yield project(batch if mask.all() else _take(batch, np.flatnonzero(mask)))

    def _kept(self, piece: TablePiece, file: DataFile) -> np.ndarray:
        """For each of the piece's rows, whether it is read."""
        part, kept = piece.fragment, np.zeros(piece.stop - piece.start, bool)
        kept[self.passing_rows(self._filter_input(piece, file), str(self.where)) if part.filtered else ...] = True
        if part.deleted or part.delete_files:
            deleted = self.deleted_rows(part)
            kept[deleted[(deleted >= piece.start) & (deleted < piece.stop)] - piece.start] = False
        return kept

    @cached_property
    def filter_columns(self) -> pa.Schema:
        """The columns that the filter needs."""
        return pa.schema(map(self.columns.field, named_columns(self.where or "", self.columns.names)))

    def _filter_input(self, piece: TablePiece, file: DataFile) -> pa.RecordBatchReader:
        project = Projection(self.filter_columns, file.schema, piece.fragment.constants)
        batches = map(project, file.read(project.columns, _FILTER_BATCH_ROWS, piece.start, piece.stop))
        return numbered(self.filter_columns, batches)

    @cached_property
    def _positions(self) -> Callable[[str, int, int], np.ndarray]:
        parts = {part.path: part for part in self.fragments}

        @lru_cache(maxsize=8)  # Every bad row asks, and each of the process's threads is in another piece.
        def positions(path: str, start: int, stop: int) -> np.ndarray:
            with self._reading(parts[path]) as file:
                return start + np.flatnonzero(self._kept(Piece(parts[path], start, stop, 0, None), file))

        return positions

    def position(self, piece: TablePiece, row: int) -> int:
        if _is_whole(piece.fragment):
            return piece.start + row
        return int(self._positions(piece.fragment.path, piece.start, piece.stop)[row])


def numbered(columns: pa.Schema, batches: Iterator[pa.RecordBatch]) -> pa.RecordBatchReader:
    """The batches in the types of `columns`, and with the rows' numbers as a last column."""
    schema = pa.schema((column.name, simple_type(column.type)) for column in columns)
    conform, number = Conformer(schema, InputOptions(), {}), pa.field("featpack_row_number", pa.int64())

    def with_numbers() -> Iterator[pa.RecordBatch]:
        row = 0
        for batch in batches:
            yield conform(Batch(batch)).data.append_column(number, pa.array(np.arange(row, row + len(batch))))
            row += len(batch)

    return pa.RecordBatchReader.from_batches(schema.append(number), with_numbers())


def _is_whole(part: Part) -> bool:
    return not (part.filtered or part.deleted or part.delete_files)


def _take(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    if not batch.num_columns:
        return batch.slice(0, len(rows))
    views = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}  # Arrow cannot take from these.
    arrays = [array.cast(views[array.type]) if array.type in views else array for array in batch.columns]
    return pa.record_batch(arrays, batch.schema.names).take(rows)


def _spans_with_rows(file: DataFile, piece: TablePiece, kept: np.ndarray) -> list[list[int]]:
    """The ranges of the piece that remain without the row groups that have no kept row."""
    spans: list[list[int]] = []
    for start, stop, _ in file.spans():
        start, stop = max(start, piece.start), min(stop, piece.stop)
        if start < stop and kept[start - piece.start : stop - piece.start].any():
            if spans and spans[-1][1] == start:
                spans[-1][1] = stop
            else:
                spans.append([start, stop])
    return spans
