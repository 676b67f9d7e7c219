"""The inner loop of pass 1: counting values into a sketch's bins through one small hash table per feature."""

import numpy as np

from .jit import i64, kernel, u32
from .sketch import MAX_BINS, Sketch

_SLOTS = 4096
_RUN = 512  # Values between checks of a table's size. With MAX_BINS it must leave slots free.
_EMPTY, _NOT_FINITE = 0xFFFFFFFF, 0xFFFFFFFE
# A cell packs a bin's count above the sum of its low bits, so counting a value is one addition.
_COUNT_SHIFT = 42
MAX_ROWS = 2**21 - 1


class Tally:
    """Takes up to `MAX_ROWS` rows. A tag is a bin's magnitude bits followed by its sign."""

    def __init__(self, shifts: np.ndarray) -> None:
        """`shifts` are those of rows already counted, which the merged sketch will have at least."""
        self.rows = 0
        self._shifts = shifts.copy()
        self._used = np.zeros(len(shifts), np.int64)
        self._tags = np.full((len(shifts), _SLOTS), _EMPTY, np.uint32)
        self._cells = np.zeros((len(shifts), _SLOTS), np.int64)

    def add(self, columns: np.ndarray, rows: int) -> None:
        """Count the first `rows` values of each row of C-contiguous float32 `[features, rows or more]`."""
        if len(columns) != len(self._shifts) or rows > min(columns.shape[1], MAX_ROWS - self.rows):
            raise ValueError(f"cannot tally {rows} rows of a block of shape {columns.shape}")
        _count(columns.view(np.uint32), rows, self._shifts, self._used, self._tags, self._cells)
        self.rows += rows

    def sketch(self) -> Sketch:
        feature, slot = np.nonzero(self._tags != _EMPTY)
        tags, cells, shift = (
            self._tags[feature, slot].astype(np.int64),
            self._cells[feature, slot],
            self._shifts[feature],
        )
        counts, lows = cells >> _COUNT_SHIFT, cells & ((1 << _COUNT_SHIFT) - 1)
        negative, middle = tags & 1, 1 << (31 - shift)
        bins = np.where(negative, middle - 1 - (tags >> 1), middle + (tags >> 1))
        lows = np.where(negative, counts * ((1 << shift) - 1) - lows, lows)
        order = np.sort(feature << 52 | bins << 20 | np.arange(len(bins))) & (2**20 - 1)
        return Sketch(self._shifts, np.r_[0, np.cumsum(self._used)], np.column_stack([bins, counts, lows])[order])


@kernel
def _multiplier(shift: int) -> int:
    """Wide bins have consecutive tags, which serve as slots and stay close in cache. Others are scattered."""
    return 1 << 20 if shift >= 15 else 0x9E3779B1


@kernel
def _insert(tags: np.ndarray, cells: np.ndarray, shift: int, tag: int, cell: int) -> int:
    """Add to a bin by double hashing. Returns 1 if the bin is new."""
    slot = (tag * _multiplier(shift) >> 20) & (_SLOTS - 1)
    stride = (tag * 0x2C1B3C6D >> 20) | 1
    while tags[slot] != tag and tags[slot] != _EMPTY:
        slot = (slot + stride) & (_SLOTS - 1)
    new = tags[slot] == _EMPTY
    tags[slot] = tag
    cells[slot] += cell
    return 1 if new else 0


@kernel
def _widened(tag: int, by: int) -> int:
    return (tag >> (by + 1)) << 1 | (tag & 1)


@kernel
def _coarsen(tags: np.ndarray, cells: np.ndarray, shift: int, spare: np.ndarray, seen: np.ndarray) -> tuple[int, int]:
    """Rehash to a wider shift, skipping those that surely leave too many bins. Returns it and the bins left."""
    held = 0
    for slot in range(_SLOTS):
        spare[held, 0], spare[held, 1] = tags[slot], cells[slot]
        held += tags[slot] != _EMPTY
        tags[slot], cells[slot] = _EMPTY, 0
    too_fine = 0
    for jump in (8, 4, 2, 1):
        for k in range(len(seen)):
            seen[k] = 0
        distinct = 0  # Hashes can only collide, so this never overcounts.
        for k in range(held):
            hashed = (_widened(spare[k, 0], too_fine + jump) * 0x9E3779B1 >> 17) & (len(seen) - 1)
            distinct += 1 - i64(seen[hashed])
            seen[hashed] = 1
        too_fine += jump if distinct > MAX_BINS else 0
    used, by = 0, too_fine + 1
    for k in range(held):
        tag, cell = spare[k, 0], spare[k, 1]
        dropped = ((tag >> 1) & ((1 << by) - 1)) << shift
        used += _insert(tags, cells, shift + by, _widened(tag, by), cell + dropped * (cell >> _COUNT_SHIFT))
    return shift + by, used


@kernel
def _hash(values: np.ndarray, shift: int, multiplier: int, run: np.ndarray) -> None:
    """Each value's tag, slot and low bits. Every step is cast back to 32 bits, or it would vectorise half as wide."""
    shift = u32(shift & 31)
    for i in range(len(values)):
        magnitude = u32(values[i] & u32(0x7FFFFFFF))
        high = u32(magnitude >> shift)
        tag = u32(high + high + u32(values[i] > u32(0x80000000)))  # -0 counts as +0.
        run[i] = tag if magnitude < u32(0x7F800000) else u32(_NOT_FINITE)
        run[_RUN + i] = u32(tag * u32(multiplier)) >> u32(20)
        run[2 * _RUN + i] = magnitude - u32(high << shift)


@kernel
def _count_known(run: np.ndarray, start: int, stop: int, tags: np.ndarray, cells: np.ndarray) -> int:
    """Count hashed values up to the first whose bin is not in its first slot, and return its index."""
    for i in range(np.uint64(start), np.uint64(stop)):
        slot = run[i + np.uint64(_RUN)]
        if tags[slot] != run[i]:
            return i64(i)
        cells[slot] += i64(run[i + np.uint64(2 * _RUN)]) + (1 << _COUNT_SHIFT)
    return stop


@kernel
def _count(
    columns: np.ndarray, rows: int, shifts: np.ndarray, used: np.ndarray, all_tags: np.ndarray, all_cells: np.ndarray
) -> None:
    spare, seen, run = np.empty((_SLOTS, 2), np.int64), np.empty(2**15, np.uint8), np.empty(3 * _RUN, np.uint32)
    for feature in range(len(shifts)):
        tags, cells, shift = all_tags[feature], all_cells[feature], shifts[feature]
        for start in range(0, rows, _RUN):
            size = min(_RUN, rows - start)
            _hash(columns[feature, start : start + size], shift, _multiplier(shift), run)
            i = _count_known(run, i64(0), size, tags, cells)
            while i < size:
                if run[i] != _NOT_FINITE:
                    cell = i64(run[2 * _RUN + i]) + (1 << _COUNT_SHIFT)
                    used[feature] += _insert(tags, cells, shift, i64(run[i]), cell)
                i = _count_known(run, i + 1, size, tags, cells)
            while used[feature] > MAX_BINS:
                shift, used[feature] = _coarsen(tags, cells, shift, spare, seen)
        shifts[feature] = shift
