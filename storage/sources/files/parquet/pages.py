"""The pages of one Parquet column chunk, checked and decompressed several at a time."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .....quantization.kernels.jit import address_of, brief_kernel, i64, kernel

MAX_VALUES = 2**26
"""Of a page or a batch."""
# A page is a row of int64. Its stored bytes run from START to STOP, and those from BODY on may be compressed. Once
# read, the body is the SIZE bytes at ADDRESS. In version 2 the levels lie before it, at the addresses REPETITION and
# DEFINITION, up to LEVELS_END. Otherwise those three are 0.
START, BODY, STOP, SIZE, COMPRESSED, CHECKSUM, ADDRESS, COUNT, ENCODING, REPETITION, DEFINITION, LEVELS_END = range(12)
DICTIONARY = -1
"""The ENCODING of the page that holds the dictionary."""
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8

_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip"}
_HEADER_BYTES, _MAX_PAGE_BYTES = 1024, 2**26
_PAGES_AT_ONCE, _BYTES_AT_ONCE = 64, 2**20  # More would leave the processor's cache before they are decoded.
_LONG_HEADER_BYTES = 2**15  # With the statistics of long values.
_FIELDS = 9


class UnsupportedChunkError(Exception):
    """The page reader cannot decode this column chunk. pyarrow then reads it, or reports that it is corrupt."""


class Chunk(NamedTuple):
    """A leaf column's part of a row group, as the footer describes it."""

    start: int
    end: int
    codec: str | None
    physical_type: str
    values: int
    repeated: int
    defined: int
    """These two are the highest repetition and definition level."""


def find_chunks(reader: pq.ParquetFile, group: int, leaves: list[int]) -> list[Chunk]:
    """The chunks of these leaf columns in a row group. Raises `UnsupportedChunkError` for an unknown compression."""
    metadata, schema, chunks = reader.metadata.row_group(group), reader.schema, []
    for leaf, byte_range in zip(leaves, chunk_ranges(reader, group, leaves), strict=True):
        entry, column = metadata.column(leaf), schema.column(leaf)
        if entry.compression not in _CODECS:
            raise UnsupportedChunkError
        levels = column.max_repetition_level, column.max_definition_level
        chunks.append(Chunk(*byte_range, _CODECS[entry.compression], column.physical_type, entry.num_values, *levels))
    return chunks


def chunk_ranges(reader: pq.ParquetFile, group: int, leaves: list[int]) -> list[tuple[int, int]]:
    """Where each of these leaf columns' chunks starts and ends. Raises `UnsupportedChunkError` for a damaged footer."""
    if not leaves:  # pyarrow would divide by the batch size below, which ends the process.
        return []
    # Where a column's footer entry is damaged, `metadata.column` aborts the process. Reading no rows raises instead.
    try:
        next(reader.reader.iter_batches(0, [group], leaves, use_threads=False), None)
    except pa.ArrowInvalid as error:
        raise UnsupportedChunkError from error
    ranges = []
    for entry in map(reader.metadata.row_group(group).column, leaves):
        start = min(entry.dictionary_page_offset or entry.data_page_offset, entry.data_page_offset)
        if min(start, entry.total_compressed_size) < 0:
            raise UnsupportedChunkError
        ranges.append((start, start + entry.total_compressed_size))
    return ranges


def page_header(file: pa.NativeFile, start: int, end: int) -> tuple[int, list[int], list[int]]:
    """Where the header at `start` ends, and its fields and its inner struct's, as `_parse_header` gives them."""
    data = np.frombuffer(file.read_at(max(min(_LONG_HEADER_BYTES, end - start), 0), start), np.uint8)
    length = _parse_header(data, fields := np.empty((2, _FIELDS), np.int64))
    if not length or fields[0, 2:4].min() < 0:
        raise UnsupportedChunkError
    return start + length, fields[0].tolist(), fields[1].tolist()


class PageReader:
    """Gives a column chunk's pages in order. Each read from the file is of at least `window_bytes`."""

    def __init__(self, file: pa.NativeFile, chunk: Chunk, window_bytes: int) -> None:
        self._file, self._chunk, self._window_bytes = file, chunk, window_bytes
        self._codec: Any = chunk.codec and pa.Codec(chunk.codec)
        self._position, self._window = chunk.start, np.frombuffer(b"", np.uint8)
        self._next_bytes, self._next_values = 0, MAX_VALUES

    def take(self, values: int) -> tuple[np.ndarray, list[Any]]:
        """The dictionary, or data pages of which all but the last have under `values` values together.

        Also returns each page's body, and last the stored bytes. The addresses hold while those are kept.
        """
        try:
            pages, stored = self._next_pages(values)
            bodies = []
            for start, body, stop, size, compressed, checksum in pages[:, :ADDRESS].tolist():
                if checksum >= 0 and checksum != zlib.crc32(stored[start:stop].data):
                    raise UnsupportedChunkError
                bodies.append(
                    pa.py_buffer(self._decompress(stored[body:stop], size) if compressed else stored[body:stop])
                )
        except (OSError, pa.ArrowException) as error:
            raise UnsupportedChunkError from error
        pages[:, ADDRESS] = [body.address for body in bodies]
        return pages, [*bodies, stored]

    def _decompress(self, data: np.ndarray, size: int) -> Any:
        """Given too short a stream, `Codec.decompress` raises for zstd, but otherwise leaves the rest unwritten."""
        if self._chunk.codec != "gzip":
            # Arrow's pool spares a large page its page faults, but gives up the GIL once more.
            return self._codec.decompress(data, size, asbytes=size < 2**17)
        decompressed = pa.CompressedInputStream(pa.BufferReader(pa.py_buffer(data)), "gzip").read_buffer(size + 1)
        if decompressed.size != size:
            raise UnsupportedChunkError
        return decompressed

    def _next_pages(self, values: int) -> tuple[np.ndarray, np.ndarray]:
        chunk, pages, count = self._chunk, np.empty((_PAGES_AT_ONCE, LEVELS_END + 1), np.int64), 0
        chunk_traits = bool(chunk.codec), chunk.codec == "snappy", chunk.repeated, chunk.defined
        while not count:
            stored, left = self._window, chunk.end - self._position
            if not len(stored):  # The pages to come are probably like the next one.
                expected_pages = min(
                    -(-values // max(self._next_values, 1)), _BYTES_AT_ONCE // max(self._next_bytes, 1)
                )
                size = min(max(max(expected_pages, 1) * self._next_bytes + 2 * _HEADER_BYTES, self._window_bytes), left)
                stored = np.frombuffer(self._file.read_at(size, self._position), np.uint8)
                if len(stored) < max(size, self._next_bytes, 1):
                    raise UnsupportedChunkError
            count, used, self._next_bytes, self._next_values = _list_pages(stored, values, *chunk_traits, pages)
            if not (used or self._next_bytes):
                raise UnsupportedChunkError
            self._position += used
            has_page = 0 < self._next_bytes <= len(stored) - used
            self._window = stored[used:] if has_page else np.frombuffer(b"", np.uint8)
        return pages[:count], stored


@brief_kernel
def _list_pages(
    data: np.ndarray, values: int, has_codec: bool, snappy: bool, repeated: int, defined: int, pages: np.ndarray
) -> tuple[int, int, int, int]:
    """Describe the whole pages that `data` starts with, as many as `take` may give.

    Returns their number and their bytes, and the bytes and values of the next page: 0 if it is unsupported or unread.
    The indices into `header` and `inner` are the field numbers of Parquet's `PageHeader` and of its inner struct.
    """
    fields, count, at, decompressed = np.empty((2, _FIELDS), np.int64), 0, 0, 0
    header, inner = fields[0], fields[1]
    while True:
        length = _parse_header(data[at : at + _HEADER_BYTES], fields)
        start, stop, size = at + length, at + length + header[3], header[2]
        version_1, dictionary, version_2 = header[1] == 0, header[1] == 2, header[1] == 3
        if not length or inner[0] != (5 if version_1 else 7 if dictionary else 8 if version_2 else 0):
            break
        if not (0 <= header[3] <= _MAX_PAGE_BYTES and 0 <= size <= _MAX_PAGE_BYTES and 0 <= inner[1] <= MAX_VALUES):
            break
        if stop > len(data) or count == len(pages) or (count and (values <= 0 or decompressed >= _BYTES_AT_ONCE)):
            return count, at, stop - at, MAX_VALUES if dictionary else inner[1]
        body, compressed = (
            start + inner[6] + inner[5] if version_2 else start,
            has_codec and not (version_2 and not inner[7]),
        )
        size -= body - start
        if (version_2 and (min(inner[5], inner[6]) < 0 or not 0 <= inner[3] <= MAX_VALUES)) or body > stop or size < 0:
            break
        # An empty page holds at most the lengths of its levels and the width of its indices.
        if not inner[1] and header[2] > 1 + 4 * version_1 * ((repeated > 0) + (defined > 0)):
            break
        if version_1 and ((repeated and inner[4] != RLE) or (defined and inner[3] != RLE)):
            break
        if dictionary and (count or (inner[2] != PLAIN and inner[2] != PLAIN_DICTIONARY)):
            break
        # A Snappy stream starts with its decompressed size.
        if size != (stop - body if not compressed else varint(data[:stop], body)[0] if snappy else size):
            break
        at = stop
        if dictionary or inner[1]:
            page, levels = pages[count], address_of(data) + start if version_2 else 0
            page[START], page[BODY], page[STOP], page[SIZE] = start, body, stop, size
            page[COMPRESSED], page[CHECKSUM], page[COUNT] = compressed, header[4], inner[1]
            page[ENCODING] = DICTIONARY if dictionary else (inner[4] if version_2 else inner[2]) & 0xFFFFFFFF
            page[REPETITION], page[LEVELS_END] = levels, levels + body - start
            page[DEFINITION] = levels + inner[6] if version_2 else 0
            count, values, decompressed = count + 1, 0 if dictionary else values - inner[1], decompressed + size
    return count, at, 0, 0


@kernel
def varint(data: np.ndarray, at: int) -> tuple[int, int]:
    """The varint at `at` and where it ends. It is -1 if it is truncated or longer than 56 bits."""
    value = 0
    for k in range(min(8, len(data) - at)):
        value |= (i64(data[at + k]) & 127) << (7 * k)
        if data[at + k] < 128:
            return value, at + k + 1
    return -1, at


@kernel
def _parse_header(data: np.ndarray, fields: np.ndarray) -> int:
    """Parse a page header in Thrift's compact protocol, and return its length, or 0 if it is unsupported.

    `fields[0]` gets its fields by number, and `fields[1]` those of its one inner struct, with that one's number first.
    Integers are taken as unsigned 32-bit ones, and an absent field is -1. Statistics are skipped.
    """
    for number in range(_FIELDS):
        fields[0, number] = fields[1, number] = -1
    at = i64(0)
    depth = number = outer = 0  # `outer` is a stack of the enclosing structs' numbers, a byte each.
    while at < len(data):
        step, kind, at = i64(data[at]) >> 4, i64(data[at]) & 15, at + 1
        if step == kind == 0:
            if depth == 0:
                return at
            depth, number, outer = depth - 1, outer & 255, outer >> 8
            continue
        number += step
        if step == 0 or number > 255:
            break
        if kind == 12 and (depth == 1 or (depth == 0 and fields[1, 0] < 0)):
            fields[1, 0] = fields[1, 0] if depth else number
            depth, number, outer = depth + 1, 0, outer << 8 | number
            continue
        value = i64(kind == 1)
        if kind != 1 and kind != 2:
            value, at = varint(data, at)
            if value < 0 or (kind != 5 and not (depth == 2 and (kind == 6 or kind == 8))):
                break
            at += value if kind == 8 else 0
            value = ((value >> 1) ^ -(value & 1)) & 0xFFFFFFFF
        if depth < 2 and number < _FIELDS:
            fields[depth, number] = value
    return 0
