"""Divides a selection by the values of a few columns, which it reads shard by shard."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from ...storage.access.mapping import is_mapped_in_place
from ...storage.access.scans import cached_bytes, column_batches
from ...storage.categories.vocabulary import rows_with_unknown
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from .categories import ColumnValues
from .selection import Selection, pack_bits

_CONCURRENT_SHARDS = 4
_CHUNK_ROWS, _CHUNK_BYTES = 2**16, 2**23


class RowFilter(ABC):
    """Says of each row of a table which of some `parts` it belongs to, if any.

    Attributes:
        columns: The columns that it reads.
        needs_values: The categorical ones among them whose code for unknown leaves a row undecided.
        purpose: The option's name in the error for such a row.
    """

    parts, purpose = 1, ""
    needs_values: Sequence[ColumnValues] = ()
    columns: list[str]

    def __init__(self, table: OutputTable) -> None:
        self.table = table

    @abstractmethod
    def key(self, shard: Shard) -> str | None:
        """What determines a shard's result besides its content, or None if the result must not be cached."""

    @abstractmethod
    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        """Booleans `[parts, rows]` for a chunk of `columns`, which starts at the shard's row `first_row`."""

    def known_chunks(self, shard: Shard) -> Iterator[pa.Table] | None:
        """The shard's `columns`, if they are known without reading it."""
        return None

    def apply(self, selection: Selection) -> list[Selection]:
        """The rows of `selection` in each part. Only its shards are read. Raises `DataError` if one is undecided."""
        pool = ThreadPoolExecutor(_CONCURRENT_SHARDS)
        try:
            divided = selection.divide(pool.map(self._bits, selection.shards), self._mask_count)
        finally:
            pool.shutdown(cancel_futures=True)
        for column, undecided in zip(self.needs_values, divided[self.parts :], strict=True):
            if undecided.shard_rows.any():
                raise column.unknown_error(self.purpose)
        return divided[: self.parts]

    @property
    def _mask_count(self) -> int:
        """Undecided rows get masks too, since they matter only if the selection has them."""
        return self.parts + len(self.needs_values)

    def _bits(self, shard: Shard) -> np.ndarray:
        known, key = self.known_chunks(shard), self.key(shard)
        scan = partial(self._scan, shard, known or _chunks(column_batches(self.table, shard, self.columns)))
        if known or key is None or is_mapped_in_place(self.table):
            content = scan()
        else:
            content = cached_bytes(self.table, json.dumps([key, shard.checksum]), ".rows", scan)
        return np.frombuffer(content, np.uint8).reshape(self._mask_count, -1)

    def _scan(self, shard: Shard, chunks: Iterable[pa.Table]) -> bytes:
        bits, unpacked, first_row = [], np.zeros((self._mask_count, 0), bool), 0
        for chunk in chunks:
            undecided = [rows_with_unknown(chunk[column.stored]) for column in self.needs_values]
            masks = np.hstack([unpacked, np.vstack([self.masks(chunk, shard, first_row), *undecided])])
            packable, unpacked = np.hsplit(masks, [masks.shape[1] // 8 * 8])
            bits.append(pack_bits(packable))
            first_row += len(chunk)
        return np.hstack([*bits, pack_bits(unpacked)]).tobytes()


def chunk_ranges(shard: Shard) -> Iterator[range]:
    """A shard's rows, cut into chunks."""
    return (range(start, min(start + _CHUNK_ROWS, shard.rows)) for start in range(0, shard.rows, _CHUNK_ROWS))


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small batches, since each call of a filter has a fixed cost."""
    pending, rows, size = [], 0, 0
    for batch in batches:
        pending.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield pa.Table.from_batches(pending)
            pending, rows, size = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending)
