"""A choice of a table's rows, in little memory and with fast access to the n-th chosen row.

The large arrays are held as tensors, so that spawned DataLoader workers share them and do not each get a copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Self

import numpy as np
import torch
import xxhash

from ...quantization.kernels.jit import kernel
from ...storage.output.manifest import Shard

_BLOCK_ROWS = 512  # A block's bits are one cache line.
_BLOCK_BYTES = _BLOCK_ROWS // 8
_BEFORE, _FIRST_ROW, _MASK = range(3)
_NO_MASK = -1


def pack_bits(mask: np.ndarray) -> np.ndarray:
    """Booleans `[..., rows]` as the bits that a `Selection` takes."""
    return np.packbits(mask, axis=-1, bitorder="little")


def _starts(shards: list[Shard]) -> np.ndarray:
    return np.cumsum([0, *(shard.rows for shard in shards)], dtype=np.int64)


class Selection(ABC):
    """Some rows of a table.

    Attributes:
        shards: The shards that hold them. Rows are numbered through these shards alone.
        shard_rows: How many of them each shard holds.
        is_ascending: Whether they are in the table's order.
    """

    shards: list[Shard]
    shard_rows: np.ndarray
    is_ascending = True

    def __len__(self) -> int:
        return int(self.shard_rows.sum())

    @abstractmethod
    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row number at each of the int64 `positions`, which must be in `range(len(self))`."""

    @abstractmethod
    def divide(self, bits: Iterable[np.ndarray], parts: int) -> list["Selection"]:
        """Intersect with several masks. For each of `shards`, `bits` gives `pack_bits` of `[parts, its rows]`."""

    def sorted(self) -> "Selection":
        """The same rows in the table's order."""
        return self

    @abstractmethod
    def _arrays(self) -> list[torch.Tensor]:
        """What determines the rows, given the shards."""

    @cached_property
    def digest(self) -> str:
        """A hash of the row numbers."""
        state = xxhash.xxh3_64()
        for array in self._arrays():
            state.update(array.numpy().reshape(-1).view(np.uint8).data)
        return state.hexdigest()


class MaskedRows(Selection):
    """A set of rows as a bitmap with a count for each block: at most about 1.5 bits for each row of its shards.

    Only blocks with a chosen row are stored, and a shard that is chosen whole is one block with no bits.
    """

    def __init__(self, shards: list[Shard], shard_rows: np.ndarray, blocks: np.ndarray, masks: np.ndarray) -> None:
        self.shards, self.shard_rows = shards, shard_rows
        self._blocks, self._masks = torch.from_numpy(blocks), torch.from_numpy(masks)
        # The block of every 2^shift-th position bounds the search, which would otherwise miss the cache at each step.
        self._shift = (len(self) // max(len(blocks), 1)).bit_length()
        sampled = np.arange((len(self) >> self._shift) + 2) << self._shift
        self._hints = torch.from_numpy(np.searchsorted(blocks[:, _BEFORE], sampled, "right") - 1)

    @classmethod
    def of(cls, shards: Iterable[tuple[Shard, np.ndarray | None]]) -> "MaskedRows":
        """Build from each shard and `pack_bits` of its mask, or None for all its rows."""
        builder = _MaskBuilder()
        for shard, bits in shards:
            builder.add(shard, bits)
        return builder.finish()

    def rows(self, positions: np.ndarray) -> np.ndarray:
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is out of range for {len(self):,} rows")
        masks = self._masks.numpy().view(np.uint64)
        rows: np.ndarray = _select(positions, self._hints.numpy(), self._shift, self._blocks.numpy(), masks)
        return rows

    def divide(self, bits: Iterable[np.ndarray], parts: int) -> list[Selection]:
        builders, blocks, starts = [_MaskBuilder() for _ in range(parts)], self._blocks.numpy(), _starts(self.shards)
        bounds = np.searchsorted(blocks[:, _FIRST_ROW], starts)
        for index, (shard, shard_bits) in enumerate(zip(self.shards, bits, strict=True)):
            if self.shard_rows[index] < shard.rows:
                stored = blocks[bounds[index] : bounds[index + 1]]
                chosen = np.zeros((-(-shard.rows // _BLOCK_ROWS), _BLOCK_BYTES), np.uint8)
                chosen[(stored[:, _FIRST_ROW] - starts[index]) // _BLOCK_ROWS] = self._masks.numpy()[stored[:, _MASK]]
                shard_bits = shard_bits & chosen.reshape(-1)[: shard_bits.shape[1]]
            for builder, part_bits in zip(builders, shard_bits, strict=True):
                builder.add(shard, part_bits)
        return [builder.finish() for builder in builders]

    def _arrays(self) -> list[torch.Tensor]:
        return [self._blocks, self._masks]


class _MaskBuilder:
    """Collects a `MaskedRows` shard by shard."""

    def __init__(self) -> None:
        self._shards: list[Shard] = []
        self._shard_rows: list[int] = []
        self._blocks, self._masks = [np.zeros((0, 3), np.int64)], [np.zeros((0, _BLOCK_BYTES), np.uint8)]
        self._next = np.zeros(3, np.int64)  # The fields of a block that would follow the last.

    def add(self, shard: Shard, bits: np.ndarray | None) -> None:
        masks = _as_blocks(np.zeros(0, np.uint8) if bits is None else bits)
        counts = _counts(masks.view(np.uint64))
        count = shard.rows if bits is None else int(counts.sum())
        if not count:
            return
        if count == shard.rows:
            self._blocks.append(np.array([[self._next[_BEFORE], self._next[_FIRST_ROW], _NO_MASK]]))
        else:
            filled = np.flatnonzero(counts)
            fields = (np.cumsum(counts) - counts)[filled], filled * _BLOCK_ROWS, np.arange(len(filled))
            self._blocks.append(np.column_stack(fields) + self._next)
            self._masks.append(masks[filled])
            self._next[_MASK] += len(filled)
        self._next[_BEFORE] += count
        self._next[_FIRST_ROW] += shard.rows
        self._shards.append(shard)
        self._shard_rows.append(count)

    def finish(self) -> MaskedRows:
        shard_rows = np.array(self._shard_rows, np.int64)
        return MaskedRows(self._shards, shard_rows, np.concatenate(self._blocks), np.concatenate(self._masks))


def _as_blocks(bits: np.ndarray) -> np.ndarray:
    return np.pad(bits, (0, -len(bits) % _BLOCK_BYTES)).reshape(-1, _BLOCK_BYTES)


class ListedRows(Selection):
    """Row numbers in the order given, repeats included."""

    def __init__(self, shards: list[Shard], shard_rows: np.ndarray, rows: np.ndarray) -> None:
        self.shards, self.shard_rows, self._rows = shards, shard_rows, torch.from_numpy(rows)
        self.is_ascending = bool((rows[:-1] <= rows[1:]).all())

    @classmethod
    def of(cls, shards: list[Shard], rows: np.ndarray, paths: Container[str] | None = None) -> Self:
        """Build from valid int64 `rows`, numbered through `shards`. With `paths`, only from the shards so named."""
        starts = _starts(shards)
        shard_of_row = np.searchsorted(starts, rows, "right") - 1
        if paths is not None:
            is_kept = np.array([shard.path in paths for shard in shards], bool)[shard_of_row]
            rows, shard_of_row = rows[is_kept], shard_of_row[is_kept]
        counts = np.bincount(shard_of_row, minlength=len(shards))
        skipped_rows = np.cumsum(np.where(counts, 0, np.diff(starts)))
        needed = [shards[index] for index in np.flatnonzero(counts)]
        return cls(needed, counts[counts > 0], rows - skipped_rows[shard_of_row])

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows: np.ndarray = self._rows.numpy()[positions]
        return rows

    def divide(self, bits: Iterable[np.ndarray], parts: int) -> list[Selection]:
        rows = self._rows.numpy()
        is_kept = np.empty((parts, len(rows)), bool)
        by_shard = np.split(np.argsort(rows), np.cumsum(self.shard_rows))[:-1]
        for start, positions, shard_bits in zip(_starts(self.shards)[:-1], by_shard, bits, strict=True):
            byte, bit = np.divmod(rows[positions] - start, 8)
            is_kept[:, positions] = shard_bits[:, byte] >> bit & 1
        return [ListedRows.of(self.shards, rows[mask]) for mask in is_kept]

    def sorted(self) -> Selection:
        return self if self.is_ascending else self._sorted

    @cached_property
    def _sorted(self) -> Selection:
        return ListedRows(self.shards, self.shard_rows, np.sort(self._rows.numpy()))

    def _arrays(self) -> list[torch.Tensor]:
        return [self._rows]


@kernel
def _bit_count(word: np.uint64) -> int:
    word = word - (word >> np.uint64(1) & np.uint64(0x5555555555555555))
    word = (word & np.uint64(0x3333333333333333)) + (word >> np.uint64(2) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return int(np.int64(word * np.uint64(0x0101010101010101) >> np.uint64(56)))


@kernel
def _counts(masks: np.ndarray) -> np.ndarray:
    """The set bits of each block."""
    counts = np.zeros(len(masks), np.int64)
    for block in range(len(masks)):
        for word in masks[block]:
            counts[block] += _bit_count(word)
    return counts


@kernel
def _select(positions: np.ndarray, hints: np.ndarray, shift: int, blocks: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Two loops, so that the cache misses of many rows' masks overlap."""
    found, rows = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for i, position in enumerate(positions):
        low, high = hints[position >> shift], hints[(position >> shift) + 1]
        while low < high:
            middle = (low + high + 1) >> 1
            is_before = blocks[middle, _BEFORE] <= position
            low, high = (middle, high) if is_before else (low, middle - 1)
        found[i] = low
    for i, block in enumerate(found):
        rank, mask = positions[i] - blocks[block, _BEFORE], blocks[block, _MASK]
        rows[i] = blocks[block, _FIRST_ROW] + (rank if mask == _NO_MASK else _nth_set_bit(masks, mask, rank))
    return rows


@kernel
def _nth_set_bit(masks: np.ndarray, mask: int, rank: int) -> int:
    """Written without branches, since none could be predicted."""
    index = seen = before = 0
    for k in range(_BLOCK_ROWS // 64 - 1):
        seen += _bit_count(masks[mask, k])
        index += seen <= rank
        before = seen if seen <= rank else before
    word, rank, bit = masks[mask, index], rank - before, 0
    for width in (32, 16, 8, 4, 2, 1):
        below = _bit_count(word >> np.uint64(bit) & np.uint64((1 << width) - 1))
        bit += width * (below <= rank)
        rank -= below * (below <= rank)
    return 64 * index + bit
