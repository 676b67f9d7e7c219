"""Exact counts of a column's values, in bounded memory and whatever the sharding.

A sketch of fixed size cannot give that: which values it keeps depends on the order of its merges. So nothing is
dropped before all rows are counted. Counts that outgrow memory wait in sorted files, and are summed as a stream.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.statistics.summary import Summary
from .index import value_hashes
from .runs import counted, merged, most_frequent, summed, write_run
from .values import VALUE_TYPES, Kind, from_arrays, to_arrays

MAX_HELD_BYTES = 2**23
# More files than this are not read at once. Those of the lowest tier are joined into one of the next.
_MAX_RUNS = 32


@dataclass(eq=False)
class ValueCounts(Summary):
    """How often each value occurs: the sum of `values` with their `counts`, and of the files `runs`."""

    kind = "value_counts"
    value_kind: Kind
    values: dict[str, np.ndarray]
    counts: np.ndarray
    total: int
    """The values that are not missing, repeats included."""
    missing: int
    distinct: int = 0
    """After `top`, how many distinct values there were. After a further merge, a lower bound."""
    is_cut: bool = False
    """Whether `top` has dropped values."""
    is_estimate: bool = False
    """Whether counts that were cut have been merged, so that some may be too low."""
    folder: str | None = None
    """Where to write files. Without one, all counts stay in memory."""
    runs: dict[str, int] = field(default_factory=dict)
    """Each file's tier by its path: how many times its counts have been joined."""

    @classmethod
    def of(cls, kind: Kind, table: pa.RecordBatch, total: int, missing: int) -> "ValueCounts":
        """From a table of distinct values and their counts."""
        return cls(kind, to_arrays(table["value"]), table["count"].to_numpy(), total, missing)

    @property
    def table(self) -> pa.RecordBatch:
        """The counts that are in memory."""
        return counted(from_arrays(self.values, self.value_kind), self.counts)

    def merge(self, other: "ValueCounts") -> "ValueCounts":
        folder, runs = self.folder or other.folder, self.runs | other.runs
        table = _bounded(summed([self.table, other.table]), folder, runs)
        is_cut = self.is_cut or other.is_cut
        return replace(
            ValueCounts.of(self.value_kind, table, self.total + other.total, self.missing + other.missing),
            distinct=max(self.distinct, other.distinct),
            is_cut=is_cut,
            is_estimate=is_cut,
            folder=folder,
            runs=runs,
        )

    def top(self, limit: int) -> "ValueCounts":
        """The `limit` most frequent values in order, all in memory. Of equally frequent ones, the lower is first."""
        held = self.table
        table, distinct = most_frequent(merged(list(self.runs), held), held.schema, limit)
        return replace(
            ValueCounts.of(self.value_kind, table, self.total, self.missing),
            distinct=max(distinct, self.distinct),
            is_cut=self.is_cut or distinct > limit,
            is_estimate=self.is_estimate,
        )

    def buckets(self, count: int) -> Iterator[tuple[int, "ValueCounts"]]:
        """Counts that are all in memory, divided by a hash of their values. Bucket 0 has the totals."""
        table = self.table
        numbers = value_hashes(table["value"]) % np.uint64(count)
        for number in np.union1d(numbers, np.zeros(1, np.uint64)).tolist():
            totals = (0, 0) if number else (self.total, self.missing)
            yield number, ValueCounts.of(self.value_kind, table.filter(numbers == number), *totals)


def _bounded(table: pa.RecordBatch, folder: str | None, runs: dict[str, int]) -> pa.RecordBatch:
    """What stays in memory of a table of distinct values. It updates `runs`, but changes or removes no file."""
    if folder is None:
        return table
    empty = pa.RecordBatch.from_pylist([], table.schema)
    if table.nbytes > MAX_HELD_BYTES // 2:
        runs[write_run(folder, [table], table.schema)], table = 0, empty
    while len(runs) > _MAX_RUNS:
        lowest = sorted(runs, key=runs.__getitem__)[: _MAX_RUNS // 2 + 1]
        tier = 1 + max([runs.pop(path) for path in lowest])
        runs[write_run(folder, merged(lowest, empty), table.schema)] = tier
    return table


class ValueCounter:
    """Collects `ValueCounts` batch by batch. `folder` is where it may write files."""

    def __init__(self, kind: Kind, folder: str | None) -> None:
        self._kind, self._folder = kind, folder
        self._reset()

    def _reset(self) -> None:
        self._held, self._runs = [counted(pa.array([], VALUE_TYPES[self._kind]), np.zeros(0, int))], dict[str, int]()
        self._total = self._missing = self._new_bytes = 0

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds."""
        return int(self._held[0].nbytes + self._new_bytes)

    def add(self, values: pa.Array) -> None:
        """Count values of the kind's type. A null is missing."""
        self._total, self._missing = self._total + len(values) - values.null_count, self._missing + values.null_count
        self._held.append(counted(*pc.value_counts(values.drop_null()).flatten()))
        self._new_bytes += self._held[-1].nbytes + 2**10  # A table has a cost of its own.
        if self._new_bytes > max(MAX_HELD_BYTES, self._held[0].nbytes):
            self._sum()

    def _sum(self) -> pa.RecordBatch:
        self._held, self._new_bytes = [_bounded(summed(self._held), self._folder, self._runs)], 0
        return self._held[0]

    def result(self) -> ValueCounts:
        """The counts of all values added."""
        counts = ValueCounts.of(self._kind, self._sum(), self._total, self._missing)
        return replace(counts, folder=self._folder, runs=dict(self._runs))

    def take(self) -> ValueCounts:
        """`result`, after which counting starts afresh."""
        counts = self.result()
        self._reset()
        return counts
