"""Finding the rows that make up a large share of a table, in bounded memory and whatever the sharding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..base.serialization import Plain, checked_array

FREQUENT_SHARE = 1 / 512
# Misra and Gries's summary keeps every row whose share exceeds 1 / _MAX_CANDIDATES. The margin below FREQUENT_SHARE is
# for the count-min sketch, which overestimates a share by about 1 / _BUCKETS.
_MAX_CANDIDATES = 1024
_BUCKET_BITS, _DEPTH = 14, 4
_BUCKETS = 1 << _BUCKET_BITS


@dataclass(eq=False)
class FrequentRows(Plain):
    """Candidates for the most frequent rows (`hashes`, `votes`, `rows`), and a count-min sketch of all rows.

    The candidates depend on the order of the merges, but they include every frequent row. The sketch does not depend
    on it, and it alone decides which candidates are frequent and what their counts are.
    """

    hashes: np.ndarray
    votes: np.ndarray
    rows: np.ndarray
    sketch: np.ndarray

    def __post_init__(self) -> None:
        self.hashes = checked_array("hashes", self.hashes, np.uint64, None)
        self.votes = checked_array("votes", self.votes, np.int64, len(self.hashes))
        self.rows = checked_array("rows", self.rows, np.float32, len(self.hashes), None)
        self.sketch = checked_array("sketch", self.sketch, np.int64, _DEPTH, _BUCKETS, copy=False)

    @classmethod
    def of(cls, hashes: np.ndarray, counts: np.ndarray, rows_at: Callable[[np.ndarray], np.ndarray]) -> "FrequentRows":
        """The summary of distinct rows with these ascending hashes and counts. `rows_at` fetches some by position."""
        sketch = np.array([np.bincount(buckets, counts, _BUCKETS) for buckets in _buckets(hashes)], np.int64)
        kept, votes = _prune_candidates(counts)
        return cls(hashes[kept], votes, rows_at(kept), sketch)

    def merge(self, other: "FrequentRows") -> "FrequentRows":
        """The summary of both sets of rows."""
        hashes, votes, first = sum_by_hash(np.r_[self.hashes, other.hashes], np.r_[self.votes, other.votes])
        kept, votes = _prune_candidates(votes)
        rows = np.concatenate([self.rows, other.rows])[first[kept]]
        return FrequentRows(hashes[kept], votes, rows, self.sketch + other.sketch)

    @property
    def total(self) -> int:
        """The number of rows counted."""
        return int(self.sketch[0].sum())

    def at_least(self, count: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows that occur `count` times or more, and their estimated counts."""
        counts = np.take_along_axis(self.sketch, _buckets(self.hashes), axis=1).min(axis=0)
        return self.rows[counts >= count], counts[counts >= count]


def sum_by_hash(hashes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct hashes in ascending order, the sum of each one's counts, and a position where each occurs."""
    order = np.argsort(hashes)
    hashes = hashes[order]
    starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]][: len(hashes)])
    return hashes[starts], np.add.reduceat(counts[order], starts), order[starts]


def _buckets(hashes: np.ndarray) -> np.ndarray:
    """int64 `[_DEPTH, len(hashes)]`, from the low bits, since the row sample selects by the high ones."""
    return (hashes.view(np.int64) >> _BUCKET_BITS * np.arange(_DEPTH)[:, None]) & (_BUCKETS - 1)


def _prune_candidates(votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lower all votes until at most `_MAX_CANDIDATES` are above zero. Returns those candidates and their votes."""
    cut = np.sort(votes)[-_MAX_CANDIDATES - 1] if len(votes) > _MAX_CANDIDATES else 0
    kept = np.flatnonzero(votes > cut)
    return kept, votes[kept] - cut
