"""Merges spill files into a hash table, one region of slots at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...quantization.kernels.jit import PREFETCH_ROWS, address_of, frozen, kernel, prefetch
from .id_keys import is_string
from .id_spill import Segment, TableLayout, read_segments, read_words
from .id_table import SLOT_BYTES, SLOTS_START, file_size, first_slot, header_of, same_string
from .paging import map_whole, set_readahead

Spills = dict[Path, list[Segment]]
_NO_ROW = 2**62
_COUNT, _REPEATED_ROW, _REPEATING_ROW = range(3)


def write_id_table(path: Path, spill_paths: list[Path], layout: TableLayout) -> None:
    """Write the table of the ids in these spill files, which are in row order."""
    spills = {spill: read_segments(spill, layout) for spill in spill_paths}
    with path.open("w+b") as file:
        offsets, data = np.zeros(0, np.int64), np.zeros(0, np.uint8)
        if strings := is_string(layout.kind):
            offsets, data = _write_strings(path, file, spills, layout)
        count, *in_table = _write_slots(file, spills, layout, frozen(offsets), frozen(data)).tolist()
        repeating = [segment for segments in spills.values() for segment in segments if segment.repeats]
        firsts = [segment.first_repeat for segment in repeating]
        if count:
            firsts.append((layout.rows.start + in_table[0], layout.rows.start + in_table[1]))
        count += sum(segment.repeats for segment in repeating)
        first_repeat = min(firsts, key=lambda rows: rows[1], default=(0, 0))
        file.seek(0)
        file.write(header_of(layout.rows, len(data) if strings else -1, count, first_repeat))


def _open_segments(spills: Spills) -> Iterator[tuple[BinaryIO, Segment]]:
    for path, segments in spills.items():
        with path.open("rb") as file:
            yield from ((file, segment) for segment in segments)


def _write_strings(path: Path, file: BinaryIO, spills: Spills, layout: TableLayout) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the bytes, mapped. They are read only where two hashes are equal."""
    offsets_start, data_start = (file_size(len(layout.rows), layout.capacity, size) for size in (-1, 0))
    file.seek(offsets_start)
    file.write(bytes(8))
    rows = size = 0
    for spill, segment in _open_segments(spills):
        ends, data = segment.strings(spill)
        file.seek(offsets_start + 8 * (rows + 1))
        file.write((ends + size).data)
        file.seek(data_start + size)
        file.write(data)
        rows, size = rows + len(ends), size + len(data)
    file.flush()
    set_readahead(memory := map_whole(str(path)), False)
    content = np.frombuffer(memory, np.uint8)
    return content[offsets_start:data_start].view(np.int64), content[data_start:]


def _write_slots(
    file: BinaryIO, spills: Spills, layout: TableLayout, offsets: np.ndarray, data: np.ndarray
) -> np.ndarray:
    """Returns the number of rows that repeat only an id of this table, and the first two rows with one id."""
    slots, repeats = np.empty((layout.region_slots, 2), np.int64), np.array([0, 0, _NO_ROW])
    overflow: list[np.ndarray] = []  # The entries whose probes have run past the end of the last region.

    def insert(entries: np.ndarray, is_overflow: bool) -> None:
        if len(rest := _insert(slots, offsets, data, entries, is_overflow, repeats)):
            overflow.append(frozen(rest))

    region = 0
    while region < layout.regions or overflow:  # The last region overflows into the first.
        position = SLOTS_START + region % layout.regions * slots.nbytes
        is_new, carried, overflow = region < layout.regions, overflow, []
        slots[:] = 0 if is_new else read_words(file, position, slots.size).reshape(-1, 2)
        for entries in carried:
            insert(entries, True)
        for spill, segment in _open_segments(spills if is_new else {}):
            insert(segment.entries(spill, region), False)
        file.seek(position)
        file.write(slots.data)
        region += 1
    return repeats


@kernel
def _insert(
    slots: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    entries: np.ndarray,
    is_overflow: bool,
    repeats: np.ndarray,
) -> np.ndarray:
    """Insert by linear probing. A later row takes the slot of its id. Returns the entries that found none."""
    is_left = np.zeros(len(entries), np.bool_)
    for i in range(len(entries)):
        ahead = entries[min(i + PREFETCH_ROWS, len(entries) - 1), 0]
        prefetch(address_of(slots) + SLOT_BYTES * first_slot(ahead, len(slots)))
        key, is_counted = entries[i, 0], entries[i, 1] < 0
        row, slot = ~entries[i, 1] if is_counted else entries[i, 1], 0 if is_overflow else first_slot(key, len(slots))
        while slot < len(slots) and slots[slot, 1]:
            other = slots[slot, 1] - 1
            if slots[slot, 0] == key and (len(offsets) == 0 or _same_id(offsets, data, other, row)):
                repeats[_COUNT] += not is_counted
                if row < repeats[_REPEATING_ROW]:
                    repeats[_REPEATED_ROW], repeats[_REPEATING_ROW] = other, row
                break
            slot += 1
        if slot < len(slots):
            slots[slot, 0], slots[slot, 1] = key, row + 1
        else:
            is_left[i] = True
    return entries[is_left]


@kernel
def _same_id(offsets: np.ndarray, data: np.ndarray, row: int, other: int) -> bool:
    if not (other < len(offsets) - 1 and 0 <= offsets[other] <= offsets[other + 1] <= len(data)):
        return False  # A spill file is damaged.
    return same_string(offsets, data, row, data, offsets[other], offsets[other + 1])
