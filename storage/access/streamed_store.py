"""A store for readers that move through a table a few shards at a time."""

import os
import random
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .cache import STREAMED, cache_folders
from .eviction import cache_size, evict_idle_copies
from .mapping import is_mapped_in_place, mapped_bytes
from .rowstore import RowStore

_CONCURRENT_COPIES = 4
# Idle copies serve the workers that are a few steps behind, so even the smallest buffer keeps this much of them.
_MIN_IDLE_BYTES = 2**26


class StreamedStore(RowStore):
    """A `RowStore` whose copies of shards are shared by a machine's processes, and removed once all have moved on.

    If `FEATPACK_CACHE_SIZE` is set, that limit alone removes them.
    """

    _copies_subfolder = STREAMED

    def advance(self, rows: np.ndarray, group: Collection[int]) -> None:
        """Map the shards of valid int64 `rows`, and release those that are not among the shards `group`."""
        is_copied, shards = not is_mapped_in_place(self.table), self._map
        needed = np.flatnonzero(np.bincount(np.searchsorted(shards.starts, rows, "right") - 1)).tolist()
        if shards.release(keep={*group, *needed}) and is_copied:
            remove_idle_copies(self.table.output.folder, max(self._bytes_of(group), _MIN_IDLE_BYTES))
        if not is_copied:
            return
        if len(needed) > shards.max_mapped:
            if cache_size() is not None:
                warnings.warn(
                    f"FEATPACK_CACHE_SIZE is below the {self._bytes_of(group):,} bytes of shards that this stream "
                    "reads together, so it fetches them again and again. Raise it, or lower buffer_bytes.",
                    stacklevel=2,
                )
        elif missing := [index for index in needed if not shards.is_mapped(index)]:
            random.Random(os.getpid()).shuffle(missing)  # Workers would otherwise all wait for the same copies.
            pool = ThreadPoolExecutor(_CONCURRENT_COPIES)
            try:
                list(pool.map(shards.shard, missing))
            finally:
                pool.shutdown(cancel_futures=True)

    def release(self) -> None:
        """Unmap all shards. Their copies stay for the processes that have yet to read them."""
        self._map.release(keep=())

    def _bytes_of(self, group: Collection[int]) -> int:
        return sum(mapped_bytes(self.table, self.shards[index]) for index in group)


def remove_idle_copies(output: str, keep_bytes: int = 0) -> None:
    """Remove the copies that streams of an output have made and that no process has mapped, but for `keep_bytes`."""
    for folder in cache_folders(output):
        evict_idle_copies(folder / STREAMED, keep_bytes)
