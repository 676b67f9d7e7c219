"""The first step of an edit: finding the rows that have certain ids."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..access.edges import node_rows
from ..access.scans import column_batches
from ..base.spans import overlaps
from ..job.edit import Search, TableEdit
from .context import EditContext, run_spans, shard_ids


def list_searches(context: EditContext) -> list[Search]:
    """The shards that may hold rows to remove."""
    return [search for edit in context.edit.tables if edit.ids for search in _searches(context, edit)]


def _searches(context: EditContext, edit: TableEdit) -> Iterator[Search]:
    if (table := context.table(edit.name)) is None:
        return
    entry, name = table.entry, edit.name
    dropped = run_spans(entry, edit.dropped_runs)
    for number, (_, rows) in enumerate(entry.shard_spans()):
        if sum(map(len, overlaps(dropped, rows))) < len(rows):
            yield Search(table=name, shard=number, columns=[str(entry.id)], ids_of=name)
    if edit.ids == "new":
        is_last = entry.span_of(str(edit.new_run)).stop == entry.rows
        if edit.guarded_run or (edit.later_wins and not is_last):
            for number in range(len(context.new_runs[name].shards)):
                yield Search(table=name, shard=number, is_new=True, columns=[str(entry.id)], ids_of=name)
        return
    for edges, columns in context.edge_columns(name).items():
        for number in range(len(table.output.table(edges).entry.shards)):
            yield Search(table=edges, shard=number, columns=columns, ids_of=name)


def search_shard(context: EditContext, search: Search) -> Search:
    """The search with its hits."""
    edit = context.edit.of(search.ids_of)
    assert edit
    index, kind, rows, ids, first = context.index(edit), context.id_type(edit), [], [], 0
    for columns in _key_columns(context, search):
        for column in columns:
            found = node_rows(index, kind, column)
            if len(hit := np.flatnonzero(found >= 0)):
                rows.append(first + hit)
                ids.append(found[hit])
        first += len(columns[0])
    if not rows:
        return search
    return search.model_copy(update={"hits": context.arrays.save(rows=np.concatenate(rows), ids=np.concatenate(ids))})


def _key_columns(context: EditContext, search: Search) -> Iterator[list[pa.Array]]:
    if search.is_new:
        run = context.new_runs[search.table]
        return ([ids] for ids in run.ids(run.shards[search.shard]))
    table = context.table(search.table)
    assert table
    shard = context.shards(search.table)[search.shard]
    if search.table == search.ids_of:
        return ([ids] for ids in shard_ids(table, shard))
    return (batch.columns for batch in column_batches(table, shard, list(dict.fromkeys(search.columns))))
