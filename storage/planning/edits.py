"""Planning a delete or a compaction."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from ...quantization.errors import ConfigError, did_you_mean, listing
from ..editing.context import EditContext, edge_columns
from ..editing.dry_run import MemoryArrays, foresee
from ..editing.merging import merged_groups
from ..filesystems import files
from ..job.edit import Edit, Outcome, TableEdit
from ..job.folder import JOB_DIGITS, JobFolder
from ..job.plan import Plan, parse_plan
from ..job.publish import publish
from ..output.folder import Output, OutputTable
from ..output.gigl import shard_columns
from ..output.shards import shard_format
from ..sources import InputOptions
from ..sources.options import Patterns
from .job import Job, next_folder
from .listed_ids import ListedIds, listed_ids


@dataclass
class PendingEdit:
    """An edit of `base` for which nothing has been written."""

    base: Output
    edit: Edit
    ids: ListedIds | None = None

    def foresee(self) -> Outcome:
        """What the edit would do."""
        ids = pa.chunked_array([self.ids.values]) if self.ids else None
        return foresee(EditContext(self.edit, self.base, MemoryArrays(), listed_ids=ids))

    def finish_last_commit(self) -> None:
        """The manifest's job may have been killed just after its commit."""
        JobFolder(self.base.folder, self.base.manifest.job).confirm()
        publish(self.base.folder, self.base.manifest)

    def save(self) -> Job:
        """Save the plan, or find that of an earlier attempt."""
        base, ids = self.base, _arrow_file(self.ids.values) if self.ids else b""
        # The manifest's content is a salt: once it is cleaned away, the job's name cannot confirm a guess of the ids.
        facts = version("featpack").encode() + self.edit.model_dump_json().encode() + base.content + ids
        folder = JobFolder(base.folder, hashlib.sha256(facts).hexdigest()[:JOB_DIGITS])
        while not folder.enter("running"):
            folder = next_folder(folder)
        folder.write(folder.previous_manifest, base.content)
        if ids:
            folder.write(folder.ids, ids)
        plan = Plan(
            job=folder.job,
            request=base.manifest.request,  # So that a rerun of the job that packed the rows finds its work done.
            output=base.folder,
            base=files.checksum(base.content),
            pack=False,
            append=True,
            run_name=folder.job,
            config=base.manifest.config,
            tables=[],
            units=[],
            edit=self.edit,
        )
        folder.claim(folder.plan, plan)
        if (result := folder.read_result()) and result.status:
            folder.delete(folder.result)
        content = files.read_bytes(folder.path(folder.plan))
        return Job(parse_plan(content), files.checksum(content), [])


def _arrow_file(ids: pa.Array) -> bytes:
    table, sink = pa.table({"id": ids}), io.BytesIO()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _tables(base: Output, name: str | None) -> list[OutputTable]:
    tables = [base.table(name)] if name is not None else [table for table in base.tables() if table.entry.runs]
    (tables or base.tables())[0].require_rows()
    return tables


def _edit(base: Output, tables: list[TableEdit], **keys: Any) -> Edit:
    return Edit(tables=tables, units=sum(len(entry.shards) for entry in base.manifest.tables.values()), **keys)


def plan_delete_ids(
    base: Output, table: str | None, ids: Any, column: str | None, options: InputOptions, with_edges: bool
) -> PendingEdit:
    """`ids` are a path or the ids themselves. `column` holds them in a file of several, if not the id column's name."""
    tables = [each for each in _tables(base, table) if each.entry.id]
    if not tables:
        raise ConfigError(
            f"{base.folder} was packed without --id, so its rows have no ids. Delete whole runs with --run."
        )
    if len(tables) > 1:
        raise ConfigError(f"the tables {listing(each.name for each in tables)} all have ids. Name one with --table.")
    entry = tables[0].entry
    listed = listed_ids(ids, entry.shard_schema.field(entry.id).with_name(column or entry.id), options)
    edits = [TableEdit(name=tables[0].name, ids="file")] * bool(len(listed.values))
    return PendingEdit(
        base, _edit(base, edits, listed_ids=len(listed.values), header=listed.header, with_edges=with_edges), listed
    )


def plan_delete_runs(base: Output, table: str | None, names: Sequence[str], with_edges: bool) -> PendingEdit:
    """`names` may be globs. One that was deleted before is no error, so that the command can be repeated."""
    tables, edits = _tables(base, table), []
    known = list(dict.fromkeys(run.name for each in tables for run in each.entry.history()))
    for name in (name for name in names if not any(each in Patterns(name) for each in known)):
        live = dict.fromkeys(run.name for each in tables for run in each.entry.runs)
        raise ConfigError(
            f"--run: {base.folder} has no run {name!r}.{did_you_mean(name, live)} Its runs are {listing(live)}."
        )
    patterns = Patterns(*(name for name in names if name not in known))
    for each in tables:
        if dropped := [run.name for run in each.entry.runs if run.name in names or run.name in patterns]:
            if len(dropped) == len(each.entry.runs):
                emptied = f"the table {each.name}" if len(base.manifest.tables) > 1 else base.folder
                raise ConfigError(
                    f"--run: that would leave {emptied} with no run. "
                    "Append the new rows first, or remove the whole output."
                )
            has_edges = each.entry.id and edge_columns(base.manifest, each.name)
            edits.append(TableEdit(name=each.name, ids="runs" if has_edges else None, dropped_runs=dropped))
    return PendingEdit(base, _edit(base, edits, with_edges=with_edges))


def plan_compaction(base: Output, table: str | None, shard_bytes: int, format: str | None, lean: bool) -> PendingEdit:
    """The edit has only the tables that change."""
    edits, weight = [], 0
    for each in _tables(base, table):
        entry = each.entry
        edit = TableEdit(
            name=each.name, shard_bytes=shard_bytes, format=None if format == entry.format else format, lean=lean
        )
        if edit.format:
            columns = shard_columns(each.run_input(entry.runs[-1]).spec, each.fit(), edit.format)
            try:
                shard_format(edit.format).check(columns.written_schema)
            except ConfigError as error:
                problem = str(error).partition(" exactly.")[0]
                raise ConfigError(f"{problem} exactly. Use --format arrow or parquet.") from None
        shards, groups = entry.shards, merged_groups(entry, edit)
        if groups or edit.format or (lean and not all(run.lean for run in entry.runs)):
            edits.append(edit)
            weight += sum(shards[number].bytes for group in groups for number in group)
    return PendingEdit(base, _edit(base, edits, weight=weight))
