"""The `Source` protocol for a BigQuery table. The protocol's docstrings say what each method does.

The table is the only fragment, and a piece is a range of the streams of one read session. The plan holds that session,
and workers never open another, so both passes and every retry see the same division of the rows.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Self

import pyarrow as pa
from pydantic import Field

from ....quantization.errors import ConfigError, DataError, listing
from ...base.columns import is_fractional, is_numeric, is_vector
from ...base.records import Record, decode_schema, encode_schema
from ...filesystems import files
from ..options import InputOptions, Roles
from ..peeking import survey_by_peeking
from ..reshape import Conformer, logical_schema, with_missing_vectors
from ..sizes import MAX_BATCH_BYTES, bounded
from ..source import Batch, Piece, Source, Survey
from ..structs import with_nested_fields
from ..unify import simple_type
from .session import Session
from .table import SCHEME, PinnedTable, time_text

_MIN_STREAMS = 128
# BigQuery's estimate of a table's size may be stale, but it makes several streams only where there are rows to share.
_MIN_STREAM_BYTES = 2**20

Streams = Piece[PinnedTable]


class Reading(Record):
    """What `survey` settles, and the plan stores."""

    session: Session
    columns: str
    """Those of the survey's that the session holds, as a base64 Arrow schema."""
    vectors: list[str] = Field(default_factory=list)
    """The features among them that are arrays. BigQuery stores a null array as an empty one."""


class _Stored(Record):
    table: PinnedTable
    reading: Reading | None


@dataclass
class BigQuerySource(Source[PinnedTable]):
    """A table pinned at a snapshot time."""

    kind: ClassVar[str] = "bigquery"
    table: PinnedTable
    options: InputOptions
    fragments: list[PinnedTable]
    reading: Reading | None = None

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> Self | None:
        if not any(path.startswith(SCHEME) for path in paths):
            return None
        if len(set(paths)) > 1:
            raise ConfigError(
                f"--input {listing(paths, 3)}: a BigQuery table is read alone. Add other input with --append."
            )
        for role in options.side_files:
            raise ConfigError(f"--{role}-file goes by row order, and {paths[0]} has none. Name a column with --{role}.")
        table = PinnedTable.parse(paths[0], options)
        return cls(table, options, [table])

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        stored = _Stored(**plain[cls.kind])
        return cls(stored.table, options, [stored.table], stored.reading)

    def to_plain(self) -> dict[str, Any]:
        return {self.kind: _Stored(table=self.table, reading=self.reading).model_dump(mode="json")}

    def identity(self) -> list[Any]:
        return [self.table.path, self.table.version, self.table.where]

    def pinned(self) -> dict[str, Any]:
        table = self.table
        return {"kind": self.kind, "table": table.path, "version": table.version, "filter": table.where}

    def is_expired(self) -> bool:
        return self.reading is not None and self.reading.session.is_expired()

    def survey(self, roles: Roles) -> Survey[PinnedTable]:
        if self.reading:  # For `verify`, which needs the rows in the order that the run had them.
            return Survey(decode_schema(self.reading.columns), self._pieces(self.reading.session))
        whole: Session = _client().open_session(self.table, [], 1)
        stored = pa.schema({field.name: simple_type(field.type) for field in whole.schema})
        columns = logical_schema(stored, self.options, roles, lambda _: None)
        needed = pa.schema([field for field in columns if _is_needed(field, roles)] or list(columns)[:1])
        session: Session = _client().open_session(self.table, needed.names, _MIN_STREAMS)
        session.streams = self._from_first_rows(session)
        self.reading = Reading(session=session, columns=encode_schema(needed))
        names = set(needed.names)
        unread = replace(roles, dropped=(*roles.dropped, *(name for name in columns.names if name not in names)))
        found = survey_by_peeking(self, stored, self._pieces(session), unread)
        self.reading.columns = encode_schema(pa.schema([field for field in found.schema if field.name in names]))
        self.reading.vectors = [field.name for field in needed if _is_vector_feature(field, roles)]
        return found

    def _from_first_rows(self, session: Session) -> list[str]:
        """The streams from the first that has a row. A filter can leave most empty, and the planner looks at few."""

        def has_rows(stream: str) -> bool:
            with closing(_client().read_stream(self.table, session, stream)) as batches:
                return any(map(len, batches))

        start, streams = 0, session.streams
        while start < len(streams):
            found = files.parallel_map(has_rows, streams[start : 2 * start + 1])
            if any(found):
                return streams[start + found.index(True) :]
            start += len(found)
        return []

    def _pieces(self, session: Session) -> list[Streams]:
        weight = max(session.estimated_bytes // max(len(session.streams), 1), _MIN_STREAM_BYTES)
        return [Piece(self.table, index, index + 1, weight, None) for index in range(len(session.streams))]

    def cut(self, piece: Streams, parts: int) -> list[Streams]:
        return piece.split(parts)

    def read(self, piece: Streams, schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        assert self.reading is not None
        session, vectors = self.reading.session, set(self.reading.vectors).intersection(schema.names)
        held = {name for field in decode_schema(self.reading.columns) for name, _ in with_nested_fields(field)}
        if absent := set(schema.names) - held:  # They would be read as nulls.
            raise DataError(f"{self.table.path}: the read session lacks {listing(sorted(absent))}. Name it in --keep.")
        conform = Conformer(schema, self.options, {})
        for stream in session.streams[piece.start : piece.stop]:
            with closing(_client().read_stream(self.table, session, stream)) as batches:
                for batch in map(conform, bounded(_rebatched(batches, batch_rows))):
                    yield replace(batch, data=with_missing_vectors(batch.data, vectors))

    def row_location(self, piece: Streams, row: int) -> str:
        return f"{self.table.path}, row {row} from the start of stream {piece.start} (counting from 0)"

    def is_same_table(self, run: Self) -> bool:
        return run.table.path == self.table.path

    def _runs_of_table(self, runs: Mapping[str, Self]) -> dict[str, PinnedTable]:
        return {name: run.table for name, run in runs.items() if self.is_same_table(run)}

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        return replace(self, fragments=[]) if self.table in self._runs_of_table(runs).values() else self

    def check_duplicates(self, survey: Survey[PinnedTable], runs: Mapping[str, Self]) -> list[str]:
        """Filters are not parsed, so two that differ are trusted to pick different rows."""
        table = self.table
        for name, packed in self._runs_of_table(runs).items():
            if table.where in (None, packed.where) or (packed.where is None and table.snapshot <= packed.snapshot):
                rows = f"the rows where {packed.where}" if packed.where else "all rows"
                raise DataError(
                    f"{table.path}: the run {name} has packed {rows} as of {packed.version}, and BigQuery does not "
                    "tell which rows have changed since. Pick the new ones with --where, replace that run with "
                    f"--run-name {name}, or append all the same with --allow-duplicates."
                )
        return []

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Self]:
        """Only a run's own session gives the rows in the output's order."""
        if paths or side_files:
            raise ConfigError(
                f"{output} was packed from BigQuery, whose rows have no order. It can be compared only with its own "
                "read sessions: give --source without a path, or leave --source out."
            )
        for run in runs:
            if run.reading and run.is_expired():
                raise ConfigError(
                    f"--source: the read session of {run.table.path} lasted until "
                    f"{time_text(run.reading.session.expires)}, and another would give the rows in another order. "
                    "Leave --source out to check the output alone."
                )
        return list(runs)


def _client() -> ModuleType:
    try:
        return import_module(".client", __package__)
    except ImportError as error:
        raise ConfigError(f"bq:// needs the bigquery extra: pip install 'featpack[bigquery]' ({error}).") from None


def _is_feature(field: pa.Field, roles: Roles) -> bool:
    return roles.names_feature(field.name) or (roles.allows_feature(field.name) and is_fractional(field.type))


def _is_vector_feature(field: pa.Field, roles: Roles) -> bool:
    return is_vector(field.type) and is_numeric(field.type) and _is_feature(field, roles)


def _is_needed(field: pa.Field, roles: Roles) -> bool:
    """Whether the job may use the column. Without `--keep`, all that are not dropped pass through."""
    has_keep = len(roles.exact) > len(roles.endpoints)
    return not roles.ignores(field.name) and (not has_keep or field.name in roles.as_used or _is_feature(field, roles))


def _rebatched(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[Batch]:
    """BigQuery's batches are often of about a thousand rows, for which the cost of each call would count."""
    held, count, size = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        if held and (count + len(batch) > rows or size > MAX_BATCH_BYTES):
            yield from Batch(pa.concat_batches(held)).slices(rows)
            held, count, size = [], 0, 0
        held.append(batch)
        count, size = count + len(batch), size + batch.get_total_buffer_size()
    if held:
        yield from Batch(pa.concat_batches(held)).slices(rows)
