"""A sample of whole rows that no order or sharding changes: the distinct rows of lowest hash."""

from dataclasses import dataclass

import numpy as np

from .jit import kernel
from .memory import row_major
from .plain import checked_array
from .summary import Summary

_VALUES = 2**23  # 32 MB.
_FEWEST_ROWS, _MOST_ROWS = 2**11, 2**16
_HELD_OUT_EVERY = 8


def sample_size(width: int) -> int:
    """The most rows that the sample of a table with this many features holds."""
    return min(max(_VALUES // width, _FEWEST_ROWS), _MOST_ROWS)


@dataclass(eq=False)
class RowSample(Summary):
    """float32 `rows`, which may hold NaN and infinities, in the order of their ascending `hashes`."""

    kind = "sample"
    hashes: np.ndarray
    rows: np.ndarray

    def __post_init__(self) -> None:
        self.hashes = checked_array("hashes", self.hashes, np.uint64, None)
        self.rows = checked_array("rows", self.rows, np.float32, len(self.hashes), None)

    def merge(self, other: "RowSample") -> "RowSample":
        hashes, first = np.unique(np.r_[self.hashes, other.hashes], return_index=True)
        size = sample_size(self.rows.shape[1])
        return RowSample(hashes[:size], np.concatenate([self.rows, other.rows])[first[:size]])

    @property
    def complete(self) -> bool:
        """Whether every distinct row of the table is here."""
        return len(self.rows) < sample_size(self.rows.shape[1])

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Seven eighths of the rows to fit on, and the others to measure on. No row is in both."""
        fitted = max(len(self.rows) - -(-len(self.rows) // _HELD_OUT_EVERY), 1)
        return self.rows[:fitted], self.rows[fitted:]


class SampleCollector:
    def __init__(self, width: int) -> None:
        self._size = sample_size(width)
        self._sample = RowSample(np.zeros(0, np.uint64), np.zeros((0, width), np.float32))
        self._hashes: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []
        self._waiting = 0

    def add(self, x: np.ndarray) -> None:
        x, hashes, known = row_major(x), np.empty(len(x), np.uint64), self._sample.hashes
        _hash_rows(x.view(np.uint32), hashes)
        wanted = np.arange(len(x)) if self._sample.complete else np.flatnonzero(hashes < known[-1])
        wanted = wanted[np.unique(hashes[wanted], return_index=True)[1][: self._size]]
        self._hashes.append(hashes[wanted])
        self._rows.append(np.where(np.isnan(x[wanted]), np.float32(np.nan), x[wanted]))
        self._waiting += len(wanted) + 1
        if self._waiting > self._size // 2:  # A merge copies the whole sample, so small batches wait for company.
            self.result()

    def result(self) -> RowSample:
        if self._waiting:
            self._sample = self._sample.merge(RowSample(np.concatenate(self._hashes), np.concatenate(self._rows)))
            self._hashes, self._rows, self._waiting = [], [], 0
        return self._sample


@kernel
def _hash_rows(x: np.ndarray, out: np.ndarray) -> None:
    """The sum over a row of SplitMix64 of each value's bits and place. Every NaN counts as the same."""
    for i in range(len(x)):
        total = np.uint64(0)
        for j in range(x.shape[1]):
            bits = np.uint64(x[i, j] if x[i, j] & 0x7FFFFFFF <= 0x7F800000 else 0x7FC00000)
            mixed = bits + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            total += mixed ^ mixed >> np.uint64(31)
        out[i] = total
