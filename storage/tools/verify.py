"""Checking a whole output: checksums, cached files, ids, edges, and if asked every column against the input."""

import contextlib
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import BadValueError, ConfigError, DataError
from ..access.cache import cached_paths, copy_name
from ..access.edges import check_edges
from ..access.id_table import IdTable
from ..access.ids import IdIndex
from ..access.index_plan import IndexPlan, plan_index, plan_single_table
from ..access.mapping import is_arrow_file, map_file
from ..access.rowstore import RowStore
from ..access.streaming import RowStream
from ..base.batches import bad_value_message
from ..base.columns import is_vector, plain_array
from ..base.consecutive import ConsecutiveIds
from ..errors import ShardError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.gigl import shard_columns
from ..output.manifest import Shard
from ..output.run_input import RunInput
from ..sources import Piece, Source, open_source
from ..sources.chunks.staged import StagedSource
from ..sources.options import SIDE_FILE_OPTIONS
from ..sources.tables import TableSource, table_kind
from ..table.packing import RowParser, batch_rows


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
                _check_source(table, source, side_files)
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
        if not all(map(_same, map(plain_array, copy.slice(first, len(batch)).columns), batch.columns)):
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


def _same(a: pa.Array, b: pa.Array) -> bool:
    """Equality of two arrays of one type and length, in which NaN equals NaN at any depth."""
    if a.equals(b):
        return True
    if pa.types.is_union(a.type):
        return repr(a.to_pylist()) == repr(b.to_pylist())
    if not a.is_null().equals(b.is_null()):
        return False
    a, b = a.drop_null(), b.drop_null()
    if pa.types.is_floating(a.type):
        return np.array_equal(a.to_numpy(), b.to_numpy(), equal_nan=True)
    if pa.types.is_struct(a.type):
        return all(map(_same, a.flatten(), b.flatten()))
    if pa.types.is_map(a.type):
        entries = pa.list_(pa.struct([a.type.key_field, a.type.item_field]))
        return _same(a.cast(entries), b.cast(entries))
    return (
        is_vector(a.type)
        and pc.list_value_length(a).equals(pc.list_value_length(b))
        and _same(a.flatten(), b.flatten())
    )


def _check_source(table: OutputTable, paths: Sequence[str], side_files: Mapping[str, str]) -> None:
    runs = files.parallel_map(table.run_input, table.entry.runs)
    for staged in (run.source for run in runs if isinstance(run.source, StagedSource)):
        staged.require_order(table.output.folder)
    for role in side_files:
        if not getattr(table.entry, role):
            raise ConfigError(f"--{role}-file: {table.output.folder} was packed with no {role}.")
        if len(runs) > 1:
            raise ConfigError(f"--{role}-file cannot be used, since {table.output.folder} has several runs.")
    groups = [runs] if paths else [list(group) for _, group in groupby(runs, lambda run: run.source_kind)]
    reopened = [pair for group in groups for pair in _reopened(group, paths, side_files, table.output.folder)]
    with contextlib.closing(_Comparison(table)) as comparison:
        for run, source in reopened:
            survey = source.survey(run.roles)
            for name in run.spec.input_schema.names:
                if name not in survey.schema.names:
                    first = source.fragments[0].path
                    raise DataError(f"{first} has no column {name!r}, so it is not the source of this output.")
            for piece in survey.pieces:
                comparison.add(run, source, piece)
        comparison.finish()


def _reopened(
    runs: list[RunInput], paths: Sequence[str], side_files: Mapping[str, str], output: str
) -> list[tuple[RunInput, Source[Any]]]:
    """The sources to compare the runs' rows with, each with the record of how to read it."""
    last, kinds = runs[-1], {run.source_kind for run in runs}
    packed_table = last.source_kind if isinstance(last.source, TableSource) else None
    if paths and (len(kinds) > 1 or table_kind(paths) != packed_table):  # Another kind of source, with all the rows.
        sides = {f"{role}_file": path for role, path in side_files.items()}
        options = last.input_options.without("snapshot", "where", *SIDE_FILE_OPTIONS).replace(**sides)
        sources = [open_source(paths, options, output)]
    else:
        sources = last.source.reopen([run.source for run in runs], last.roles, paths, side_files, output)
    if len(sources) < len(runs):  # One source holds the rows of all runs, and is read as the last run read.
        skip = any(run.on_bad_row == "skip" for run in runs)
        runs = [last.model_copy(update={"on_bad_row": "skip" if skip else "fail"})]
    return list(zip(runs, sources, strict=True))


class _Comparison:
    """Packs the source again, piece by piece, and compares its rows with those of the shards."""

    def __init__(self, table: OutputTable) -> None:
        self._table, self._fit, self._stored = table, table.fit(), RowStream(table, table.columns)
        self._sparse = {field.name: part.name for part in self._fit.sparse for field in part.fields(part.name)}
        self._rows = self._rejected = 0

    def add(self, run: RunInput, source: Source[Any], piece: Piece[Any]) -> None:
        spec, entry, first = run.spec, self._table.entry, 0
        parser = RowParser(spec, self._fit, skip=run.on_bad_row == "skip")
        columns = shard_columns(spec, self._fit, entry.format)
        for batch in source.read(piece, spec.input_schema, batch_rows(spec.layout.width)):
            try:
                rows, rejected = parser.parse(batch.data, batch.problems)
                assert rows.packed is not None
                places = np.delete(np.arange(len(batch.data)), [problem.row for problem in rejected])
                if self._rows + len(places) > entry.rows:
                    raise DataError(f"the source has more rows than the output's {entry.rows:,}.")
                if len(places) and (differences := list(self._differences(columns.batch(rows), rows.packed))):
                    row, column, problem = min(differences)
                    raise BadValueError(places[row], column, problem)
            except BadValueError as bad:
                raise DataError(bad_value_message(source.row_location(piece, first + bad.row), bad)) from None
            first += len(batch.data)
            self._rows += len(places)
            self._rejected += len(rejected)

    def _differences(self, wanted: pa.RecordBatch, codes: np.ndarray) -> Iterator[tuple[int, str, str]]:
        """The first differing row, the name and the problem, for the dense features and for each other column."""
        packed, others = self._stored.take(np.arange(self._rows, self._rows + len(wanted)))
        for row in np.flatnonzero((codes != packed).any(axis=1))[:1].tolist():
            pair = self._fit.codec.decode(np.stack([packed[row], codes[row]])).view(np.int32)
            name = self._fit.feature_names[(pair[0] != pair[1]).argmax()]
            yield row, name, f"the value encodes differently from row {self._rows + row} of the output."
        for name in others.column_names:
            source, stored = wanted.column(name), plain_array(others.column(name))
            if _same(source, stored):
                continue
            row = _first_difference(source, stored)
            place = f"row {self._rows + row} of the output"
            if name in self._sparse:
                yield row, self._sparse[name], f"the entries differ from those in {place}."
            elif name in self._fit.vocabularies:
                yield row, name, f"the source's code is {_shown(source, row)}, but {place} has {_shown(stored, row)}."
            else:
                yield row, name, f"the source has {_shown(source, row)}, but {place} has {_shown(stored, row)}."

    def finish(self) -> None:
        entry = self._table.entry
        if self._rows != entry.rows:
            raise DataError(f"the source has {self._rows:,} rows, but the output has {entry.rows:,}.")
        if self._rejected > (skipped := sum(run.rejected for run in entry.runs)):
            raise DataError(f"the source has {self._rejected:,} bad rows, but the job skipped only {skipped:,}.")

    def close(self) -> None:
        self._stored.close()


def _first_difference(a: pa.Array, b: pa.Array) -> int:
    return bisect_left(range(len(a)), True, key=lambda row: not _same(a[: row + 1], b[: row + 1]))


def _shown(array: pa.Array, row: int) -> str:
    """Through Arrow, since Python's types cannot hold every value."""
    text = " ".join(array[row : row + 1].to_string(skip_new_lines=True).split())
    text = text[1:-1] if text.startswith("[") else text
    return text if len(text) <= 80 else f"{text[:80]}…"
