"""Chooses how a gather's missing pages are read: all requested at once, or by the kernel's readahead in a scan."""

import numpy as np

from .paging import PAGE, is_cold, request_pages, set_readahead
from .view import MappedShard, View

# A gather continues a scan if it starts within this many of its own lengths after the last. Workers take turns.
_SCAN_GAP = 16


class Readahead:
    """Follows the gathers of one table's packed rows. Threads may share it: a race costs only time."""

    def __init__(self, shard_starts: np.ndarray, row_size: int) -> None:
        self._starts, self._row_size = shard_starts, row_size
        self._scanned: dict[int, MappedShard] = {}
        """The shards whose readahead is on."""
        self._next_row = -1
        self._scanned_stop = 0

    def prepare(self, view: View, rows: np.ndarray, addresses: np.ndarray) -> None:
        """Call this just before reading the `rows` of `view`, which lie at `addresses`."""
        if self._scanned and len(rows) and rows[0] == self._next_row == rows[-1] + 1 - len(rows):
            # Sampling pages further on would break the kernel's sequence.
            self._next_row += len(rows)
            if self._next_row > self._scanned_stop:
                self._scan(view, int(rows[0]), int(rows[-1]))
        elif is_cold(addresses, self._row_size):
            self._prepare_cold(view, rows, addresses)

    def forget(self, index: int) -> None:
        """Let go of a shard, so that it can be unmapped."""
        self._scanned.pop(index, None)

    def _prepare_cold(self, view: View, rows: np.ndarray, addresses: np.ndarray) -> None:
        first, last, rows_per_page = int(rows.min()), int(rows.max()), max(PAGE // self._row_size, 1)
        is_dense = last - first < len(rows) * rows_per_page
        follows = 0 <= self._next_row <= first <= self._next_row + _SCAN_GAP * max(last - first + 1, rows_per_page)
        is_ahead = bool(self._scanned) and self._next_row <= first < self._scanned_stop
        self._next_row = last + 1 if is_dense else -1
        if is_dense and (follows or is_ahead):
            self._scan(view, first, last)
            return
        scanned, self._scanned = self._scanned, {}
        for shard in list(scanned.values()):
            set_readahead(shard.memory, False)
        request_pages(addresses, self._row_size)

    def _scan(self, view: View, first_row: int, last_row: int) -> None:
        after_first, after_last = np.searchsorted(self._starts, [first_row, last_row], "right").tolist()
        for index in range(after_first - 1, after_last):
            if shard := view.shards.get(index):
                set_readahead(shard.memory, True)
                self._scanned[index] = shard
        self._scanned_stop = int(self._starts[min(after_last, len(self._starts) - 1)])
