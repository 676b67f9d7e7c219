"""The data pages of one Parquet column chunk of floats, checked and decompressed."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip"}
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_HEADER_BYTES, _MAX_PAGE_BYTES = 1024, 2**26


class UnusualError(Exception):
    """The column chunk is not of the plain kind read here. Whether it is valid is for pyarrow to say."""


class Page(NamedTuple):
    """The parts are read-only uint8. A dictionary page has no levels."""

    size: int
    encoding: int
    values: np.ndarray
    repetition: np.ndarray | None = None
    definition: np.ndarray | None = None


def _varint(data: Iterator[int]) -> int:
    value = 0
    for shift, byte in zip(range(0, 64, 7), data, strict=False):
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise UnusualError


def _zigzag(data: Iterator[int]) -> int:
    value = _varint(data)
    return (value >> 1) ^ -(value & 1)


def _struct(data: Iterator[int], depth: int = 0) -> dict[int, Any]:
    """The fields of a page header by number, in Thrift's compact protocol. Binary ones are skipped."""
    fields: dict[int, Any] = {}
    number = 0
    for byte in data:
        if not byte:
            return fields
        number, kind = number + (byte >> 4) if byte >> 4 else _zigzag(data), byte & 15
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _zigzag(data)
        elif kind == 8:
            for _ in zip(range(min(_varint(data), _HEADER_BYTES)), data, strict=False):
                pass
        elif kind == 12 and depth < 2:
            fields[number] = _struct(data, depth + 1)
        else:
            break
    raise UnusualError


def _bytes(buffer: Any) -> np.ndarray:
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)


def _prefixed(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split off a part that starts with its length."""
    end = 4 + int.from_bytes(data[:4].tobytes(), "little")
    return data[4:end], data[end:]


def _page(header: dict[int, Any], stored: np.ndarray, codec: str | None) -> Page:
    def expanded(data: np.ndarray, size: int) -> np.ndarray:
        if not 0 <= size <= _MAX_PAGE_BYTES or (not codec and size != len(data)):
            raise UnusualError
        if codec == "snappy" and _varint(iter(data[:5].tolist())) != size:
            raise UnusualError  # pyarrow would leave the rest of the buffer unwritten.
        return _bytes(pa.decompress(data, size, codec)) if codec else data

    if 4 in header and header[4] & 0xFFFFFFFF != zlib.crc32(stored.data):
        raise UnusualError
    if header[1] == _DICTIONARY:
        return Page(header[7][1], header[7][2], expanded(stored, header[2]))
    if header[1] == _DATA and header[5][3] == header[5][4] == RLE:
        repetition, rest = _prefixed(expanded(stored, header[2]))
        definition, values = _prefixed(rest)
        return Page(header[5][1], header[5][2], values, repetition, definition)
    if header[1] == _DATA_V2 and min(header[8][5], header[8][6]) >= 0:
        middle, end = header[8][6], header[8][6] + header[8][5]
        values = expanded(stored[end:], header[2] - end) if header[8].get(7, True) else stored[end:]
        return Page(header[8][1], header[8][4], values, stored[:middle], stored[middle:end])
    raise UnusualError


def read_pages(file: pa.NativeFile, chunk: Any, window_bytes: int) -> Iterator[Page]:
    """`chunk` is the footer's entry for a list column with a compression in `CODECS`."""
    position = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    end, window = position + chunk.total_compressed_size, _bytes(b"")

    def at_least(size: int) -> np.ndarray:
        if len(window) >= min(size, end - position):
            return window
        length = min(max(size, window_bytes), end - position)
        return _bytes(file.get_stream(position, length).read_buffer(length))

    while position < end:
        try:
            window = at_least(_HEADER_BYTES)
            head = window[:_HEADER_BYTES].tobytes()
            unread = iter(head)
            header = _struct(unread)
            start = len(head) - unread.__length_hint__()  # type: ignore[attr-defined]
            stop = start + header[3]
            if not 0 <= header[3] <= _MAX_PAGE_BYTES or len(window := at_least(stop)) < stop:
                raise UnusualError
            page = _page(header, window[start:stop], CODECS[chunk.compression])
        except (KeyError, TypeError, OSError, pa.ArrowException) as error:
            raise UnusualError from error
        position, window = position + stop, window[stop:]
        yield page
