"""A dataset's chosen rows, with the store that reads them."""

import os
import weakref
from collections.abc import Generator

import numpy as np

from ...storage import RowStore
from ...storage.access.mapping import is_mapped_in_place, mapped_bytes
from ...storage.access.partial_store import PartialStore, PartialStreamedStore, with_shards
from ...storage.access.streamed_store import StreamedStore, remove_idle_copies
from ...storage.filesystems import files
from ...storage.output.folder import OutputTable
from ..order import EpochOrder
from .selection import Selection


class RowSource:
    """The rows of `selection`, or all of the table's if that is None. The store has only the shards that hold them.

    Attributes:
        shard_rows: The chosen rows of each of the store's shards.
        digest: For a selection, a hash of each run's chosen rows. Other runs and the shards' format do not change it.
    """

    def __init__(self, table: OutputTable, selection: Selection | None, streams: bool, shuffle: bool) -> None:
        self.selection, self.store = selection, _open_store(table, selection, streams)
        if selection is None:
            self.shard_rows, self.digest = np.array([shard.rows for shard in self.store.shards], np.int64), None
        else:
            self.shard_rows, self.digest = selection.shard_rows, _digest(table, selection)
        self._ordered(shuffle)  # Any sorting is done once, here, and not in each worker.
        if isinstance(self.store, StreamedStore) and not is_mapped_in_place(table):
            weakref.finalize(self, _remove_copies, self.store, os.getpid())

    def _ordered(self, shuffle: bool) -> Selection | None:
        """A stream shuffles shard by shard, so it needs each shard's rows together."""
        if self.selection is not None and shuffle and isinstance(self.store, StreamedStore):
            return self.selection.sorted()
        return self.selection

    def bytes_per(self, rows: int) -> int:
        """The size of the mapped shards, divided among `rows`."""
        total = sum(mapped_bytes(self.store.table, shard) for shard in self.store.shards)
        return max(total // max(rows, 1), 1)

    def fetches(self, order: EpochOrder, steps: range, batch_size: int, span: int) -> Generator[np.ndarray, None, None]:
        """The store's row numbers for `steps`, up to `span` steps of the epoch at a time, with their shards ready."""
        store, selection = self.store, self._ordered(order.shuffle)
        window = order.window and order.window // batch_size
        is_scattered = selection is not None and not selection.is_ascending
        try:
            while steps:
                stop = min(steps.start - steps.start % span + span, steps.stop)
                if window:
                    stop = min(stop, steps.start - steps.start % window + window)
                fetched = np.arange(steps.start, stop, steps.step)
                positions = (fetched[:, None] * batch_size + np.arange(min(batch_size, order.share.rows))).reshape(-1)
                rows = order.rows(positions[positions < order.share.rows])
                rows = rows if selection is None else selection.rows(rows)
                if isinstance(store, StreamedStore):
                    group = range(len(store.shards)) if is_scattered else order.group(steps.start * batch_size)
                    store.advance(rows, group)
                yield rows
                steps = steps[len(fetched) :]
        finally:
            if isinstance(store, StreamedStore):
                store.release()


def _open_store(table: OutputTable, selection: Selection | None, streams: bool) -> RowStore:
    if selection is None:
        return (StreamedStore if streams else RowStore)(table.output, table.name)
    return (PartialStreamedStore if streams else PartialStore)(with_shards(table, selection.shards))


def _digest(table: OutputTable, selection: Selection) -> str:
    places = {shard.path: (run.name, index) for run in table.entry.runs for index, shard in enumerate(run.shards)}
    return files.checksum(repr([selection.digest, *(places[shard.path] for shard in selection.shards)]).encode())


def _remove_copies(store: StreamedStore, owner_pid: int) -> None:
    """A forked worker leaves the copies to the others."""
    if os.getpid() == owner_pid:
        store.release()
        remove_idle_copies(store.table.output.folder)
