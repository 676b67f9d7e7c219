"""The inner loop of pass 1: counting values into a sketch's bins through one small hash table per feature."""

import numpy as np

from .jit import kernel
from .sketch import MAX_BINS, Sketch

_SLOTS = 4096
_FULL = 2560  # Some slack over MAX_BINS, so that one rehash skips several shifts.
_EMPTY = 0xFFFFFFFF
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
        """The bins so far. There may be over `MAX_BINS` of them until a merge coarsens them."""
        feature, slot = np.nonzero(self._tags != _EMPTY)
        tags, cells, shift = self._tags[feature, slot].astype(np.int64), self._cells[feature, slot], self._shifts[feature]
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
def _coarsen(tags: np.ndarray, cells: np.ndarray, shift: int, spare: np.ndarray) -> int:
    """Rehash from `shift` to the next one. Returns the bins left."""
    held = 0
    for slot in range(_SLOTS):
        spare[held, 0], spare[held, 1] = tags[slot], cells[slot]
        held += tags[slot] != _EMPTY
        tags[slot], cells[slot] = _EMPTY, 0
    used = 0
    for k in range(held):
        tag, cell = spare[k, 0], spare[k, 1]
        dropped = ((tag >> 1) & 1) << shift
        used += _insert(tags, cells, shift + 1, (tag >> 2) << 1 | (tag & 1), cell + dropped * (cell >> _COUNT_SHIFT))
    return used


@kernel
def _count(
    columns: np.ndarray, rows: int, shifts: np.ndarray, used: np.ndarray, all_tags: np.ndarray, all_cells: np.ndarray
) -> None:
    spare = np.empty((_SLOTS, 2), np.int64)
    for feature in range(len(shifts)):
        values, tags, cells = columns[feature], all_tags[feature], all_cells[feature]
        i = 0
        while i < rows:
            shift = shifts[feature] & 31
            multiplier, low_mask = _multiplier(shift), (1 << shift) - 1
            while i < rows:
                bits = np.int64(values[np.uint64(i)])
                i += 1
                magnitude = bits & 0x7FFFFFFF
                tag = (magnitude >> shift) * 2 + (bits > 0x80000000)  # -0 counts as +0.
                cell = (magnitude & low_mask) | (1 << _COUNT_SHIFT)
                slot = (tag * multiplier >> 20) & (_SLOTS - 1)
                if tags[slot] == tag and magnitude < 0x7F800000:
                    cells[slot] += cell
                elif magnitude < 0x7F800000:
                    used[feature] += _insert(tags, cells, shift, tag, cell)
                    if used[feature] >= _FULL:
                        break
            if used[feature] >= _FULL:
                while used[feature] > MAX_BINS:
                    used[feature] = _coarsen(tags, cells, shifts[feature], spare)
                    shifts[feature] += 1
