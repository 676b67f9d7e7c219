"""Memory-maps a bounded number of shards, through copies in the cache where they are not local Arrow files."""

from collections import deque
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..base.batches import packed_matrix
from ..filesystems import files
from ..output.folder import OutputTable
from ..output.manifest import Shard
from ..output.shards import Stamp, shard_format
from .arrow_pages import request_headers
from .cache import cached_file, copy_name
from .download import download, on_local_disk
from .eviction import cache_size, evict_copies, mark_in_use
from .paging import map_whole, set_readahead
from .readahead import Readahead
from .view import MappedBatch, MappedShard, View

# A quarter of Linux's default limit of 65,530 mappings per process, which several stores may share.
MAX_MAPPED = 16_384


class ShardMap:
    """Maps shards as they are needed and keeps no descriptor open. Safe to share between threads."""

    def __init__(
        self, table: OutputTable, shards: list[Shard], max_mapped: int = MAX_MAPPED, subfolder: str = ""
    ) -> None:
        self._table, self._shards, self._subfolder = table, shards, subfolder
        self.max_mapped = min(max_mapped, copies_that_fit(table, shards))
        self.starts = np.cumsum([0, *(shard.rows for shard in shards)])
        self.view = self._view({})
        """Mapped shards for a gather to try first. It may lack those that were mapped last."""
        self._mapped: dict[int, MappedShard] = {}
        self._mapping_order: deque[int] = deque()
        self._misses = 0
        self.readahead = Readahead(self.starts, table.entry.bytes_per_row)

    def shard(self, index: int) -> MappedShard:
        """A shard, mapped if need be. Beyond `max_mapped`, the one that was mapped first is released."""
        if (mapped := self._mapped.get(index)) is None:
            self._mapped[index] = mapped = self._map(index)
            self._mapping_order.append(index)
            if len(self._mapping_order) > self.max_mapped:
                self._mapped.pop(released := self._mapping_order.popleft(), None)
                self.readahead.forget(released)
                if released in self.view.shards:
                    self.view = self._view({})
        return mapped

    def is_mapped(self, index: int) -> bool:
        """Whether `shard` would return at once."""
        return index in self._mapped

    def release(self, keep: Container[int]) -> bool:
        """Unmap all shards but those to `keep`, and tell whether there were any."""
        released = [index for index in list(self._mapped) if index not in keep]
        for index in released:
            self._mapped.pop(index, None)
            self.readahead.forget(index)
        if released:
            self._mapping_order, self.view = deque(self._mapped), self._view({})
        return bool(released)

    def groups(self, rows: np.ndarray) -> Iterator[tuple[View, np.ndarray | slice]]:
        """Split valid `rows` into as few groups as `max_mapped` allows. Yields each one's view and positions."""
        shard_of_row = np.searchsorted(self.starts, rows, "right") - 1
        needed = np.unique(shard_of_row).tolist()
        if len(needed) <= self.max_mapped:
            yield self._view_of(needed), slice(None)
            return
        for first in range(0, len(needed), self.max_mapped):
            group = needed[first : first + self.max_mapped]
            yield self._view_of(group), np.flatnonzero((shard_of_row >= group[0]) & (shard_of_row <= group[-1]))

    def _view_of(self, needed: list[int]) -> View:
        view = self.view
        if view.shards.keys() >= set(needed):
            return view
        shards = {index: self.shard(index) for index in needed}
        # Building a view of all mapped shards for each new one would be quadratic. So it waits until views of just
        # the needed shards have cost as much.
        self._misses += len(needed)
        if self._misses < len(self._mapped):
            return self._view(shards)
        # A racing thread's view may replace this one. Each is self-contained, so that costs only a later miss.
        self._misses, mapped = 0, self._mapped.copy()
        self.view = view = self._view(mapped)
        return view if mapped.keys() >= shards.keys() else self._view(shards)

    def _view(self, shards: dict[int, MappedShard]) -> View:
        return View(shards, int(self.starts[-1]), self._table.entry.bytes_per_row)

    def _map(self, index: int) -> MappedShard:
        shard, entry = self._shards[index], self._table.entry
        _, memory = _map_shard(self._table, shard, self._subfolder)
        batches = _read_headers(self._table, shard, memory)
        ends = self.starts[index] + np.cumsum([0, *map(len, batches)])
        addresses = [packed_matrix(batch, entry.packed_column).ctypes.data for batch in batches]
        mapped = [MappedBatch(self._table, shard, batch) for batch in batches]
        return MappedShard(memory, mapped, np.column_stack([ends[:-1], ends[1:], np.array(addresses, np.int64)]))


def map_file(table: OutputTable, shard: Shard, path: str) -> list[pa.RecordBatch]:
    """The non-empty batches of an Arrow file that should hold the shard's rows. Their contents are not checked."""
    return _sequential_batches(table, shard, map_whole(path))


def _sequential_batches(table: OutputTable, shard: Shard, memory: pa.Buffer) -> list[pa.RecordBatch]:
    batches = _read_headers(table, shard, memory)
    set_readahead(memory, True)
    return batches


def _read_headers(table: OutputTable, shard: Shard, memory: pa.Buffer) -> list[pa.RecordBatch]:
    """A mapped file's non-empty batches. It reads only their headers from disk, and leaves readahead off."""
    set_readahead(memory, False)
    request_headers(memory)
    return [batch for batch in table.read_open(shard, shard_format("arrow"), pa.BufferReader(memory)) if len(batch)]


def verified_batches(table: OutputTable, shard: Shard, columns: list[str], *, cache: bool) -> Iterator[pa.RecordBatch]:
    """Yield a shard's non-empty batches. Consume them all: a damaged file may raise `ShardError` only at the end.

    Build cached files from these, since a cached file outlives a repair of the shard. With `cache`, the download of a
    remote Arrow shard is kept for later reads.
    """
    remote = files.is_remote(table.output.folder)
    if table.entry.format == "parquet":  # Reading checks each page, and fetches only these columns.
        yield from filter(len, table.batches(shard, columns))
    elif table.entry.format != "arrow" or (remote and not cache):
        with on_local_disk(table, shard) as local:  # Reading a local TFRecord file checks all of it.
            yield from filter(len, local.batches(shard, columns))
    else:
        path, memory = _map_shard(table, shard)
        if remote and files.checksum(memory) != shard.checksum:
            path.unlink(missing_ok=True)
            _, memory = _map_shard(table, shard)
        yield from (table.checked(shard, batch.select(columns)) for batch in _sequential_batches(table, shard, memory))
        if not remote:
            table.check_checksum(shard)


def is_mapped_in_place(table: OutputTable) -> bool:
    """Whether the table's shards are local Arrow files, which need no copy."""
    return table.entry.format == "arrow" and not files.is_remote(table.output.folder)


def mapped_bytes(table: OutputTable, shard: Shard) -> int:
    """About the size of the Arrow file that is mapped for a shard. A compressed shard's copy is larger than it."""
    return max(shard.bytes, shard.rows * table.entry.bytes_per_row, shard.arrow_bytes or 0)


def copies_that_fit(table: OutputTable, shards: list[Shard]) -> int:
    """How many shards to keep mapped under the cache's size. A removed copy takes disk space until it is unmapped."""
    if is_mapped_in_place(table) or (size := cache_size()) is None:
        return len(shards)
    sizes = [mapped_bytes(table, shard) for shard in shards]
    return max(int(np.searchsorted(np.cumsum(sorted(sizes, reverse=True)), size, "right")), 1)


def _map_shard(table: OutputTable, shard: Shard, subfolder: str = "") -> tuple[Path, pa.Buffer]:
    """Map the shard if it is a local Arrow file, or else a verified copy in the cache. Returns its path too.

    A new copy goes to the cache's `subfolder`, unless the cache has a size.
    """
    if is_mapped_in_place(table):
        return (path := Path(table.locate(shard))), map_whole(str(path))
    name, size = copy_name(shard, table.entry.fit_id), cache_size()
    subfolder = subfolder if size is None else ""
    while True:
        path = cached_file(table.output.folder, name, partial(_copy, table, shard), is_arrow_file, subfolder)
        try:
            memory = map_whole(str(path), mark_in_use)
        except FileNotFoundError:  # Another process has just evicted it.
            continue
        if size is not None:
            evict_copies(path, size)
        return path, memory


def _copy(table: OutputTable, shard: Shard, path: Path) -> None:
    if table.entry.format == "arrow":
        download(table, shard, path)
        return
    stamp = Stamp(table.entry.fit_id, shard.tag)
    with on_local_disk(table, shard) as local:
        with path.open("wb") as sink, shard_format("arrow").writer(sink, table.entry.shard_schema, stamp) as writer:
            for batch in local.batches(shard):
                writer.write_batch(batch)
        local.check_checksum(shard)


def is_arrow_file(path: Path) -> bool:
    """Whether the file opens as Arrow IPC."""
    try:
        with pa.OSFile(str(path)) as file:
            pa.ipc.open_file(file)
    except (pa.ArrowException, OSError):
        return False
    return True
