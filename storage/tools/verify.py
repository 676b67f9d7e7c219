"""Checking a whole output: checksums, cached files, ids, edges, and if asked every column against the input."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from ...quantization.errors import ConfigError, DataError
from ..access.cache import cached_paths, copy_name
from ..access.edges import check_edges
from ..access.id_table import IdTable
from ..access.ids import IdIndex
from ..access.index_plan import IndexPlan, plan_index, plan_single_table
from ..access.mapping import is_arrow_file, map_file
from ..access.rowstore import RowStore
from ..base.columns import plain_array
from ..base.consecutive import ConsecutiveIds
from ..errors import ShardError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.manifest import Shard
from .compare import check_source, is_same


def verify(
    output: Output,
    *,
    source: Sequence[str] | None = None,
    allow_duplicates: bool = False,
    id_file: str | None = None,
    label_file: str | None = None,
) -> list[str]:
    """Every fault found. A cached file that differs from the shards is a fault, and is removed.

    `source` names the input to compare with; empty means what the job read. `id_file` and `label_file`
    replace those that the job read.
    """
    side_files = {role: path for role, path in (("id", id_file), ("label", label_file)) if path}
    if side_files and source is None:
        raise ConfigError("--id-file and --label-file go with --source.")
    if (source or side_files) and len(output.manifest.tables) > 1:
        raise ConfigError("for an output of several tables, give --source without a path.")
    faults: list[str] = []
    for table in output.tables():
        for path in dict.fromkeys(table.entry.metadata_paths()):
            try:
                output.check(path)
            except DataError as error:
                faults += [] if output.is_superseded(path) else [str(error)]
        for shard in table.entry.shards:
            with _collecting(faults):
                table.check_checksum(shard)
    if faults:
        return faults
    for table in output.tables():
        with _collecting(faults):
            table.fit()
            if table.entry.runs:
                _check_rows(table, allow_duplicates, faults)
    for table in output.tables():  # Edges are looked up in the cached indexes, which are now checked.
        if table.entry.edges and table.entry.runs:
            with _collecting(faults):
                check_edges(output, table.name)
        if source is not None:
            table.require_rows()
            with _collecting(faults):
                check_source(table, source, side_files)
    return list(dict.fromkeys(faults))


@contextlib.contextmanager
def _collecting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        faults.append(str(error))


def _check_rows(table: OutputTable, allow_duplicates: bool, faults: list[str]) -> None:
    """Check the shards' stamps and row counts, the ids, and the cached files that readers would use."""
    store, entry = RowStore(table.output, table.name), table.entry
    for shard in entry.shards:
        for path in cached_paths(table.output.folder, copy_name(shard, entry.fit_id), is_arrow_file):
            if not _is_true_copy(table, shard, path):
                faults.append(_discard(path, f"copy of {table.output.path(shard.path)}"))
    if not entry.id:
        for _ in table.all_batches([]):
            pass
        return
    plan, single_table = plan_index(entry), plan_single_table(entry)
    indexed = {shard.path for part in plan.parts for shard in part.shards}
    for shard in entry.shards:
        if shard.path not in indexed:
            for _ in _ids(table, shard):
                pass
    if plan != single_table and any(cached_paths(table.output.folder, store.index_name, IdTable.is_whole)):
        with _fresh_index(table, single_table, faults):
            pass
    with _fresh_index(table, plan, faults) as index:
        if not allow_duplicates:
            store.check_unique(index)


def _ids(table: OutputTable, shard: Shard) -> Iterator[pa.Array]:
    """A shard's ids. Raises `ShardError` at the end unless they count up from its `first_id`, if it has one."""
    consecutive = ConsecutiveIds()
    for batch in filter(len, table.batches(shard, [str(table.entry.id)])):
        consecutive.add(batch.column(0))
        yield batch.column(0)
    if shard.first_id not in (None, consecutive.first):
        raise table.damaged(shard, f"does not have the consecutive ids from {shard.first_id} that the manifest lists")


@contextlib.contextmanager
def _fresh_index(table: OutputTable, plan: IndexPlan, faults: list[str]) -> Iterator[IdIndex]:
    """Build the id index in a temporary folder, and discard the cached files that differ from it."""

    def obtain(name: str, write: Callable[[Path], None]) -> Path:
        write(fresh := Path(folder, name))
        for path in cached_paths(table.output.folder, name, IdTable.is_whole):
            if files.file_checksum(str(path)) != files.file_checksum(str(fresh)):
                faults.append(_discard(path, "id index"))
        return fresh

    with tempfile.TemporaryDirectory() as folder:
        yield IdIndex.open(plan, table.entry.shard_schema.field(table.entry.id).type, partial(_ids, table), obtain)


def _is_true_copy(table: OutputTable, shard: Shard, path: Path) -> bool:
    if table.entry.format == "arrow":
        return files.file_checksum(str(path)) == shard.checksum
    try:
        batches = [table.checked(shard, batch) for batch in map_file(table, shard, str(path))]
    except ShardError:
        return False
    copy, first = pa.Table.from_batches(batches, table.entry.shard_schema), 0
    for batch in filter(len, table.batches(shard)):
        if not all(map(is_same, map(plain_array, copy.slice(first, len(batch)).columns), batch.columns)):
            return False
        first += len(batch)
    return True


def _discard(path: Path, what: str) -> str:
    fault = f"{path}, the cached {what}, is damaged, so readers that used it may have got wrong values."
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        return f"{fault} Delete it: verify could not ({error.strerror})."
    return f"{fault} It has been removed. Restart those readers, and they build it again."
