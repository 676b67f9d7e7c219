"""What each step of an edit starts from: the manifest that the job replaces, the job's new shards, and the ids."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..access.id_build import ReadIds
from ..access.ids import IdIndex
from ..access.scans import column_batches
from ..base.spans import overlaps
from ..job.edit import Edit, TableEdit
from ..output.folder import Output, OutputTable
from ..output.manifest import Manifest, Shard, TableEntry, spans_of

_RANGE_ROWS = 2**18


class Arrays(Protocol):
    """Where steps leave arrays for later ones."""

    def save(self, **arrays: np.ndarray) -> str:
        """Returns the name to load them by."""

    def load(self, name: str) -> Mapping[str, np.ndarray]:
        """The arrays that `save` was given."""


@dataclass
class NewRun:
    """The shards that the job has packed for a table. `ids` reads those of one of them."""

    shards: list[Shard]
    id_type: pa.DataType | None
    ids: ReadIds

    @property
    def rows(self) -> int:
        """The number of new rows."""
        return sum(shard.rows for shard in self.shards)


@dataclass
class EditContext:
    """`base` is None if the job makes a new output. `listed_ids` are those that the user wants deleted."""

    edit: Edit
    base: Output | None
    arrays: Arrays
    new_runs: Mapping[str, NewRun] = field(default_factory=dict)
    listed_ids: pa.ChunkedArray | None = None
    _shards: dict[str, list[Shard]] = field(default_factory=dict)
    _indexes: dict[str, IdIndex] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def table(self, name: str) -> OutputTable | None:
        """A table as it was before the job."""
        return self.base.table(name) if self.base and name in self.base.manifest.tables else None

    def shards(self, name: str) -> list[Shard]:
        """A table's shards before the job."""
        if name not in self._shards:
            self._shards[name] = table.entry.shards if (table := self.table(name)) else []
        return self._shards[name]

    def new_id(self, edit: TableEdit, row: int) -> tuple[int, pa.Scalar]:
        """The number of the shard that holds a row of the table's new run, and that row's id."""
        run = self.new_runs[edit.name]
        number, span = next((number, span) for number, span in enumerate(spans_of(run.shards)) if row in span)
        return number, next(_slices(run.ids(run.shards[number]), [range(row - span.start, row - span.start + 1)]))[0]

    def edge_columns(self, nodes: str) -> dict[str, list[str]]:
        """The columns that hold ids of a node table, by edge table."""
        return edge_columns(self.base.manifest, nodes) if self.base else {}

    def id_count(self, edit: TableEdit) -> int:
        """The number of ids that the edit looks for."""
        if edit.ids == "runs" and (table := self.table(edit.name)):
            return sum(map(len, run_spans(table.entry, edit.dropped_runs)))
        return self.new_runs[edit.name].rows if edit.ids == "new" else self.edit.listed_ids

    def id_type(self, edit: TableEdit) -> pa.DataType:
        """The type of the table's id column."""
        if new := self.new_runs.get(edit.name):
            return new.id_type
        table = self.table(edit.name)
        assert table
        return table.entry.shard_schema.field(table.entry.id).type

    def index(self, edit: TableEdit) -> IdIndex:
        """Finds the number of an id among those that the edit looks for. Built once for each process."""
        with self._lock:
            if edit.name not in self._indexes:
                self._indexes[edit.name] = IdIndex.of(self._ids(edit), self.id_count(edit), self.id_type(edit))
            return self._indexes[edit.name]

    def _ids(self, edit: TableEdit) -> Iterator[pa.Array]:
        if edit.ids == "new":
            run = self.new_runs[edit.name]
            yield from (ids for shard in run.shards for ids in run.ids(shard))
        elif edit.ids == "runs" and (table := self.table(edit.name)):
            spans = run_spans(table.entry, edit.dropped_runs)
            for shard, rows in table.entry.shard_spans():
                if parts := overlaps(spans, rows):
                    yield from _slices(shard_ids(table, shard), parts)
        elif self.listed_ids is not None:
            yield from self.listed_ids.chunks


def edge_columns(manifest: Manifest, nodes: str) -> dict[str, list[str]]:
    """The columns that hold ids of a node table, by edge table. Edges that name no node table mean the only one."""
    node_tables = [name for name, entry in manifest.tables.items() if entry.id and not entry.edges]
    meant = (nodes, None) if node_tables == [nodes] else (nodes,)
    ends = {name: entry.edges for name, entry in manifest.tables.items() if entry.edges}
    pairs = {name: [(each.src, each.src_table), (each.dst, each.dst_table)] for name, each in ends.items()}
    columns = {name: [column for column, table in both if table in meant] for name, both in pairs.items()}
    return {name: held for name, held in columns.items() if held}


def run_spans(entry: TableEntry, names: Sequence[str]) -> list[range]:
    """The rows of the named runs."""
    return [rows for run, rows in entry.run_spans() if run.name in names]


def _slices(arrays: Iterable[pa.Array], parts: list[range]) -> Iterator[pa.Array]:
    first = 0
    for array in arrays:
        yield from (array[part.start : part.stop] for part in overlaps(parts, range(first, first + len(array))))
        first += len(array)


def shard_ids(table: OutputTable, shard: Shard) -> Iterator[pa.Array]:
    """A shard's ids. If they count up by one, the manifest tells them and the file is not read."""
    if shard.first_id is None:
        yield from (batch.column(0) for batch in column_batches(table, shard, [str(table.entry.id)]))
        return
    dtype = np.int64 if shard.first_id + shard.rows <= 2**63 else np.uint64
    for start in range(0, shard.rows, _RANGE_ROWS):
        yield pa.array(np.arange(start, min(start + _RANGE_ROWS, shard.rows), dtype=dtype) + dtype(shard.first_id))
