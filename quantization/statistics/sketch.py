"""A mergeable histogram per feature that depends only on the values, never on their order or grouping.

Each finite float32 maps to an order-preserving uint32 key. A bin is `key >> shift` and holds a count and the
integer sum of its keys' low bits. `shift` is the smallest that leaves at most `MAX_BINS` non-empty bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base.serialization import Plain, checked_array
from ..kernels.jit import frozen, kernel

MAX_BINS = 2048
# 2^11 bins hold every key, so a bin never spans two powers of two and values are linear in the key inside it.
MAX_SHIFT = 21
_SIGN = np.uint32(0x80000000)


def float_keys(values: np.ndarray) -> np.ndarray:
    """uint32 keys that sort as the float32 values do, with -0 just below +0."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def keys_to_floats(keys: np.ndarray) -> np.ndarray:
    """The inverse of `float_keys`."""
    keys = np.asarray(keys).astype(np.uint32)
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float32)


@dataclass(eq=False)
class Sketch(Plain):
    """Feature `j` owns rows `starts[j]:starts[j + 1]` of `bins`, whose columns are bin, count and low-bit sum."""

    shifts: np.ndarray
    starts: np.ndarray
    bins: np.ndarray

    def __post_init__(self) -> None:
        self.shifts = checked_array("shifts", self.shifts, np.int64, None)
        self.starts = checked_array("starts", self.starts, np.int64, len(self.shifts) + 1)
        self.bins = checked_array("bins", self.bins, np.int64, int(self.starts[-1]), 3, copy=False)
        if self.starts[0] or (np.diff(self.starts) < 0).any() or ((self.shifts < 0) | (self.shifts > MAX_SHIFT)).any():
            raise ValueError("the sketch's offsets or shifts are out of range")

    def __reduce__(self) -> tuple[Any, ...]:
        """Sketches are most of what a job shuffles, and their columns seldom need 64 bits."""
        dtypes = [np.min_scalar_type(int(bits)) for bits in _column_bits(self.bins).view(np.uint64)]
        return _CompactSketch, (self.shifts, self.starts, *(self.bins[:, k].astype(dtypes[k]) for k in range(3)))

    def __len__(self) -> int:
        return len(self.shifts)

    @classmethod
    def of_repeats(cls, values: np.ndarray, counts: np.ndarray) -> "Sketch":
        """Feature `j` holds `counts[j]` copies of `values[j]`."""
        bins = np.column_stack([float_keys(values + np.float32(0)), counts, np.zeros_like(counts)])[counts > 0]
        return cls(np.zeros_like(counts), np.r_[0, np.cumsum(counts > 0)], bins)

    @classmethod
    def empty(cls, width: int) -> "Sketch":
        """A sketch of `width` features with no values."""
        return cls.of_repeats(np.zeros(width, np.float32), np.zeros(width, np.int64))

    @classmethod
    def concatenate(cls, blocks: Sequence["Sketch"]) -> "Sketch":
        """Sketches of different features, side by side."""
        return blocks[0] if len(blocks) == 1 else _ConcatenatedSketch(blocks)

    def feature_bins(self, feature: int) -> np.ndarray:
        """int64 `[bins, 3]`: one feature's rows of `bins`."""
        return self.bins[self.starts[feature] : self.starts[feature + 1]]

    def take(self, features: np.ndarray) -> "Sketch":
        """The sketch of some features, which may repeat."""
        bins = [self.feature_bins(feature) for feature in features.tolist()]
        return Sketch(self.shifts[features], np.r_[0, np.cumsum(list(map(len, bins)))], np.concatenate(bins))

    def merge(self, other: "Sketch") -> "Sketch":
        """The sketch of both sets of rows."""
        if len(other) != len(self):
            raise ValueError(f"cannot merge sketches of {len(self)} and {len(other)} features")
        if not len(self.bins) and not self.shifts.any():
            return other
        shifts, starts = np.maximum(self.shifts, other.shifts), np.zeros(len(self) + 1, np.int64)
        bins = np.empty((len(self.bins) + len(other.bins), 3), np.int64)
        _merge(self.shifts, self.starts, self.bins, other.shifts, other.starts, other.bins, shifts, starts, bins)
        return Sketch(shifts, starts, bins[: starts[-1]])


class _ConcatenatedSketch(Sketch):
    """Concatenates lazily: most uses go feature by feature, and need no copy of the blocks' bins."""

    def __init__(self, blocks: Sequence[Sketch]) -> None:
        self.shifts = frozen(np.concatenate([block.shifts for block in blocks]))
        self.starts = frozen(np.r_[0, np.cumsum(np.concatenate([np.diff(block.starts) for block in blocks]))])
        self._blocks, self._locations = blocks, [(block, index) for block in blocks for index in range(len(block))]

    def feature_bins(self, feature: int) -> np.ndarray:
        block, index = self._locations[feature]
        return block.feature_bins(index)

    @cached_property
    def bins(self) -> np.ndarray:  # type: ignore[override]
        return frozen(np.concatenate([block.bins for block in self._blocks]))


class _CompactSketch(Sketch):
    """A sketch in narrow dtypes. Runners unpickle and pickle it several times between uses, so it widens lazily."""

    def __init__(self, shifts: np.ndarray, starts: np.ndarray, *columns: np.ndarray) -> None:
        self.shifts, self.starts, self._columns = frozen(shifts), frozen(starts), columns

    def __reduce__(self) -> tuple[Any, ...]:
        return _CompactSketch, (self.shifts, self.starts, *self._columns)

    @cached_property
    def bins(self) -> np.ndarray:  # type: ignore[override]
        return frozen(np.stack(self._columns, axis=1, dtype=np.int64, casting="unsafe"))


@kernel
def _column_bits(bins: np.ndarray) -> np.ndarray:
    """The bitwise or of each column."""
    keys = counts = lows = 0
    for k in range(len(bins)):
        keys, counts, lows = keys | bins[k, 0], counts | bins[k, 1], lows | bins[k, 2]
    return np.array([keys, counts, lows])


@kernel
def _append(out: np.ndarray, first: int, end: int, key: int, count: int, low: int, shift: int, new_shift: int) -> int:
    """Add a bin of `shift` to the sorted bins `out[first:end]` of the shift `new_shift`. Returns the new end."""
    low += count * ((key << shift) & ((1 << new_shift) - 1))
    key >>= new_shift - shift
    if end > first and out[end - 1, 0] == key:
        out[end - 1, 1] += count
        out[end - 1, 2] += low
        return end
    out[end, 0], out[end, 1], out[end, 2] = key, count, low
    return end + 1


@kernel
def _merge(
    a_shifts: np.ndarray,
    a_starts: np.ndarray,
    a: np.ndarray,
    b_shifts: np.ndarray,
    b_starts: np.ndarray,
    b: np.ndarray,
    shifts: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
) -> None:
    for feature in range(len(shifts)):
        first = end = starts[feature]
        i, j, a_end, b_end = a_starts[feature], b_starts[feature], a_starts[feature + 1], b_starts[feature + 1]
        a_shift, b_shift, shift = a_shifts[feature], b_shifts[feature], shifts[feature]
        while i < a_end or j < b_end:
            if j == b_end or (i < a_end and a[i, 0] << a_shift <= b[j, 0] << b_shift):
                end = _append(out, first, end, a[i, 0], a[i, 1], a[i, 2], a_shift, shift)
                i += 1
            else:
                end = _append(out, first, end, b[j, 0], b[j, 1], b[j, 2], b_shift, shift)
                j += 1
        while end - first > MAX_BINS and shift < MAX_SHIFT:
            stop, end = end, first
            for k in range(first, stop):
                end = _append(out, first, end, out[k, 0], out[k, 1], out[k, 2], shift, shift + 1)
            shift += 1
        shifts[feature], starts[feature + 1] = shift, end


def reference_sketch(x: np.ndarray) -> Sketch:
    """The sketch of float32 `[rows, features]`, straight from its definition."""
    features = []
    for column in x.T:
        keys = float_keys(column[np.isfinite(column)] + np.float32(0)).astype(np.int64)
        shift = next(shift for shift in range(MAX_SHIFT + 1) if len(np.unique(keys >> shift)) <= MAX_BINS)
        bins, members, counts = np.unique(keys >> shift, return_inverse=True, return_counts=True)
        lows = np.zeros_like(counts)
        np.add.at(lows, members, keys & ((1 << shift) - 1))
        features.append(Sketch(np.array([shift]), np.array([0, len(bins)]), np.column_stack([bins, counts, lows])))
    return Sketch.concatenate(features)
