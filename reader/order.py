"""Which rows a rank reads at each step of an epoch. The order is computed on demand, with no array of all rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import xxhash

from ..quantization.kernels.jit import kernel

Remainder = Literal["pad", "drop", "exact"]

# A group has this many shards' rows, unless that is more than this many windows. Its copies are on disk together.
_SHARDS_IN_GROUP, _MAX_WINDOWS_IN_GROUP = 32, 8
# Enough to sample a group's shards evenly. Blocks of many pages let a window read no rows but its own.
_BLOCKS_IN_WINDOW = 256


@dataclass(frozen=True)
class Share:
    """One rank's part of an epoch: the positions `start:start + rows`. Those past the table's end wrap around."""

    start: int
    rows: int

    @classmethod
    def of(cls, total: int, rank: int, world_size: int, remainder: Remainder) -> "Share":
        """A rank's share of `total` rows. `remainder` is as in `PackedDataset`."""
        per_rank, extra = divmod(total, world_size)
        if remainder == "exact":
            return cls(rank * per_rank + min(rank, extra), per_rank + (rank < extra))
        per_rank += remainder == "pad" and extra > 0
        return cls(rank * per_rank, per_rank)


@dataclass
class EpochOrder:
    """Maps positions within a rank's share to row numbers.

    With no `window`, a shuffle is one permutation of all rows. With one, each shard is needed for only one stretch of
    the epoch. The shards are shuffled and cut into groups, then each group's blocks of rows are shuffled, and then the
    rows of each `window` consecutive positions. The window must be the same on every rank.

    Attributes:
        shard_rows: The rows of each shard, which may be 0.
        shares: Every rank's share.
    """

    shard_rows: np.ndarray
    shares: list[Share]
    rank: int
    shuffle: bool
    seed: int
    epoch: int
    window: int | None = None

    @property
    def share(self) -> Share:
        """This rank's share."""
        return self.shares[self.rank]

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row number at each of the int64 `positions`."""
        if not self.shuffle:
            return (self.share.start + positions) % self._total
        if self.window is None:
            return permute((self.share.start + positions) % self._total, self._total, self._key("rows"))
        first = positions - positions % self.window
        sizes = np.minimum(self.share.rows - first, self.window)
        shuffled = first + permute(positions - first, sizes, self._key("window") + self.share.start + first)
        return self._stream_rows((self.share.start + shuffled) % self._total)

    def _stream_rows(self, positions: np.ndarray) -> np.ndarray:
        """The rows at these positions of the whole epoch, before each window is shuffled."""
        assert self.window is not None
        places = self._shuffle_blocks(positions, self.window)
        shards, starts = self._sequence
        slots = np.searchsorted(starts, places, "right") - 1
        return (np.cumsum(self.shard_rows) - self.shard_rows)[shards[slots]] + places - starts[slots]

    def group(self, position: int) -> list[int]:
        """The shards that are read together with the row at `position`. This needs a `window`."""
        assert self.window is not None
        start = (self.share.start + position) % self._total
        stop = start + self.window
        if self.shuffle:
            following = np.searchsorted(self._cuts, start, "right")
            start, stop = self._cuts[following - 1 : following + 1].tolist()
        shards, starts = self._sequence
        return list(shards[np.searchsorted(starts, start, "right") - 1 : np.searchsorted(starts, stop)].tolist())

    def _key(self, purpose: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.seed} {self.epoch} {purpose}".encode()) >> 2

    @cached_property
    def _total(self) -> int:
        return int(self.shard_rows.sum())

    @cached_property
    def _sequence(self) -> tuple[np.ndarray, np.ndarray]:
        """The shards that have rows, in this epoch's order, and where each starts if they are laid end to end."""
        shards = np.flatnonzero(self.shard_rows)
        if self.shuffle:
            shards = shards[permute(np.arange(len(shards)), len(shards), self._key("shards"))]
        return shards, np.cumsum(self.shard_rows[shards]) - self.shard_rows[shards]

    @cached_property
    def _cuts(self) -> np.ndarray:
        """The bounds of the groups. Either a rank has whole groups to itself, or some ranks read one group together."""
        assert self.window is not None
        mixed = _SHARDS_IN_GROUP * self._total // int(np.count_nonzero(self.shard_rows))
        rows = max(min(mixed, _MAX_WINDOWS_IN_GROUP * self.window), self.window, int(self.shard_rows.max()))
        groups, ranks = max(round(self._total / rows), 1), len(self.shares)
        cuts = np.array([share.start for share in self.shares], np.int64)
        if groups <= ranks:
            cuts = cuts[np.arange(groups) * ranks // groups]
        else:
            per_rank, windows = round(groups / ranks), -(-(self._total // ranks) // self.window)
            cuts = cuts[:, None] + np.arange(per_rank) * windows // per_rank * self.window
        return np.union1d(cuts.clip(max=self._total), [self._total])

    def _shuffle_blocks(self, positions: np.ndarray, window: int) -> np.ndarray:
        """Permute the whole blocks of each group. The group is also rotated, so that each epoch has other blocks."""
        group = np.searchsorted(self._cuts, positions, "right") - 1
        start, rows, block_rows = self._cuts[group], np.diff(self._cuts)[group], max(window // _BLOCKS_IN_WINDOW, 1)
        block, offset = np.divmod(positions - start, block_rows)
        blocks = rows // block_rows
        whole = block < blocks
        block[whole] = permute(block[whole], blocks[whole], self._key("blocks") + start[whole])
        places: np.ndarray = start + (block * block_rows + offset + self._key("rotation")) % rows
        return places


def permute(values: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray | int) -> np.ndarray:
    """Map each value through the permutation of `range(size)` that its key selects. It must be below its size."""
    return _feistel(*(np.array(np.broadcast_to(part, values.shape), np.int64) for part in (values, sizes, keys)))


@kernel
def mix(value: np.uint64) -> np.uint64:
    """The finalizer of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def _feistel(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A Feistel network over the next power of four, with cycle walking to bring each value back in range."""
    size, half_bits = -1, np.uint64(0)
    for i in range(len(values)):
        if sizes[i] != size:
            size, half_bits = sizes[i], np.uint64(3)  # Narrower halves give visibly uneven permutations.
            while 1 << (2 * np.int64(half_bits)) < size:
                half_bits += np.uint64(1)
        mask, key, value = (np.uint64(1) << half_bits) - np.uint64(1), mix(np.uint64(keys[i])), np.uint64(values[i])
        while True:
            left, right = value >> half_bits, value & mask
            for stage in range(6):
                left, right = right, left ^ (mix(key + (np.uint64(stage) << np.uint64(32)) + right) & mask)
            value = left << half_bits | right
            if value < np.uint64(size):
                break
        values[i] = value
    return values
