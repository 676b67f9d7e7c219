"""Finds the address or the record batch of any row in a set of mapped shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ...quantization.kernels.jit import kernel
from ..base.columns import has_offsets
from ..output.folder import OutputTable
from ..output.manifest import Shard
from .paging import request_buffers

_NO_ROW = 2**62


class MappedBatch:
    """A mapped record batch. Each column is validated on first use, because validation reads all of it."""

    def __init__(self, table: OutputTable, shard: Shard, batch: pa.RecordBatch) -> None:
        self._table, self._shard, self._batch = table, shard, batch
        self._checked: set[str] = set()

    def select(self, columns: list[str]) -> pa.RecordBatch:
        """The batch's `columns`. Raises `ShardError` if one is damaged."""
        if not self._checked.issuperset(columns):
            selected = self._batch.select(columns)
            request_buffers(array for array in selected.columns if has_offsets(array.type))
            self._table.checked(self._shard, selected)
            self._checked.update(columns)
        return self._batch.select(columns)

    def address(self, column: str) -> int:
        """Where the values of a column of a fixed width start, or 0 if it has nulls."""
        array = self._batch.column(column)
        return 0 if array.null_count else int(array.buffers()[1].address + array.offset * array.type.byte_width)


@dataclass
class MappedShard:
    """A mapped shard's batches, and the addresses of their packed rows."""

    memory: pa.Buffer
    batches: list[MappedBatch]
    blocks: np.ndarray
    """int64 `[batches, 3]`: each batch's first row in the table, the row after its last, and its address."""
    _column_addresses: dict[str, list[int]] = field(default_factory=dict)

    def column_addresses(self, column: str) -> list[int]:
        """`MappedBatch.address` of each batch."""
        if column not in self._column_addresses:
            self._column_addresses[column] = [batch.address(column) for batch in self.batches]
        return self._column_addresses[column]


class View:
    """An immutable set of mapped shards. They stay mapped while the view is referenced."""

    def __init__(self, shards: dict[int, MappedShard], rows: int, row_size: int) -> None:
        self.shards, self._row_size = shards, row_size
        self.batches = [batch for index in sorted(shards) for batch in shards[index].batches]
        sentinel = np.array([[_NO_ROW, _NO_ROW, 0]])  # Ends every search.
        self.blocks = np.concatenate([*(shards[index].blocks for index in sorted(shards)), sentinel])
        self._shift = max(rows // (16 * len(self.blocks)), 1).bit_length() - 1
        self._ends = self.blocks[:, 1].copy()
        self._buckets = np.searchsorted(self._ends, np.arange((rows >> self._shift) + 1) << self._shift, "right")
        self._rows = rows
        self._column_blocks: dict[str, np.ndarray] = {}

    def addresses(self, rows: np.ndarray) -> np.ndarray | None:
        """The address of each of the int64 `rows`, or None if one is out of range or in an unmapped shard."""
        out = np.empty(len(rows), np.int64)
        return out if _locate(rows, self._rows, self._buckets, self._shift, self.blocks, self._row_size, out) else None

    def column_addresses(self, column: str, size: int, rows: np.ndarray) -> np.ndarray | None:
        """The address of each mapped row's value of `size` bytes in a column, or None if one's batch has nulls."""
        if (blocks := self._column_blocks.get(column)) is None:
            blocks = self.blocks.copy()
            shards = (self.shards[index] for index in sorted(self.shards))
            blocks[:-1, 2] = [address for shard in shards for address in shard.column_addresses(column)]
            blocks[blocks[:, 2] == 0, 0] = _NO_ROW  # To a search, the rows of a batch with nulls are not mapped.
            self._column_blocks[column] = blocks
        out = np.empty(len(rows), np.int64)
        return out if _locate(rows, self._rows, self._buckets, self._shift, blocks, size, out) else None

    def split(self, rows: np.ndarray) -> Iterator[tuple[MappedBatch, np.ndarray]]:
        """Each batch that holds some of the ascending, mapped `rows`, and their positions in it."""
        blocks = np.searchsorted(self._ends, rows, "right")
        positions = rows - self.blocks[blocks, 0]
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        for block, (start, stop) in zip(blocks[starts].tolist(), pairwise([*starts.tolist(), len(rows)]), strict=True):
            yield self.batches[block], positions[start:stop]


@kernel
def _locate(
    rows: np.ndarray, total: int, buckets: np.ndarray, shift: int, blocks: np.ndarray, size: int, out: np.ndarray
) -> bool:
    for i in range(len(rows)):
        row = rows[i]
        if row < 0 or row >= total:
            return False
        block = np.uint64(buckets[np.uint64(row >> shift)])
        while blocks[block, 1] <= row:
            block += np.uint64(1)
        if row < blocks[block, 0]:
            return False
        out[i] = blocks[block, 2] + (row - blocks[block, 0]) * size
    return True
