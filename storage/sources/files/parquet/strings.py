"""The page reader for long strings and bytes. It decompresses a page a little at a time.

pyarrow writes 1,024 values to a page whatever their length, and reading such a page takes it twice the page's size.
Anything unexpected raises `UnsupportedChunkError`, and pyarrow reads the rest.
"""

import io
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....base.columns import is_bytes, is_text, plain_type
from .pages import (
    MAX_VALUES,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    Chunk,
    UnsupportedChunkError,
    find_chunks,
    page_header,
)
from .runs import look_up
from .snappy import SnappyStream

_READ_BYTES = 2**20
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3


def read_strings(
    file: pa.NativeFile, reader: pq.ParquetFile, group: int, name: str, leaf: int, batch_rows: int, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """A row group's column, in batches that end at `batch_rows` rows or once they have `batch_bytes`."""
    (chunk,), kind = find_chunks(reader, group, [leaf]), plain_type(reader.schema_arrow.field(name).type)
    if chunk.repeated or chunk.defined > 1 or not (is_text(kind) or is_bytes(kind)):
        raise UnsupportedChunkError
    values, size, done = list[bytes | None](), 0, 0
    try:
        for value in _values(file, chunk):
            values.append(value)
            size, done = size + len(value or b""), done + 1
            if len(values) == batch_rows or size >= batch_bytes or done == chunk.values:
                array = pa.array(values, pa.large_binary()).view(
                    pa.large_string() if is_text(kind) else pa.large_binary()
                )
                values, size = [], 0
                yield pa.record_batch({name: array.cast(kind)})
    except (OSError, pa.ArrowException) as error:
        raise UnsupportedChunkError from error


class _Body:
    """The `size` decompressed bytes of a page, whose stored bytes run from `start` to `stop`."""

    def __init__(self, file: pa.NativeFile, start: int, stop: int, codec: str | None, size: int) -> None:
        stream: Any = file.get_stream(start, stop - start)
        if codec == "snappy":
            stream = io.BufferedReader(SnappyStream(stream), _READ_BYTES)
        else:
            stream = pa.input_stream(stream, codec, _READ_BYTES)
        self._stream, self.left = stream, size

    def take(self, size: int) -> bytes:
        """Exactly `size` bytes."""
        if not 0 <= size <= self.left or len(data := self._stream.read(size)) != size:
            raise UnsupportedChunkError
        self.left -= size
        return bytes(data)

    def value(self) -> bytes:
        """The bytes that follow their length."""
        return self.take(int.from_bytes(self.take(4), "little"))


def _values(file: pa.NativeFile, chunk: Chunk) -> Iterator[bytes | None]:
    position, left, offsets = chunk.start, chunk.values, [0]
    with tempfile.TemporaryFile() as dictionary:  # It is as large as a page, and is read in any order.
        while left:
            start, header, inner = page_header(file, position, chunk.end)
            position, size, count = start + header[3], header[2], inner[1]
            if position > chunk.end or not 0 <= count <= min(left, MAX_VALUES):
                raise UnsupportedChunkError
            if header[4] >= 0 and header[4] != _checksum(file, start, position):
                raise UnsupportedChunkError
            if header[1] == _DICTIONARY_PAGE and inner[2] in (PLAIN, PLAIN_DICTIONARY) and offsets == [0]:
                body = _Body(file, start, position, chunk.codec, size)
                for _ in range(count):
                    offsets.append(offsets[-1] + dictionary.write(body.value()))
                dictionary.flush()
                continue
            if header[1] == _DATA_PAGE and (inner[3] == RLE or not chunk.defined):
                body, encoding = _Body(file, start, position, chunk.codec, size), inner[2]
                levels = body.value() if chunk.defined else b""
            elif header[1] == _DATA_PAGE_V2 and inner[6] == 0 and 0 <= inner[5] <= min(header[3], size):
                levels, encoding = file.read_at(inner[5], start), inner[4]
                body = _Body(file, start + inner[5], position, chunk.codec if inner[7] else None, size - inner[5])
            else:
                raise UnsupportedChunkError
            present = _decoded(levels, 1, 2, count) if chunk.defined else np.ones(count, np.int64)
            stored = _page_values(body, encoding, int(present.sum()), dictionary, offsets)
            yield from (next(stored) if is_present else None for is_present in present.tolist())
            if body.left and present.any():
                raise UnsupportedChunkError
            left -= count


def _page_values(body: _Body, encoding: int, count: int, dictionary: IO[bytes], offsets: list[int]) -> Iterator[bytes]:
    if encoding == PLAIN:
        for _ in range(count):
            yield body.value()
    elif encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY):
        bits = body.take(1)[0]
        for index in _decoded(body.take(body.left), bits, len(offsets) - 1, count).tolist():
            yield os.pread(dictionary.fileno(), offsets[index + 1] - offsets[index], offsets[index])
    else:
        raise UnsupportedChunkError


def _decoded(runs: bytes, bits: int, limit: int, count: int) -> np.ndarray:
    """`count` levels or indices, each below `limit`."""
    out = np.empty(count, np.int64)
    if bits > 32 or not look_up(np.frombuffer(runs, np.uint8), bits, np.arange(limit), out):
        raise UnsupportedChunkError
    return out


def _checksum(file: pa.NativeFile, start: int, stop: int) -> int:
    crc = 0
    for at in range(start, stop, _READ_BYTES):
        crc = zlib.crc32(file.read_at(min(_READ_BYTES, stop - at), at), crc)
    return crc
