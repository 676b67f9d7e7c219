"""Finds the parts of a mapped Arrow file that a read needs, and requests their pages together."""

import contextlib
import struct
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from ..base.columns import is_bytes, is_text
from .paging import request_pages

_TRAILER_BYTES = 10  # The footer's length, and "ARROW1".
_RECORD_BATCHES_FIELD = 3
_BLOCK = np.dtype([("offset", "<i8"), ("header_bytes", "<i4"), ("padding", "<i4"), ("body_bytes", "<i8")])


def request_headers(memory: pa.Buffer) -> None:
    """Request the header of every record batch. Arrow reads them one by one, and does not tell where they are."""
    with contextlib.suppress(struct.error, ValueError):  # Arrow reports a damaged footer when it opens the file.
        blocks = _footer_blocks(memory)
        if len(blocks) > 1:
            starts = blocks["offset"].clip(0, memory.size)
            request_pages(memory.address + starts, blocks["header_bytes"].clip(0, memory.size - starts))


def _footer_blocks(memory: pa.Buffer) -> np.ndarray:
    """`recordBatches` of the `Footer` flatbuffer, which Arrow's File.fbs defines."""

    def number(code: str, position: int) -> int:
        return int(struct.unpack_from(f"<{code}", memory, position)[0])

    footer = memory.size - _TRAILER_BYTES - number("i", memory.size - _TRAILER_BYTES)
    table = footer + number("I", footer)
    vtable = table - number("i", table)
    field = table + number("H", vtable + 4 + 2 * _RECORD_BATCHES_FIELD)
    vector = field + number("I", field)
    return np.frombuffer(memory, _BLOCK, number("I", vector), vector + 4)


def request_values(parts: list[tuple[pa.Array, np.ndarray]]) -> None:
    """Request the values at some positions of validated arrays. All offsets are requested before any is read."""
    for level in zip_longest(*(_ranges(array, positions, positions + 1) for array, positions in parts)):
        starts, stops = np.concatenate([ranges for ranges in level if ranges is not None], axis=1)
        request_pages(starts, stops - starts)


def _ranges(array: pa.Array, starts: np.ndarray, stops: np.ndarray) -> Iterator[np.ndarray]:
    """The address ranges `[2, n]` of the slices `starts:stops`, buffer by buffer."""
    kind, buffers = array.type, array.buffers()
    slices = array.offset + np.stack([starts, stops])
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if array.null_count and buffers[0] is not None:
        yield _bit_ranges(buffers[0], slices, 1)
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        yield _bit_ranges(buffers[1], slices, kind.bit_width)
    elif pa.types.is_fixed_size_list(kind):
        yield from _ranges(array.values, *(slices * kind.list_size))
    elif is_list or (kind.num_buffers == 3 and (is_text(kind) or is_bytes(kind))):
        is_large = pa.types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
        offset_type = np.dtype(np.int64 if is_large else np.int32)
        yield _bit_ranges(buffers[1], slices + np.array([[0], [1]]), 8 * offset_type.itemsize)
        items = np.frombuffer(buffers[1], offset_type, array.offset + len(array) + 1)[slices].astype(np.int64)
        if is_list and len(array.values):
            yield from _ranges(array.values, *items)
        elif not is_list and buffers[2] is not None:
            yield buffers[2].address + items
    else:  # Rarer types are read whole.
        yield from (np.array([[part.address], [part.address + part.size]]) for part in buffers if part is not None)


def _bit_ranges(buffer: pa.Buffer, slices: np.ndarray, bits: int) -> np.ndarray:
    return buffer.address + (slices * bits + np.array([[0], [7]])) // 8
