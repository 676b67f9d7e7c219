"""Reading a Parquet or ORC file of a table by ranges of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa

from ....quantization.errors import DataError
from ..files.format import file_errors
from ..files.input_file import InputFile
from ..files.parquet.reader import ParquetReader, group_sizes, read_rows


class _TableFile(InputFile):
    """A table never writes a file twice, so there is no change to look for."""

    def is_unchanged(self) -> bool:
        return True


@dataclass
class DataFile:
    """An open file."""

    schema: pa.Schema
    groups: list[tuple[int, int]]
    """The rows and weight of each stretch that can be read alone."""
    read: Callable[[list[str], int, int, int], Iterator[pa.RecordBatch]]
    """Takes the columns, the most rows in a batch, and the first row and the one after the last."""

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """The start, stop and weight of each group that has rows."""
        stops = accumulate(rows for rows, _ in self.groups)
        return ((stop - rows, stop, weight) for (rows, weight), stop in zip(self.groups, stops, strict=True) if rows)


def _parquet(opened: pa.NativeFile) -> DataFile:
    # Spark writes times as INT96. In nanoseconds, a date such as 9999-12-31 would silently overflow.
    reader = ParquetReader(opened, int96_unit="us")
    return DataFile(reader.schema_arrow, group_sizes(reader.metadata), lambda *rest: read_rows(opened, reader, *rest))


def _orc(opened: pa.NativeFile) -> DataFile:
    from pyarrow.orc import ORCFile

    reader = ORCFile(opened)

    def read(columns: list[str], batch_rows: int, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        row = 0
        for index in range(reader.nstripes):
            stripe = reader.read_stripe(index, columns or reader.schema.names[:1])
            for first in range(max(start - row, 0), min(stop - row, len(stripe)), batch_rows):
                yield stripe.slice(first, min(batch_rows, stop - row - first))
            if (row := row + len(stripe)) >= stop:
                return

    return DataFile(reader.schema, [(reader.nrows, max(opened.size(), 4 * reader.nrows * len(reader.schema)))], read)


FORMATS = {"parquet": _parquet, "orc": _orc}


def absent_file(path: str, table: str, version: int) -> DataError:
    """The error for a file that a version lists, and that is gone."""
    return DataError(
        f"{path} is absent, but version {version} of {table} needs it. A vacuum or clean-up removes the files of old "
        "versions. Pack a later version, with --overwrite if there is an output already."
    )


@contextmanager
def reading(path: str, opened: pa.NativeFile, format: str) -> Iterator[DataFile]:
    """Parse an open file, and close it at the end. Damage that is met within the block raises `DataError`."""
    with opened, file_errors(_TableFile(path, 0, "")):
        yield FORMATS[format](opened)
