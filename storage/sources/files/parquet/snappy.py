"""A raw Snappy stream as a file. The library decompresses only whole streams, so it is cut into shorter ones.

Compressors work on independent blocks of 64 KiB. If a copy reaches across a cut all the same, the library refuses it.
"""

import io
from typing import Any

import numpy as np
import pyarrow as pa

from .....quantization.kernels.jit import i64, kernel
from .pages import UnsupportedChunkError, varint

_BLOCK_BYTES, _PART_BYTES = 2**16, 2**20


class SnappyStream(io.RawIOBase):
    """The decompressed bytes of `stored`. Raises `UnsupportedChunkError` or `OSError` if it cannot be cut."""

    def __init__(self, stored: pa.NativeFile) -> None:
        self._stored, self._ready = stored, memoryview(b"")
        self._pending = stored.read(_PART_BYTES)
        self._left, start = varint(np.frombuffer(self._pending, np.uint8), 0)
        self._pending = self._pending[start:]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._ready and self._left > 0:
            self._ready = memoryview(self._next_part())
        size = min(len(target), len(self._ready))
        target[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def _next_part(self) -> bytes:
        self._pending += self._stored.read(max(_PART_BYTES - len(self._pending), 0))
        used, size = _whole_blocks(np.frombuffer(self._pending, np.uint8), self._left)
        if not 0 < size <= self._left:
            raise UnsupportedChunkError
        # A stream starts with its size as a varint, which may be padded to five bytes.
        header = bytes([(size >> shift) & 127 | 128 for shift in (0, 7, 14, 21)] + [size >> 28])
        part, self._pending, self._left = header + self._pending[:used], self._pending[used:], self._left - size
        return pa.Codec("snappy").decompress(part, size, asbytes=True)


@kernel
def _whole_blocks(data: np.ndarray, left: int) -> tuple[int, int]:
    """The stored and decompressed size of the blocks that `data` starts with, up to a part's size or the end."""
    at = size = used = done = i64(0)
    while at < len(data) and done < _PART_BYTES:
        kind, length, at = i64(data[at]) & 3, i64(data[at]) >> 2, at + 1
        if kind == 0:  # A literal. From 60 on, the tag counts the bytes that hold its length.
            extra = max(length - 59, 0)
            if extra:
                length = 0
                for k in range(min(extra, len(data) - at)):
                    length |= i64(data[at + k]) << (8 * k)
            at, size = at + extra + length + 1, size + length + 1
        elif kind == 1:  # A copy, with an offset of 1, 2 or 4 bytes.
            at, size = at + 1, size + 4 + (length & 7)
        else:
            at, size = at + 2 * (kind - 1), size + length + 1
        if at <= len(data) and (size % _BLOCK_BYTES == 0 or size == left):
            used, done = at, size
    return used, done
