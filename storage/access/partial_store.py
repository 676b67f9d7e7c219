"""Stores of some of a table's shards. They never touch the others, which may even be absent."""

import copy
from collections.abc import Iterable
from typing import Any

from ..errors import ManifestError
from ..output.folder import Output, OutputTable
from ..output.manifest import Shard
from .mapping import MAX_MAPPED
from .rowstore import RowStore
from .streamed_store import StreamedStore


def with_shards(table: OutputTable, shards: Iterable[Shard]) -> OutputTable:
    """The table as if it had only these shards, and only the runs that wrote them."""
    paths, runs = {shard.path for shard in shards}, []
    for run in table.entry.runs:
        if kept := [shard for shard in run.shards if shard.path in paths]:
            runs.append(run.model_copy(update={"shards": kept, "rows": sum(shard.rows for shard in kept)}))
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
        self._open(with_shards(Output(folder).table(name), shards), fit_id, MAX_MAPPED)
        if [shard.checksum for shard in self.shards] != [shard.checksum for shard in shards]:
            raise ManifestError(f"{folder} was replaced after this store was opened. Open it again.")


class PartialStreamedStore(PartialStore, StreamedStore):
    """A `StreamedStore` of the result of `with_shards`."""
