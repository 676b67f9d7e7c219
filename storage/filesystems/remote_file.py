"""Random access to an object through ranged requests."""

import io
import os
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import pyarrow as pa

from .files import FileStat

Fetch = Callable[[int, int], bytes]
"""Requests an object's bytes from a start to a stop."""

_MIN_READ_AHEAD, _MAX_READ_AHEAD = 2**16, 2**24
_BLOCK_BYTES, _BLOCKS_AHEAD = 2**22, 8
# Downloading a gap this small takes far less time than another request.
_MAX_GAP = 2**18


class RemoteFile(pa.PythonFile):
    """One version of an object, as a seekable file."""

    _reader: "_RangeReader"

    @classmethod
    def of(cls, file: FileStat, fetch: Fetch) -> "RemoteFile":
        """Open the object that `fetch` reads."""
        remote = cls(reader := _RangeReader(file, fetch), "r")
        remote._reader = reader
        return remote

    @contextmanager
    def prefetching(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Within the block, serve these byte ranges from a few large, concurrent requests, in any order of reads."""
        reader = self._reader
        within_file = ((start, min(stop, reader.file.size)) for start, stop in ranges)
        with tempfile.TemporaryFile() as spool:
            pool = ThreadPoolExecutor(_BLOCKS_AHEAD)
            try:
                reader.prefetcher = _Prefetcher(_blocks(within_file), reader.fetch, pool, spool.fileno())
                yield
            finally:
                reader.prefetcher = None
                pool.shutdown(cancel_futures=True)


def _blocks(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge ranges that lie close together, and cut the result into ascending blocks of one request each."""
    merged: list[list[int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + _MAX_GAP:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return [(at, min(at + _BLOCK_BYTES, stop)) for start, stop in merged for at in range(start, stop, _BLOCK_BYTES)]


class _Prefetcher:
    """Downloads each block once, when it or one shortly before it is first read.

    The blocks go to a temporary file, since a reader of many columns has all of them open at once.
    """

    def __init__(self, blocks: list[tuple[int, int]], fetch: Fetch, pool: ThreadPoolExecutor, descriptor: int) -> None:
        self._blocks, self._fetch, self._pool, self._descriptor = blocks, fetch, pool, descriptor
        self._starts = [start for start, _ in blocks]
        self._offsets = list(accumulate((stop - start for start, stop in blocks), initial=0))
        self._downloads: dict[int, Future[None]] = {}

    def read(self, start: int, stop: int) -> bytes | None:
        """The bytes from `start` to `stop`, or None if the blocks do not cover them."""
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1) - 1
        if first < 0 or stop > self._blocks[last][1]:
            return None
        if self._starts[last] - self._starts[first] != self._offsets[last] - self._offsets[first]:
            return None  # A gap lies between them.
        for index in range(first, min(last + _BLOCKS_AHEAD, len(self._blocks))):
            if index not in self._downloads:
                self._downloads[index] = self._pool.submit(self._download, index)
        for index in range(first, last + 1):
            self._downloads[index].result()
        return os.pread(self._descriptor, stop - start, self._offsets[first] + start - self._starts[first])

    def _download(self, index: int) -> None:
        (start, stop), offset = self._blocks[index], self._offsets[index]
        data = memoryview(self._fetch(start, stop))
        if len(data) != stop - start:  # The rest would read as zeros.
            raise OSError(f"the store sent {len(data):,} bytes for a range of {stop - start:,}")
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written


class _RangeReader(io.RawIOBase):
    """A seekable file over ranged requests. The read-ahead doubles for as long as reads are sequential."""

    def __init__(self, file: FileStat, fetch: Fetch) -> None:
        self.file, self.fetch = file, fetch
        self.prefetcher: _Prefetcher | None = None
        self._position = self._start = 0
        self._buffer, self._read_ahead = b"", _MIN_READ_AHEAD

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError(f"{self.file.path} has no byte {position}")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        first, end = self._position, self._start + len(self._buffer)
        stop = self.file.size if size < 0 else min(first + size, self.file.size)
        if first >= stop:
            return b""
        if self.prefetcher and (data := self.prefetcher.read(first, stop)) is not None:
            self._position = stop
            return data
        if first < self._start or stop > end:
            sequential = self._start <= first <= end
            kept = self._buffer[first - self._start :] if sequential else b""
            self._read_ahead = min(2 * self._read_ahead, _MAX_READ_AHEAD) if sequential else _MIN_READ_AHEAD
            last = min(max(stop, first + self._read_ahead), self.file.size)
            self._start, self._buffer = first, kept + self.fetch(first + len(kept), last)
        self._position = stop
        return self._buffer[first - self._start : stop - self._start]
