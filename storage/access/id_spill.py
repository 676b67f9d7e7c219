"""Spill files: the keys of a few shards' ids, partitioned by the region of the hash table that they belong in.

A file is a sequence of segments. Each is int64 words: a header, where each region's entries start, `[entries, 2]` keys
and rows, and for string ids where each row's string ends. The strings' bytes follow.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from ...quantization.kernels.jit import frozen, kernel
from .id_keys import Keys, is_string, keys_of
from .id_table import capacity_for, first_slot

# These three bound the memory of building an index of any size.
_SEGMENT_ROWS, _SEGMENT_STRING_BYTES = 2**20, 2**24
_REGION_SLOTS = 2**21
_HEADER = 6
_ROWS, _ENTRIES, _STRING_BYTES, _REPEATS, _REPEATED_ROW, _REPEATING_ROW = range(_HEADER)


@dataclass(frozen=True)
class TableLayout:
    """The shape of the hash table for the ids of `rows`, which are of the type `kind`."""

    rows: range
    kind: pa.DataType

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return capacity_for(len(self.rows))

    @property
    def region_slots(self) -> int:
        """The number of consecutive slots that are filled in memory at once."""
        return min(self.capacity, _REGION_SLOTS)

    @property
    def regions(self) -> int:
        """The number of regions."""
        return self.capacity // self.region_slots


class Segment:
    """Where a segment's parts lie in its file.

    Attributes:
        repeats: How many of its rows have an id that an earlier table has too.
        first_repeat: The first of those rows, preceded by the earlier one.
    """

    def __init__(self, file: BinaryIO, start: int, layout: TableLayout) -> None:
        header = read_words(file, start, _HEADER).tolist()
        self.rows, self.string_bytes, self.repeats = header[_ROWS], header[_STRING_BYTES], header[_REPEATS]
        self.first_repeat = header[_REPEATED_ROW], header[_REPEATING_ROW]
        self._bounds = start + 8 * _HEADER
        self._entries = self._bounds + 8 * (layout.regions + 1)
        self._ends = self._entries + 16 * header[_ENTRIES]
        self._data = self._ends + 8 * self.rows * is_string(layout.kind)
        self.stop = self._data + self.string_bytes

    def entries(self, file: BinaryIO, region: int) -> np.ndarray:
        """A region's keys and rows, in row order. A row is inverted (`~row`) if it counts among the `repeats`."""
        start, stop = read_words(file, self._bounds + 8 * region, 2).tolist()
        return read_words(file, self._entries + 16 * start, 2 * (stop - start)).reshape(-1, 2)

    def strings(self, file: BinaryIO) -> tuple[np.ndarray, bytes]:
        """Where each row's string ends, and the bytes of all."""
        return read_words(file, self._ends, self.rows), file.read(self.string_bytes)


def read_words(file: BinaryIO, position: int, count: int) -> np.ndarray:
    """Read-only int64 values from a byte position on."""
    file.seek(position)
    return np.frombuffer(file.read(8 * count), np.int64, count)


def read_segments(path: Path, layout: TableLayout) -> list[Segment]:
    """A spill file's segments. Raises `ValueError` if it is cut short."""
    segments, start, size = [], 0, path.stat().st_size
    with path.open("rb") as file:
        while start < size:
            segments.append(segment := Segment(file, start, layout))
            if not start < segment.stop <= size:
                raise ValueError(f"{path} is cut short")
            start = segment.stop
    return segments


def is_whole(path: Path, layout: TableLayout, rows: int) -> bool:
    """Whether a spill file is there, and has all its `rows`."""
    try:
        return bool(sum(segment.rows for segment in read_segments(path, layout)) == rows)
    except (ValueError, FileNotFoundError):
        return False


def write_spill(
    path: Path,
    batches: Iterable[pa.Array],
    first_row: int,
    layout: TableLayout,
    find_earlier: Callable[[Keys], np.ndarray],
) -> None:
    """Write the ids from the row `first_row` on. `find_earlier` gives an id's row in the earlier tables, or -1."""
    with path.open("wb") as file:
        for keys in _segment_keys(batches, layout.kind):
            earlier_rows = find_earlier(keys)
            repeats = np.flatnonzero(earlier_rows >= 0)
            first_repeat = [earlier_rows[repeats[0]], first_row + repeats[0]] if len(repeats) else [0, 0]
            slots, first = (layout.capacity, layout.region_slots), first_row - layout.rows.start
            bounds, entries = _partition(keys.keys, keys.valid, earlier_rows, first, *slots)
            header = np.array([len(keys.keys), len(entries), len(keys.data), len(repeats), *first_repeat], np.int64)
            file.writelines(part.data for part in (header, bounds, entries, keys.offsets[1:], keys.data))
            first_row += len(keys.keys)


def _segment_keys(batches: Iterable[pa.Array], kind: pa.DataType) -> Iterator[Keys]:
    parts: list[Keys] = []
    rows = string_bytes = 0
    for batch in batches:
        for start in range(0, len(batch), _SEGMENT_ROWS):
            parts.append(keys := _own_copy(keys_of(batch[start : start + _SEGMENT_ROWS], kind)))
            rows, string_bytes = rows + len(keys.keys), string_bytes + len(keys.data)
            if rows >= _SEGMENT_ROWS or string_bytes >= _SEGMENT_STRING_BYTES:
                yield _concatenate(parts)
                rows = string_bytes = 0
    if parts:
        yield _concatenate(parts)


def _own_copy(keys: Keys) -> Keys:
    """Keys that do not keep their shard mapped, and whose strings start at 0."""
    if not len(keys.offsets):
        return keys._replace(keys=keys.keys.copy())
    start, stop = keys.offsets[[0, -1]]
    return keys._replace(offsets=keys.offsets - start, data=keys.data[start:stop].copy())


def _concatenate(parts: list[Keys]) -> Keys:
    """Join and clear a list of copies."""
    keys, valid, offsets, data = zip(*parts, strict=True)
    parts.clear()
    starts = np.cumsum([0, *map(len, data)])
    ends = [part[1:] + start for part, start in zip(offsets, starts, strict=False)]
    joined_offsets = frozen(np.concatenate([offsets[0][:1], *ends]))
    return Keys(frozen(np.concatenate(keys)), np.concatenate(valid), joined_offsets, frozen(np.concatenate(data)))


@kernel
def _partition(
    keys: np.ndarray, valid: np.ndarray, earlier_rows: np.ndarray, first_row: int, capacity: int, region_slots: int
) -> tuple[np.ndarray, np.ndarray]:
    """A stable counting sort of the valid keys by region."""
    shift = 0
    while 1 << shift < region_slots:
        shift += 1
    bounds = np.zeros((capacity >> shift) + 1, np.int64)
    for i in range(len(keys)):
        bounds[(first_slot(keys[i], capacity) >> shift) + 1] += valid[i]
    bounds = np.cumsum(bounds)
    entries, following = np.empty((bounds[-1], 2), np.int64), bounds.copy()
    for i in range(len(keys)):
        if valid[i]:
            region, row = first_slot(keys[i], capacity) >> shift, first_row + i
            entries[following[region], 0] = keys[i]
            entries[following[region], 1] = ~row if earlier_rows[i] >= 0 else row
            following[region] += 1
    return bounds, entries
