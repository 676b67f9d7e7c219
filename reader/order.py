"""Which rows a rank reads at each step of an epoch. The order is computed on demand, with no array of all rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import xxhash

from ..quantization.kernels.jit import kernel

Remainder = Literal["pad", "drop", "exact"]

# A shuffle window should mix this many shards, as long as no shard is read more than `_MAX_ROUNDS` times an epoch.
_SHARDS_IN_WINDOW = 32
_MAX_ROUNDS = 8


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
    """Maps positions within a share to row numbers.

    With no `window`, a shuffle is one permutation of all rows. With one, each `window` consecutive positions stay
    within a few shards: the epoch is a few rounds, and each round visits every shard in turn for a random chunk of its
    rows. The window must be the same on every rank. With `whole_shards` there is one round.
    """

    shard_rows: np.ndarray
    share: Share
    shuffle: bool
    seed: int
    epoch: int
    window: int | None = None
    whole_shards: bool = False

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """The row number at each of the int64 `positions`."""
        total = int(self.shard_rows.sum())
        if not self.shuffle:
            return (self.share.start + positions) % total
        if self.window is None:
            return permute((self.share.start + positions) % total, total, self._key("rows"))
        first = positions - positions % self.window
        sizes = np.minimum(self.share.rows - first, self.window)
        shuffled = first + permute(positions - first, sizes, self._key("window") + self.share.start + first)
        return self._in_rounds((self.share.start + shuffled) % total)

    def _key(self, purpose: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.seed} {self.epoch} {purpose}".encode()) >> 2

    @cached_property
    def _chunks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each chunk's first position in the epoch, its shard, and its offset in that shard's permutation."""
        sizes, count = self.shard_rows, len(self.shard_rows)
        ideal_rounds = min(count, _SHARDS_IN_WINDOW) * int(sizes.sum()) / (count * (self.window or 1))
        rounds = 1 if self.whole_shards else min(math.ceil(ideal_rounds), _MAX_ROUNDS)
        round_index, slot = np.divmod(np.arange(rounds * count), count)
        shards = permute(slot, count, self._key("shards") + round_index)
        firsts = sizes[shards] * round_index // rounds
        lengths = sizes[shards] * (round_index + 1) // rounds - firsts
        return np.cumsum(lengths) - lengths, shards, firsts

    def _in_rounds(self, positions: np.ndarray) -> np.ndarray:
        starts, shards, firsts = self._chunks
        chunk = np.searchsorted(starts, positions, "right") - 1
        shard = shards[chunk]
        offset = permute(positions - starts[chunk] + firsts[chunk], self.shard_rows[shard], self._key("rows") + shard)
        return (np.cumsum(self.shard_rows) - self.shard_rows)[shard] + offset


def permute(values: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray | int) -> np.ndarray:
    """Map each value through the permutation of `range(size)` that its key selects. It must be below its size."""
    return _feistel(*(np.array(np.broadcast_to(part, values.shape), np.int64) for part in (values, sizes, keys)))


@kernel
def _mix(value: np.uint64) -> np.uint64:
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
        mask, key, value = (np.uint64(1) << half_bits) - np.uint64(1), _mix(np.uint64(keys[i])), np.uint64(values[i])
        while True:
            left, right = value >> half_bits, value & mask
            for stage in range(6):
                left, right = right, left ^ (_mix(key + (np.uint64(stage) << np.uint64(32)) + right) & mask)
            value = left << half_bits | right
            if value < np.uint64(size):
                break
        values[i] = value
    return values
