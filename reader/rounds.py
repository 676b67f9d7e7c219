"""The first release's order of a shuffled stream. It is used only to finish an epoch whose state that release saved."""

import math
from functools import cached_property

import numpy as np

from .order import EpochOrder, permute

_SHARDS_IN_WINDOW, _MAX_ROUNDS = 32, 8


class RoundsOrder(EpochOrder):
    """An epoch is a few rounds, each of which takes a random part of every shard, one shard after another."""

    def _stream_rows(self, positions: np.ndarray) -> np.ndarray:
        starts, shards, firsts = self._parts
        part = np.searchsorted(starts, positions, "right") - 1
        shard = shards[part]
        keys = self._key("rows") + np.cumsum(self.shard_rows > 0)[shard] - 1
        inside = permute(positions - starts[part] + firsts[part], self.shard_rows[shard], keys)
        rows: np.ndarray = (np.cumsum(self.shard_rows) - self.shard_rows)[shard] + inside
        return rows

    def group(self, position: int) -> list[int]:
        """The shards of the window that holds `position`."""
        assert self.window is not None
        start = (self.share.start + position - position % self.window) % self._total
        starts, shards, _ = self._parts
        first, stop = np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, start + self.window)
        return list(np.unique(shards[first:stop]).tolist())

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each part's first position, its shard, and its first place in that shard's own shuffle."""
        assert self.window is not None
        filled = np.flatnonzero(self.shard_rows)
        count = len(filled)
        rounds = min(math.ceil(min(count, _SHARDS_IN_WINDOW) * self._total / (count * self.window)), _MAX_ROUNDS)
        turn, place = np.divmod(np.arange(rounds * count), count)
        shards = filled[permute(place, count, self._key("shards") + turn)]
        firsts = self.shard_rows[shards] * turn // rounds
        lengths = self.shard_rows[shards] * (turn + 1) // rounds - firsts
        return np.cumsum(lengths) - lengths, shards, firsts
