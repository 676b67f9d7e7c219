"""A hash table from id to row in one memory-mapped file. It is a cache, not part of the format.

The file is int64 words: a header, `[capacity, 2]` slots of key and row + 1, and for string ids each row's offset,
followed by the strings' bytes. The slots count rows from the table's own first row.
"""

from pathlib import Path

import numpy as np

from ...quantization.kernels.jit import PREFETCH_ROWS, address_of, frozen, i64, kernel, prefetch
from .id_keys import Keys
from .paging import is_cold, map_whole, request_pages, set_readahead, values_per_request

_HEADER = 8  # Words, of which the last is spare.
_ROWS, _CAPACITY, _STRING_BYTES, _REPEATS, _REPEATED_ROW, _REPEATING_ROW, _FIRST_ROW = range(7)
SLOTS_START, SLOT_BYTES = 8 * _HEADER, 16
_SLOTS_PER_REQUEST = values_per_request(SLOT_BYTES)


class IdTable:
    """A memory-mapped table file.

    Attributes:
        rows: The number of rows that it covers.
        repeats: How many of them have the id of an earlier row, in this table or before it.
        first_repeat: The first of those rows, preceded by the earlier one.
    """

    def __init__(self, path: Path) -> None:
        memory = map_whole(str(path))
        header = np.frombuffer(memory, np.int64, _HEADER).tolist()
        self.rows, self.repeats, self._first_row = header[_ROWS], header[_REPEATS], header[_FIRST_ROW]
        self.first_repeat = [header[_REPEATED_ROW], header[_REPEATING_ROW]]
        slots_end = file_size(self.rows, header[_CAPACITY], -1)
        offsets_end = file_size(self.rows, header[_CAPACITY], min(header[_STRING_BYTES], 0))
        set_readahead(memory[:slots_end], False)
        content = frozen(np.frombuffer(memory, np.uint8))
        self._slots = content[SLOTS_START:slots_end].view(np.int64).reshape(-1, 2)
        self._offsets, self._data = content[slots_end:offsets_end].view(np.int64), content[offsets_end:]

    def find(self, keys: Keys, wanted: np.ndarray, rows: np.ndarray) -> None:
        """Set `rows[i]` to the last row with the id i, for each i of the int64 `wanted` that this table has."""
        table, sought = (self._slots, self._offsets, self._data), (keys.keys, keys.offsets, keys.data)
        for start in range(0, len(wanted), _SLOTS_PER_REQUEST):
            part = wanted[start : start + _SLOTS_PER_REQUEST]
            addresses = _slot_addresses(self._slots, keys.keys, part)
            if is_cold(addresses, SLOT_BYTES):
                request_pages(addresses, SLOT_BYTES)
            _find(*table, self._first_row, *sought, part, addresses, rows)

    @staticmethod
    def is_whole(path: Path) -> bool:
        """Whether the file has the size that its header states."""
        header = np.fromfile(path, np.int64, _HEADER)
        return len(header) == _HEADER and header[1] > header[0] >= 0 and path.stat().st_size == file_size(*header[:3])


def header_of(rows: range, string_bytes: int, repeats: int, first_repeat: tuple[int, int]) -> bytes:
    """The header of the table for `rows`. For integer ids, `string_bytes` is -1."""
    words = [len(rows), capacity_for(len(rows)), string_bytes, repeats, *first_repeat, rows.start, 0]
    return np.array(words, np.int64).tobytes()


def integer_index_bytes(rows: int) -> int:
    """The size of the index file for this many integer ids."""
    return file_size(rows, capacity_for(rows), -1)


def capacity_for(rows: int) -> int:
    """The number of slots for this many rows: a power of two."""
    return 1 << (rows + rows // 2 + 1).bit_length()


def file_size(rows: int, capacity: int, string_bytes: int) -> int:
    """The bytes of a table file. For integer ids, `string_bytes` is -1."""
    return 8 * (_HEADER + 2 * capacity) + (8 * (rows + 1) + string_bytes if string_bytes >= 0 else 0)


@kernel
def first_slot(key: int, capacity: int) -> int:
    """Where probing for a key starts. With the size of a region as `capacity`, the place within its region."""
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return i64(mixed >> np.uint64(24)) & (capacity - 1)


@kernel
def same_string(offsets: np.ndarray, data: np.ndarray, row: int, other: np.ndarray, start: int, stop: int) -> bool:
    """Whether a row's string equals `other[start:stop]`."""
    if not 0 <= row < len(offsets) - 1 or offsets[row + 1] - offsets[row] != stop - start:
        return False
    if offsets[row] < 0 or offsets[row + 1] > len(data):
        return False
    same = True
    for k in range(stop - start):
        same &= data[offsets[row] + k] == other[start + k]
    return same


@kernel
def _slot_addresses(slots: np.ndarray, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    addresses = np.empty(len(wanted), np.int64)
    for k in range(len(wanted)):
        addresses[k] = address_of(slots) + SLOT_BYTES * first_slot(keys[wanted[k]], len(slots))
    return addresses


@kernel
def _find(
    slots: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    first_row: int,
    keys: np.ndarray,
    key_offsets: np.ndarray,
    key_data: np.ndarray,
    wanted: np.ndarray,
    addresses: np.ndarray,
    out: np.ndarray,
) -> None:
    for k in range(len(wanted)):
        prefetch(addresses[min(k + 2 * PREFETCH_ROWS, len(wanted) - 1)])
        i, slot = wanted[k], (addresses[k] - address_of(slots)) // SLOT_BYTES
        for _ in range(len(slots)):
            row = slots[slot, 1] - 1
            if row < 0:
                break
            if slots[slot, 0] == keys[i] and (
                len(offsets) == 0 or same_string(offsets, data, row, key_data, key_offsets[i], key_offsets[i + 1])
            ):
                out[i] = first_row + row
                break
            slot = (slot + 1) & (len(slots) - 1)
