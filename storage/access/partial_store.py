"""Stores of some of a table's shards. They never touch the others, which may even be absent."""

import copy
from collections.abc import Iterable
from typing import Any

from ..output.folder import OutputTable
from ..output.manifest import Shard
from .mapping import MAX_MAPPED
from .rowstore import RowStore, replaced, shards_digest, tables_of_versions
from .streamed_store import StreamedStore


def with_shards(table: OutputTable, shards: Iterable[Shard]) -> OutputTable:
    """The table as if it had only these shards, and only the runs that list them."""
    paths, runs = {shard.path for shard in shards}, []
    # A shard that a compaction wrote may have the nulls of other runs than its own.
    nulls = {"null_columns": table.entry.null_columns} if table.entry.shares_shards else {}
    for run in table.entry.runs:
        if kept := [shard for shard in run.shards if shard.path in paths]:
            runs.append(run.model_copy(update={"shards": kept, "rows": sum(shard.rows for shard in kept), **nulls}))
    part = copy.copy(table)
    part.entry = table.entry.model_copy(update={"runs": runs, "rows": sum(run.rows for run in runs)})
    return part


class PartialStore(RowStore):
    """A `RowStore` of the result of `with_shards`. Rows are numbered through those shards alone."""

    def __init__(self, table: OutputTable) -> None:
        self._open(table, None, MAX_MAPPED)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.table.output.folder, self.table.name, self.fit.fit_id, self.shards

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        folder, name, fit_id, shards = state
        for table in tables_of_versions(folder, name):
            part = with_shards(table, shards)
            if part.entry.fit_id != fit_id or shards_digest(part.entry.shards) == shards_digest(shards):
                return self._open(part, fit_id, MAX_MAPPED)
        raise replaced(folder)


class PartialStreamedStore(PartialStore, StreamedStore):
    """A `StreamedStore` of the result of `with_shards`."""
