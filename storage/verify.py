"""Checking a whole output: checksums, ids, edges, and if asked the codes against the input."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..quantization.errors import BadValueError, ConfigError, DataError
from .ids import IdIndex
from .inputs import Piece, Roles, find_files, place_of, read_piece, survey
from .output import Output, OutputTable
from .packing import RowParser, ShardColumns, batch_rows
from .plan import TablePlan, parse_plan
from .rowstore import RowStore
from .shards import packed_matrix


def verify(output: Output, *, source: Sequence[str] | None = None, allow_duplicates: bool = False) -> list[str]:
    """Every fault found. `source` names the input to compare with; empty means the files that the job read."""
    faults = []
    for table in output.tables():
        checks = [(output.read, path) for path in dict.fromkeys(table.entry.metadata_paths())]
        checks += [(table.check_checksum, shard) for shard in table.entry.shards]  # type: ignore[misc]
        for check, subject in checks:
            try:
                check(subject)
            except DataError as error:
                faults.append(str(error))
    if faults:
        return faults
    for table in output.tables():
        try:
            table.fit()
            if source is not None:
                table.require_rows()
            if table.entry.runs:
                _check_rows(table, source, allow_duplicates)
        except DataError as error:
            faults.append(str(error))
    return faults


def _check_rows(table: OutputTable, source: Sequence[str] | None, allow_duplicates: bool) -> None:
    store = RowStore(table.output, table.name)
    for _ in store.batches([]):  # Opening a shard checks its stamp and its row count.
        pass
    if table.entry.id and not allow_duplicates:
        with tempfile.TemporaryDirectory() as folder:  # A cached index is not evidence.
            store.build_index(Path(folder, "ids"))
            store.check_unique(IdIndex(Path(folder, "ids"), store.schema.field(table.entry.id).type))
    if table.entry.edges and table.entry.edges.src_table:
        from .graph import check_edges

        check_edges(table.output, table.name)
    if source is not None:
        done = 0
        for plan, piece in _pieces(table, source):
            done = _compare(store, plan, piece, done)
        if done != len(store):
            raise DataError(f"the source has {done:,} rows, but the output has {len(store):,}.")


def _pieces(table: OutputTable, source: Sequence[str]) -> Iterator[tuple[TablePlan, Piece]]:
    """The source as it is now, read as the job read it."""
    if source and len(table.output.manifest.tables) > 1:
        raise ConfigError("for an output of several tables, give --source without a path.")
    for run in table.entry.runs[-1:] if source else table.entry.runs:
        plan = next(own for own in table.output.load(parse_plan, run.plan).tables if own.name == table.name)
        spec = plan.spec
        found = find_files(source or [file.path for file in plan.files], table.output.folder)
        roles = Roles(spec.id, spec.label, tuple(spec.passed), tuple(spec.layout.spans), tuple(spec.sparse))
        surveyed = survey(found, plan.reading, roles)
        for name in set(spec.input_schema.names) - set(surveyed.schema.names):
            raise DataError(f"the source has no column {name!r}.")
        yield from ((plan, piece) for piece in surveyed.pieces)


def _compare(store: RowStore, plan: TablePlan, piece: Piece, done: int) -> int:
    """Compare a piece's rows with the store's from row `done` on. Returns the row after them."""
    spec, entry, row = plan.spec, store.table.entry, 0
    parser, columns = (
        RowParser(spec, store.fit, skip=plan.on_bad_row == "skip"),
        ShardColumns(spec, store.fit, entry.format),
    )
    exact = [
        name for name in columns.schema.names if name == spec.id or name not in (*spec.passed, entry.packed_column)
    ]
    for batch in read_piece(piece, spec.input_schema, plan.reading, batch_rows(spec.layout.width)):
        try:
            rows, rejected = parser.parse(batch.data, batch.problems)
            places = np.delete(np.arange(len(batch.data)), [problem.row for problem in rejected])
            if done + len(places) > len(store):
                raise DataError(f"the source has more rows than the output's {len(store):,}.")
            wanted, stored = columns.batch(rows), slice(done, done + len(places))
            differs = packed_matrix(wanted, entry.packed_column) != store.packed(stored)
            for wrong in np.flatnonzero(differs.any(axis=1))[:1]:
                pair = store.codec.decode(np.stack([store.packed(done + wrong), rows.packed[wrong]]))  # type: ignore[index]
                name = store.fit.feature_names[(pair[0].view(np.int32) != pair[1].view(np.int32)).argmax()]
                raise BadValueError(
                    places[wrong], name, f"the value does not give the code in row {done + wrong} of the output."
                )
            held = store.take(exact, stored) if exact else pa.table({})
            for name in exact:
                if not held[name].equals(pa.chunked_array([wanted[name]])):
                    for wrong, (a, b) in enumerate(zip(held[name].to_pylist(), wanted[name].to_pylist(), strict=True)):
                        if repr(a) != repr(b):
                            raise BadValueError(places[wrong], name, f"row {done + wrong} of the output differs.")
        except BadValueError as bad:
            raise DataError(
                f"{place_of(piece, row + bad.row, plan.reading)}, column {bad.column!r}: {bad.problem}"
            ) from None
        row, done = row + len(batch.data), done + len(places)
    return done
