"""The second step of an edit: from the hits to the rows that go and the shards to rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from ...quantization.errors import ConfigError, DataError, FeatpackError
from ..base.batches import shown
from ..base.spans import is_within
from ..job.edit import Decision, Rewrite, RunRemoval, Search, TableChange, TableDecision, TableEdit
from ..output.manifest import Shard, TableEntry, spans_of
from .context import EditContext, run_spans
from .merging import merged_groups
from .search import list_searches

_NO_ROWS = np.zeros(0, np.int64)


def decide(context: EditContext, searches: Iterable[Search]) -> Decision:
    """Raises `ConfigError` or `DataError` if the edit must not go ahead. Memory grows with the hits alone."""
    return _Decider(context, searches).decision()


def _between(rows: np.ndarray, span: range) -> np.ndarray:
    """Those of the ascending rows that are in the span, counted from its start."""
    start, stop = np.searchsorted(rows, [span.start, span.stop])
    return rows[start:stop] - span.start


class _Decider:
    def __init__(self, context: EditContext, searches: Iterable[Search]) -> None:
        self._context, self._rewrites, self._not_found = context, list[Rewrite](), list[int]()
        self._searches = defaultdict[tuple[str, str, bool], dict[int, str]](dict)
        expected = {(each.ids_of, each.table, each.is_new, each.shard) for each in list_searches(context)}
        for search in searches:
            expected.discard((search.ids_of, search.table, search.is_new, search.shard))
            if search.hits:
                self._searches[search.ids_of, search.table, search.is_new][search.shard] = search.hits
        if expected:
            raise FeatpackError(f"the runner gave no result for {len(expected):,} of the shards to search.")
        self._removed = defaultdict[tuple[str, bool], np.ndarray](lambda: _NO_ROWS)
        """The ascending rows that go by their ids, by table and by whether they are of its new run."""

    def decision(self) -> Decision:
        edits = {edit.name: edit for edit in self._context.edit.tables}
        for edit in edits.values():
            if edit.ids and self._context.table(edit.name):
                {"file": self._delete_listed, "runs": self._delete_runs, "new": self._supersede}[edit.ids](edit)
        edits |= {name: TableEdit(name=name) for name, _ in self._removed if name not in edits}
        tables = {name: self._table_decision(edit) for name, edit in edits.items()}
        return Decision(tables=tables, rewrites=self._rewrites, not_found=self._not_found)

    def _entry(self, name: str) -> TableEntry:
        table = self._context.table(name)
        assert table
        return table.entry

    def _hits(self, ids_of: str, table: str, is_new: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows that were hit, counted through the table or its new run, and the numbers of their ids."""
        spans = spans_of(self._context.new_runs[table].shards if is_new else self._context.shards(table))
        rows, ids = [_NO_ROWS], [_NO_ROWS]
        for shard, name in sorted(self._searches[ids_of, table, is_new].items()):
            hits = self._context.arrays.load(name)
            rows.append(hits["rows"] + spans[shard].start)
            ids.append(hits["ids"])
        return np.concatenate(rows), np.concatenate(ids)

    def _delete_listed(self, edit: TableEdit) -> None:
        rows, ids = self._hits(edit.name, edit.name)
        listed, found = self._context.edit.listed_ids, np.zeros(self._context.edit.listed_ids, bool)
        found[ids] = True
        if (path := self._context.edit.header) and found[listed := listed - 1]:
            raise ConfigError(
                f"--ids: the first line of {path} was taken for a header, but it is an id. Pass --no-header."
            )
        self._not_found = np.flatnonzero(~found[:listed]).tolist()
        self._removed[edit.name, False] = rows
        self._delete_edges(edit.name, _NO_ROWS)

    def _delete_runs(self, edit: TableEdit) -> None:
        rows, ids = self._hits(edit.name, edit.name)
        self._delete_edges(edit.name, ids[~is_within(rows, run_spans(self._entry(edit.name), edit.dropped_runs))])

    def _delete_edges(self, nodes: str, staying: np.ndarray) -> None:
        """`staying` are the ids that other rows of the node table still have."""
        for name in self._context.edge_columns(nodes):
            (rows, ids), own = self._hits(nodes, name), self._context.edit.of(name)
            is_dropped = is_within(rows, run_spans(self._entry(name), own.dropped_runs if own else []))
            rows = np.unique(rows[~is_dropped & ~np.isin(ids, staying)])
            if len(rows) and not self._context.edit.with_edges:
                raise ConfigError(
                    f"{len(rows):,} of the edges in the table {name} start or end at these nodes of the table {nodes}, "
                    f"the first in row {rows[0]}, so nothing was deleted. To delete them too, pass --with-edges."
                )
            self._removed[name, False] = np.union1d(self._removed[name, False], rows)

    def _supersede(self, edit: TableEdit) -> None:
        place = self._entry(edit.name).span_of(str(edit.new_run))
        (rows, ids), (new_rows, new_ids) = self._hits(edit.name, edit.name), self._hits(edit.name, edit.name, True)
        if edit.guarded_run and len(unknown := new_rows[~np.isin(new_ids, ids)]):
            _, value = self._context.new_id(edit, int(unknown[0]))
            raise DataError(
                f"packing the input of the run {edit.guarded_run} again could bring back rows that were deleted: the "
                f"output lacks the ids of {len(unknown):,} of the new rows, such as {shown(value.as_py())}. "
                "Make sure that the input no longer has deleted rows, and then pass --restore-deleted."
            )
        if edit.upsert:
            self._removed[edit.name, False] = rows[rows < place.start]
        if edit.later_wins:
            self._removed[edit.name, True] = new_rows[np.isin(new_ids, ids[rows >= place.stop])]

    def _table_decision(self, edit: TableEdit) -> TableDecision:
        new, table = self._context.new_runs.get(edit.name), self._context.table(edit.name)
        added = (new.rows if new else 0) - len(self._removed[edit.name, True])
        decision, first_rewrite = TableDecision(change=TableChange(rows=added, added_rows=added)), len(self._rewrites)
        if table is None:
            return decision
        entry, change, removed = table.entry, decision.change, self._removed[edit.name, False]
        # A run that was dropped returns to its place, which may be within a shard.
        gone = [entry.span_of(edit.new_run)] if edit.new_run else run_spans(entry, edit.dropped_runs)
        if edit.shard_bytes:
            decision.replaced = self._merge(edit, entry)
        else:
            decision.replaced = self._cut(edit.name, False, entry.shards, gone)
        change.shards_replaced, change.shards_written = len(decision.replaced), self._written(first_rewrite)
        for run, span in entry.run_spans():
            if len(rows := _between(removed, span)):
                decision.removals[run.name] = RunRemoval(count=len(rows), rows=self._context.arrays.save(rows=rows))
            if run.name in edit.dropped_runs or (run.name != edit.new_run and 0 < len(rows) == run.rows):
                change.dropped_runs.append(run.name)
        if new and len(rows := self._removed[edit.name, True]):
            self._cut(edit.name, True, new.shards, [])
            decision.removals[str(edit.new_run)] = RunRemoval(
                count=len(rows), rows=self._context.arrays.save(rows=rows)
            )
        change.removed_rows = sum(map(len, gone)) + len(removed)
        change.rows += entry.rows - change.removed_rows
        return decision

    def _written(self, first_rewrite: int) -> int:
        """The number of rewrites from this one on that leave some rows."""
        return sum(rewrite.rows > 0 for rewrite in self._rewrites[first_rewrite:])

    def _cut(self, table: str, is_new: bool, shards: list[Shard], gone: list[range]) -> list[int]:
        """Plan the rewrites of the shards that lose rows or must be split. Returns those shards' numbers."""
        replaced = []
        for number, (shard, span) in enumerate(zip(shards, spans_of(shards), strict=True)):
            removed, parts = _between(self._removed[table, is_new], span), list(_kept_parts(span, gone))
            if not shard.rows or (parts == [range(shard.rows)] and not len(removed)):
                continue
            replaced.append(number)
            for part in parts:
                rows = _between(removed, part) + part.start
                saved = self._context.arrays.save(rows=rows) if len(rows) else None
                self._add(table, number, [shard], part, len(part) - len(rows), is_new=is_new, removed=saved)
        return replaced

    def _merge(self, edit: TableEdit, entry: TableEntry) -> list[int]:
        shards, replaced = entry.shards, list[int]()
        for group in merged_groups(entry, edit):
            sources = shards[group.start : group.stop]
            replaced += group
            if rows := sum(shard.rows for shard in sources):
                self._add(edit.name, group.start, sources, range(rows), rows)
        return replaced

    def _add(
        self,
        table: str,
        first: int,
        sources: list[Shard],
        part: range,
        rows: int,
        *,
        is_new: bool = False,
        removed: str | None = None,
    ) -> None:
        self._rewrites.append(
            Rewrite(
                number=len(self._rewrites),
                table=table,
                first=first,
                is_new=is_new,
                sources=sources,
                start=part.start,
                stop=part.stop,
                rows=rows,
                removed=removed,
            )
        )


def _kept_parts(span: range, gone: list[range]) -> Iterator[range]:
    """The parts of a shard between the spans that go, counted from its start. An empty span splits it too."""
    inside = [part for part in gone if part.start < span.stop and part.stop > span.start]
    bounds = [
        0,
        *(min(max(bound - span.start, 0), len(span)) for part in inside for bound in (part.start, part.stop)),
        len(span),
    ]
    return (range(start, stop) for start, stop in list(pairwise(bounds))[::2] if start < stop)
