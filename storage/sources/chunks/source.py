"""The `Source` protocol for a sequence of chunks, each with a schema of its own. They make up one fragment."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, Generic, Protocol, Self, TypeVar

import pyarrow as pa

from ....quantization.errors import ConfigError, DataError
from ...base.columns import index_columns, with_index_columns
from .. import open_source
from ..files.format import row_place
from ..files.pandas_index import absent_index, is_unnamed
from ..options import InputOptions, Roles
from ..peeking import PEEK_ROWS, peeked_schema
from ..reshape import Conformer, with_missing_vectors
from ..sizes import bounded
from ..source import Batch, Piece, Source, Survey
from ..structs import holders
from ..unify import absence_notes, unify
from .rows import is_untyped
from .untyped import joint_schema, vector_features

_PEEK_BATCHES = 64


class Chunk(Protocol):
    """Consecutive rows of one schema."""

    path: str
    rows: int

    @property
    def weight(self) -> int:
        """Roughly the bytes of its values."""

    def read(self, start: int, stop: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """These rows, with those of `columns` that the chunk has."""


AnyChunk = TypeVar("AnyChunk", bound=Chunk)


@dataclass
class AllRows:
    """The one fragment. Its pieces count rows."""

    path: str


class ChunkedSource(Source[AllRows], Generic[AnyChunk]):
    """Chunks in row order. `token` tells these rows from any others, and messages call them `name`."""

    def __init__(self, name: str, token: str, chunks: Sequence[AnyChunk], options: InputOptions) -> None:
        self.options, self.fragments, self.token = options, [AllRows(name)], token
        self.name, self.chunks = name, [chunk for chunk in chunks if chunk.rows]
        self.empty_is_missing: list[str] = []
        """The vector features of rows that came without types. BigQuery gives a null array as an empty one."""

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> None:
        return None

    def to_plain(self) -> dict[str, Any]:
        return {"rows_name": self.name, "token": self.token, "empty_is_missing": self.empty_is_missing}

    def identity(self) -> list[Any]:
        return [self.kind, self.token]

    def schema_groups(self) -> list[tuple[pa.Schema, list[AnyChunk]]]:
        """Each distinct schema, with the chunks that have it."""
        raise NotImplementedError

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((chunk.rows for chunk in self.chunks), initial=0))

    def survey(self, roles: Roles) -> Survey[AllRows]:
        survey, untyped = self.stored_survey(roles)
        index = index_columns(survey.schema)
        schema, survey.unread_vectors = peeked_schema(survey.schema, self.options, roles, self._first_batches)
        survey.schema = with_index_columns(schema, index)
        self.empty_is_missing = vector_features(schema, roles) if untyped else []
        return survey

    def stored_survey(self, roles: Roles) -> tuple[Survey[AllRows], bool]:
        """The survey with the columns as the chunks hold them, and whether any chunk's types were inferred."""
        if not self.chunks:
            raise DataError(f"the input is empty: {self.name} has no rows.")
        groups = self.schema_groups()
        index = list(dict.fromkeys(name for schema, _ in groups for name in index_columns(schema)))
        hidden = {name for name in index if not _is_wanted_index(name, roles)}
        untyped = any(is_untyped(schema) for schema, _ in groups)
        groups = [
            (pa.schema((field for field in schema if field.name not in hidden), schema.metadata), members)
            for schema, members in groups
        ]
        schema = (joint_schema if untyped else unify)(groups, roles, _has_value)
        schema = pa.schema([*schema, *absent_index(schema, roles)])
        pieces = [
            piece
            for start, chunk in zip(self._starts, self.chunks, strict=False)
            for whole in [Piece(self.fragments[0], start, start + chunk.rows, chunk.weight, chunk.rows)]
            for piece in whole.split_evenly()
        ]
        notes = [] if untyped else absence_notes(((schema.names, part) for schema, part in groups), "batch", "batches")
        schema = with_index_columns(schema, [name for name in index if name not in hidden])
        return Survey(schema, pieces, notes), untyped

    def _first_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        everything = Piece(self.fragments[0], 0, self._starts[-1], 0, None)
        return (batch.data for batch in islice(self.read(everything, schema, PEEK_ROWS), _PEEK_BATCHES))

    def cut(self, piece: Piece[AllRows], parts: int) -> list[Piece[AllRows]]:
        return piece.split(parts)

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[AnyChunk, int, int]]:
        """The chunks that hold the rows from `start` to `stop`, each with the range of its own rows."""
        for index in range(bisect_right(self._starts, start) - 1, len(self.chunks)):
            chunk, first = self.chunks[index], self._starts[index]
            if first >= stop:
                return
            yield chunk, max(start - first, 0), min(stop - first, chunk.rows)

    def read(self, piece: Piece[AllRows], schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        conform = Conformer(schema, self.options, {}, exact_integers=True)
        columns = list(dict.fromkeys([*schema.names, *holders(schema.names)]))
        emptied = [name for name in self.empty_is_missing if name in schema.names]
        for chunk, start, stop in self.overlaps(piece.start, piece.stop):
            sliced = (part for data in chunk.read(start, stop, columns) for part in Batch(data).slices(batch_rows))
            for batch in map(conform, bounded(sliced)):
                yield Batch(with_missing_vectors(batch.data, emptied), batch.problems)

    def row_location(self, piece: Piece[AllRows], row: int) -> str:
        return f"{self.name}, {row_place(piece.start + row)}"

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        source = copy(self)
        source.fragments = self.fragments if self.chunks else []
        return source

    def check_duplicates(self, survey: Survey[AllRows], runs: Mapping[str, Self]) -> list[str]:
        for name in (name for name, run in runs.items() if run.token == self.token):
            raise ConfigError(f"the run {name!r} has packed the same rows. To add them again, pass allow_duplicates.")
        return []

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Any]:
        if not paths:
            raise ConfigError(
                f"{output} was packed from {runs[-1].name} of a program, so there is no source to read again. "
                "Leave --source out, or give it files that hold the same rows in the output's order."
            )
        sides = {f"{role}_file": path for role, path in side_files.items()}
        return [open_source(paths, runs[-1].options.replace(**sides), output)]


def _has_value(chunk: Chunk, name: str) -> bool:
    columns = (column for batch in chunk.read(0, chunk.rows, [name]) for column in batch.columns)
    return any(column.null_count < len(column) for column in columns)


def _is_wanted_index(name: str, roles: Roles) -> bool:
    if name in roles.as_used.names or name in roles.as_dropped.names:
        return True
    return not is_unnamed(name) if roles.stored is None else roles.stored_type(name) is not None
