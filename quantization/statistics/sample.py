"""A weighted sample of whole rows that does not depend on their order or sharding.

It holds the distinct rows of lowest hash with their counts, and the frequent rows among the rest. Its first rows, the
core, are enough to measure an error on. A larger table adds extra rows, which are only fitted on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from ..base.serialization import checked_array
from ..kernels.jit import kernel
from ..kernels.memory import row_major
from .frequent import FREQUENT_SHARE, FrequentRows, sum_by_hash
from .summary import Summary

_MAX_VALUES = 2**25  # 128 MB, as much as the widest covariance.
_MIN_ROWS, _MAX_ROWS = 2**11, 2**17
# Samples saved without the `complete` flag were cut at the core's size, so these two must not change.
_MAX_CORE_VALUES, _MAX_CORE_ROWS = 2**23, 2**16
_HELD_OUT_EVERY = 8
# In a small table a row that occurs twice is already a large share, but new rows are unlikely to repeat it.
_MIN_FREQUENT_COUNT = 8
_MAX_HASH = np.uint64(2**64 - 1)
_COPY_VALUES = 2**20


def sample_size(width: int) -> int:
    """The most rows that the sample of a table with this many features holds."""
    return min(max(_MAX_VALUES // width, _MIN_ROWS), _MAX_ROWS)


def core_size(width: int) -> int:
    """The most rows in the sample's core."""
    return min(max(_MAX_CORE_VALUES // width, _MIN_ROWS), _MAX_CORE_ROWS, sample_size(width))


class WeightedRows(NamedTuple):
    """float32 `rows`, and `weights` in proportion to the share of the table that each stands for."""

    rows: np.ndarray
    weights: np.ndarray

    def take(self, index: Any) -> "WeightedRows":
        """Select rows and their weights by a NumPy index."""
        return WeightedRows(self.rows[index], self.weights[index])

    def has_frequent_row(self) -> bool:
        """Whether equal rows make up a large share of the weight."""
        heaviest = sum_by_hash(_hashes(self.rows), self.weights)[1].max(initial=0)
        return bool(heaviest >= max(self.weights.sum() * FREQUENT_SHARE, _MIN_FREQUENT_COUNT))

    def scaled(self, factor: float) -> "WeightedRows":
        """The same rows with their weights multiplied by `factor`."""
        return WeightedRows(self.rows, self.weights * factor)

    def join(self, *others: "WeightedRows") -> "WeightedRows":
        """Append other rows and their weights."""
        return WeightedRows(*map(np.concatenate, zip(self, *others, strict=True)))


@dataclass(eq=False)
class RowSample(Summary):
    """float32 `rows`, which may hold NaN and infinities, in the order of their ascending `hashes`.

    `counts` says how often each occurs in the table. `rest` summarises the rows that did not fit, if there are any.
    A `complete` sample has every distinct row of the table. Any other has all those up to its last hash.
    """

    kind = "sample"
    hashes: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    rest: FrequentRows | None = None
    complete: bool = True

    def __post_init__(self) -> None:
        self.hashes = checked_array("hashes", self.hashes, np.uint64, None)
        self.rows = checked_array("rows", self.rows, np.float32, len(self.hashes), None, copy=False)
        self.counts = checked_array("counts", self.counts, np.int64, len(self.hashes))
        if not (self.complete or len(self.hashes)):
            raise ValueError("an incomplete sample must have rows")

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "RowSample":
        counts = plain.get("counts", np.ones(len(plain["hashes"]), np.int64))  # The first release saved none.
        rest = FrequentRows.from_plain(plain["rest"]) if plain.get("rest") else None
        complete = plain.get("complete", len(counts) < core_size(np.shape(plain["rows"])[1]))
        return cls(plain["hashes"], plain["rows"], counts, rest, complete)

    def merge(self, other: "RowSample") -> "RowSample":
        return _combine([self, other], min(self.hash_limit, other.hash_limit))

    @property
    def hash_limit(self) -> np.uint64:
        """The hash up to which the sample has every row of the table."""
        return _MAX_HASH if self.complete else self.hashes[-1]

    @property
    def core_rows(self) -> int:
        """The number of rows in the core."""
        return min(len(self.rows), core_size(self.rows.shape[1]))

    @property
    def has_extra_rows(self) -> bool:
        """Whether the sample has grown beyond its core."""
        return len(self._strata.ordinary.rows) > self.core_rows

    @property
    def lacks_extra_rows(self) -> bool:
        """Whether a sample of the same table, gathered afresh, would have more rows."""
        return not self.complete and len(self.rows) < sample_size(self.rows.shape[1])

    def core_only(self) -> "RowSample":
        """The sample without its extra rows. It merges as exactly as the whole does, up to its last hash."""
        return _combine([self], self.hashes[self.core_rows - 1]) if len(self.rows) > self.core_rows else self

    @property
    def distinct_share(self) -> float:
        """An estimate of the table's distinct rows over all its rows."""
        return self._strata.distinct_share

    def weighted(self) -> WeightedRows:
        """The core and the frequent rows, weighted to represent the whole table."""
        return self._strata.frequent.scaled(self._share(self._core)).join(self._core)

    def split(self) -> tuple[WeightedRows, WeightedRows]:
        """Split the core into training rows (seven eighths) and held-out rows.

        Only frequent rows are in both, since new rows will repeat them. The training part has each of those first, to
        seed a centroid, and again last, so that leaving one row out does not remove it.
        """
        frequent, core = self._strata.frequent, self._core
        train, held_out = core.take(slice(self._train_rows)), core.take(slice(self._train_rows, None))
        share = self._share(train) if len(held_out.rows) else 1 - 1 / _HELD_OUT_EVERY
        half = frequent.scaled(share / 2)
        return half.join(train, half), held_out.join(frequent.scaled(self._share(core) - share))

    def extra(self) -> list[WeightedRows]:
        """More training rows, in parts no larger than the core: those beyond it, and their share of frequent rows."""
        if not self.has_extra_rows:
            return []
        extra, step = self._strata.ordinary.take(slice(self.core_rows, None)), self.core_rows
        parts = [extra.take(slice(start, start + step)) for start in range(0, len(extra.rows), step)]
        return [*parts, self._strata.frequent.scaled(self._share(extra))]

    def held_out_only(self) -> tuple[np.ndarray, np.ndarray]:
        """The held-out rows that are not also fitted on, and how often each occurs in the table."""
        held_out = slice(self._train_rows, self.core_rows)
        return self._strata.ordinary.rows[held_out], self._strata.ordinary_counts[held_out]

    @property
    def _core(self) -> WeightedRows:
        return self._strata.ordinary.take(slice(self.core_rows))

    @property
    def _train_rows(self) -> int:
        rows = len(self._core.rows)
        return max(rows - -(-rows // _HELD_OUT_EVERY), 1)

    def _share(self, part: WeightedRows) -> float:
        """The share of the ordinary rows' weight that is in `part`."""
        return float(part.weights.sum() / self._strata.ordinary.weights.sum()) if len(part.rows) else 1.0

    @cached_property
    def _strata(self) -> "_Strata":
        total = int(self.counts.sum()) + (self.rest.total if self.rest else 0)
        threshold = max(total * FREQUENT_SHARE, _MIN_FREQUENT_COUNT)
        is_frequent = self.counts >= threshold
        frequent = WeightedRows(self.rows[is_frequent], self.counts[is_frequent].astype(np.float64))
        if self.rest:
            frequent = frequent.join(WeightedRows(*self.rest.at_least(threshold)))
        frequent = frequent.take(np.argsort(-frequent.weights, kind="stable"))
        rows, counts = self.rows[~is_frequent] if is_frequent.any() else self.rows, self.counts[~is_frequent]
        if not len(rows):
            return _Strata(frequent, WeightedRows(rows, np.zeros(0)), counts, len(frequent.rows) / max(total, 1))
        # The ordinary rows also stand for those that were not sampled, but none of them for more than a frequent row.
        ordinary_total = max(total - frequent.weights.sum(), counts.sum())
        weights = np.minimum(counts, threshold * counts.sum() / ordinary_total)
        ordinary, distinct = WeightedRows(rows, weights / weights.mean()), ordinary_total / counts.mean()
        return _Strata(frequent.scaled(len(rows) / ordinary_total), ordinary, counts, distinct / total)


class _Strata(NamedTuple):
    """The sample's rows, weighted so that the ordinary ones average 1."""

    frequent: WeightedRows
    ordinary: WeightedRows
    ordinary_counts: np.ndarray
    distinct_share: float


def _combine(parts: Sequence[RowSample], hash_limit: np.uint64, dropped: FrequentRows | None = None) -> RowSample:
    """The sample of a table from `parts` that have all its rows up to `hash_limit`, and any rows `dropped` earlier.

    Beyond that limit some parts may have dropped rows, so keeping the others' would give those parts too much weight.
    """
    hashes, counts = np.concatenate([p.hashes for p in parts]), np.concatenate([p.counts for p in parts])
    hashes, counts, first = sum_by_hash(hashes, counts)
    size = min(int(np.searchsorted(hashes, hash_limit, "right")), sample_size(parts[0].rows.shape[1]))
    rests = [rest for rest in (*(part.rest for part in parts), dropped) if rest]
    if size < len(hashes):
        rests.append(FrequentRows.of(hashes[size:], counts[size:], lambda kept: _gather(parts, first[size:][kept])))
    rest = reduce(FrequentRows.merge, rests) if rests else None
    complete = rest is None and all(part.complete for part in parts)
    return RowSample(hashes[:size], _gather(parts, first[:size]), counts[:size], rest, complete)


def _gather(parts: Sequence[RowSample], positions: np.ndarray) -> np.ndarray:
    """The rows at these positions of the parts' concatenation, without the memory that it would take."""
    width = parts[0].rows.shape[1]
    rows, step = np.empty((len(positions), width), np.float32), max(_COPY_VALUES // width, 1)
    order, offsets = np.argsort(positions), np.cumsum([0, *(len(part.rows) for part in parts)])
    targets_by_part = np.split(order, np.searchsorted(positions[order], offsets[1:-1]))
    for part, offset, targets in zip(parts, offsets[:-1], targets_by_part, strict=True):
        for start in range(0, len(targets), step):
            chunk = targets[start : start + step]
            rows[chunk] = part.rows[positions[chunk] - offset]
    return rows


class SampleCollector:
    """A `Collector` of the `RowSample`."""

    def __init__(self, width: int) -> None:
        self._size = sample_size(width)
        self._sample = RowSample(np.zeros(0, np.uint64), np.zeros((0, width), np.float32), np.zeros(0, np.int64))
        self._buffer: list[RowSample] = []
        self._buffered_rows = 0
        self._rest: FrequentRows | None = None

    def add(self, x: np.ndarray) -> None:
        """Add float32 `[rows, width]`."""
        x = row_major(x)
        hashes, counts, first = sum_by_hash(_hashes(x), np.ones(len(x), np.int64))
        keep = min(int(np.searchsorted(hashes, self._sample.hash_limit, "right")), self._size)
        rows = x[first[:keep]]
        rows[np.isnan(rows)] = np.nan
        self._buffer.append(RowSample(hashes[:keep], rows, counts[:keep]))
        if keep < len(hashes):
            dropped = FrequentRows.of(hashes[keep:], counts[keep:], lambda kept: x[first[keep:][kept]])
            self._rest = self._rest.merge(dropped) if self._rest else dropped
        self._buffered_rows += keep + 1
        if self._buffered_rows > self._size // 4:  # Buffer small batches: a merge copies the whole sample.
            self.result()

    def result(self) -> RowSample:
        """Flush the buffer, and return the sample so far."""
        if self._buffer:
            self._sample = _combine([self._sample, *self._buffer], self._sample.hash_limit, self._rest)
            self._buffer, self._buffered_rows, self._rest = [], 0, None
        return self._sample


def _hashes(x: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(x), np.uint64)
    _hash_rows(row_major(x).view(np.uint32), hashes)
    return hashes


@kernel
def _hash_rows(x: np.ndarray, out: np.ndarray) -> None:
    """The sum over a row of SplitMix64 of each value's bits and column. Every NaN counts as the same."""
    for i in range(len(x)):
        total = np.uint64(0)
        for j in range(x.shape[1]):
            bits = np.uint64(x[i, j] if x[i, j] & 0x7FFFFFFF <= 0x7F800000 else 0x7FC00000)
            mixed = bits + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            total += mixed ^ mixed >> np.uint64(31)
        out[i] = total
