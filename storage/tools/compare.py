"""Comparing a table with its input, for `verify --source`."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import BadValueError, ConfigError, DataError
from ..access.rowstore import RowStore
from ..access.streaming import RowStream
from ..base.batches import bad_value_message
from ..base.columns import is_vector, plain_array
from ..base.spans import mask_of
from ..filesystems import files
from ..output.folder import OutputTable
from ..output.gigl import shard_columns
from ..output.manifest import DroppedRun, History, Run, spans_of
from ..output.run_input import RunInput
from ..sources import Piece, Source, open_source
from ..sources.chunks.staged import StagedSource
from ..sources.files.source import FileSource
from ..sources.options import SIDE_FILE_OPTIONS
from ..sources.tables import TableSource, table_kind
from ..table.packing import RowParser, batch_rows


class _Reading(NamedTuple):
    """What the source is taken to hold: the input of these runs, with or without the rows that they have lost."""

    runs: History
    has_deleted: bool = True
    by_id: bool = False
    """Whether it may hold any of the removed rows. Those are then known by their ids, and not by their places."""


def check_source(table: OutputTable, paths: Sequence[str], side_files: Mapping[str, str]) -> None:
    """Raise `DataError` unless the table has the source's rows, other than those that were removed from it."""
    faults = []
    for reading in _readings(table, is_named=bool(paths)):
        try:
            return _compare(table, reading, paths, side_files)
        except DataError as fault:
            faults.append(fault)
    raise faults[0]


def _readings(table: OutputTable, is_named: bool) -> Iterator[_Reading]:
    """The likeliest first. A folder may still have dropped runs' files, and an erasure may have reached it too."""
    entry, histories = table.entry, list[History]()
    if is_named and entry.dropped_runs:
        histories += [
            [run for run in entry.history() if isinstance(run, Run) or _is_in_place(table, run)],
            entry.history(),
        ]
    histories.append([*entry.runs])
    for index, history in enumerate(histories):
        if history not in histories[:index]:
            yield _Reading(history)
            if any(run.deleted for run in entry.runs):
                yield _Reading(history, has_deleted=False)
    if entry.removed_rows and entry.id:
        yield _Reading([*entry.runs], by_id=True)


def _is_in_place(table: OutputTable, run: DroppedRun) -> bool:
    source = table.run_input(run).source
    return isinstance(source, FileSource) and all(files.is_file(file.path) for file in source.fragments)


class _Skipped:
    """Which of the source's good rows the table is not meant to have. `count` is their number."""

    def __init__(self, table: OutputTable, reading: _Reading) -> None:
        rows, self._dropped, first = [np.zeros(0, np.int64)], list[range](), 0
        for run in reading.runs:
            if isinstance(run, DroppedRun):
                self._dropped.append(range(first, first := first + run.packed_rows))
                continue
            removed = table.removed_rows(run)
            is_held = np.where(removed["is_deleted"].to_numpy(), reading.has_deleted, True)
            rows.append((first + removed["row"].to_numpy() - np.cumsum(~is_held))[is_held])
            first += run.rows + int(is_held.sum())
        self._rows, self.count = np.concatenate(rows), first - table.entry.rows

    def kept(self, first: int, count: int) -> np.ndarray:
        """Those of `count` rows from `first` on that the table has, counted from `first`."""
        is_kept = ~mask_of(self._dropped, range(first, first + count))
        is_kept[self._rows[slice(*np.searchsorted(self._rows, [first, first + count]))] - first] = False
        return np.flatnonzero(is_kept)


def _compare(table: OutputTable, reading: _Reading, paths: Sequence[str], side_files: Mapping[str, str]) -> None:
    runs = files.parallel_map(table.run_input, reading.runs)
    for staged in (run.source for run in runs if isinstance(run.source, StagedSource)):
        staged.require_order(table.output.folder)
    for role in side_files:
        if not getattr(table.entry, role):
            raise ConfigError(f"--{role}-file: {table.output.folder} was packed with no {role}.")
        if len(runs) > 1:
            raise ConfigError(f"--{role}-file cannot be used, since {table.output.folder} has several runs.")
    groups = [runs] if paths else [list(group) for _, group in groupby(runs, lambda run: run.source_kind)]
    reopened = [pair for group in groups for pair in _reopened(group, paths, side_files, table.output.folder)]
    with contextlib.closing(_Comparison(table, reading)) as comparison:
        spans = spans_of(table.entry.runs) if reading.by_id and len(reopened) == len(runs) else None
        for index, (run, source) in enumerate(reopened):
            comparison.span = spans[index] if spans else range(table.entry.rows)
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

    def __init__(self, table: OutputTable, reading: _Reading) -> None:
        self._skipped, self._most_rejected = _Skipped(table, reading), sum(run.rejected for run in reading.runs)
        self._table, self._fit, self._stored = table, table.fit(), RowStream(table, table.columns)
        self._sparse = {field.name: part.name for part in self._fit.sparse for field in part.fields(part.name)}
        self._rows = self._source_rows = self._rejected = 0
        self._index = RowStore(table.output, table.name).index if reading.by_id else None
        self.span = range(table.entry.rows)
        """When rows are known by their ids: those that the current source is to have."""

    def _kept(self, data: pa.RecordBatch) -> np.ndarray:
        """Those of the source's next good rows that the table is meant to have."""
        if self._index is None:
            return self._skipped.kept(self._source_rows, len(data))
        rows = self._index.find(plain_array(data.column(self._table.entry.id)))
        return np.flatnonzero((rows >= self.span.start) & (rows < self.span.stop))

    def add(self, run: RunInput, source: Source[Any], piece: Piece[Any]) -> None:
        spec, entry, first = run.spec, self._table.entry, 0
        parser = RowParser(spec, self._fit, skip=run.on_bad_row == "skip")
        columns = shard_columns(spec, self._fit, entry.format)
        for batch in source.read(piece, spec.input_schema, batch_rows(spec.layout.width)):
            try:
                rows, rejected = parser.parse(batch.data, batch.problems)
                assert rows.packed is not None
                places = np.delete(np.arange(len(batch.data)), [problem.row for problem in rejected])
                kept = self._kept(rows.data)
                self._source_rows += len(places)
                if self._rows + len(kept) > entry.rows:
                    raise DataError(f"the source has more rows than the output's {entry.rows:,}{self._removed}.")
                wanted, codes = columns.batch(rows), rows.packed
                if len(kept) < len(places):
                    wanted, codes, places = wanted.take(kept), codes[kept], places[kept]
                if len(places) and (differences := list(self._differences(wanted, codes))):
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
            if is_same(source, stored):
                continue
            row = _first_difference(source, stored)
            place = f"row {self._rows + row} of the output"
            if name in self._sparse:
                yield row, self._sparse[name], f"the entries differ from those in {place}."
            elif name in self._fit.vocabularies:
                yield row, name, f"the source's code is {_shown(source, row)}, but {place} has {_shown(stored, row)}."
            else:
                yield row, name, f"the source has {_shown(source, row)}, but {place} has {_shown(stored, row)}."

    @property
    def _removed(self) -> str:
        return f" and the {self._skipped.count:,} that were removed from it" if self._skipped.count else ""

    def finish(self) -> None:
        entry = self._table.entry
        if self._rows != entry.rows or self._source_rows > entry.rows + self._skipped.count:
            raise DataError(
                f"the source has {self._source_rows:,} rows, but the output has {entry.rows:,}{self._removed}."
            )
        if self._rejected > self._most_rejected:
            raise DataError(
                f"the source has {self._rejected:,} bad rows, but the job skipped only {self._most_rejected:,}."
            )

    def close(self) -> None:
        self._stored.close()


def _first_difference(a: pa.Array, b: pa.Array) -> int:
    return bisect_left(range(len(a)), True, key=lambda row: not is_same(a[: row + 1], b[: row + 1]))


def _shown(array: pa.Array, row: int) -> str:
    """Through Arrow, since Python's types cannot hold every value."""
    text = " ".join(array[row : row + 1].to_string(skip_new_lines=True).split())
    text = text[1:-1] if text.startswith("[") else text
    return text if len(text) <= 80 else f"{text[:80]}…"


def is_same(a: pa.Array, b: pa.Array) -> bool:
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
        return all(map(is_same, a.flatten(), b.flatten()))
    if pa.types.is_map(a.type):
        entries = pa.list_(pa.struct([a.type.key_field, a.type.item_field]))
        return is_same(a.cast(entries), b.cast(entries))
    return (
        is_vector(a.type)
        and pc.list_value_length(a).equals(pc.list_value_length(b))
        and is_same(a.flatten(), b.flatten())
    )
