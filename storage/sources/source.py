"""The `Source` protocol: all that a job knows of its input, whatever kind of storage holds it."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import pyarrow as pa

from ...quantization.errors import BadValueError
from .options import InputOptions, Roles

_PIECE_BYTES = 2**24
_MAX_PIECES = 4096


class Fragment(Protocol):
    """A part of a source that can be read alone, such as a file."""

    path: str
    """Unique within its source. Messages name the fragment by it."""


AnyFragment = TypeVar("AnyFragment", bound=Fragment)


@dataclass
class Piece(Generic[AnyFragment]):
    """The part of a fragment from `start` to `stop`, in a unit that its source chooses. Neighbours can be joined."""

    fragment: AnyFragment
    start: int
    stop: int
    weight: int
    """Roughly the bytes of its values once decoded."""
    rows: int | None
    """The row count, if known without reading. `start` and `stop` then count rows."""

    def split(self, parts: int) -> list[Self]:
        """At most `parts` pieces of equal length."""
        size = self.stop - self.start
        parts = max(min(parts, size), 1)
        bounds, weight = [self.start + size * part // parts for part in range(parts + 1)], max(self.weight // parts, 1)
        return [
            replace(self, start=a, stop=b, weight=weight, rows=None if self.rows is None else b - a)
            for a, b in pairwise(bounds)
        ]

    def split_evenly(self) -> list[Self]:
        """Pieces of about 16 MiB, for a fragment that can be read from any position."""
        return self.split(min(self.weight // _PIECE_BYTES, _MAX_PIECES)) if self.stop > self.start else []


@dataclass
class Batch:
    """Rows in input order. A row that could not be parsed keeps its place, with nulls, and has a problem."""

    data: pa.RecordBatch
    problems: list[BadValueError] = field(default_factory=list)
    empty_rows: int = 0
    """Empty CSV rows that were skipped, but could have been rows of missing values."""

    def slices(self, rows: int) -> Iterator["Batch"]:
        """Batches of at most `rows` rows, each with its share of the problems."""
        return (self.slice(start, start + rows) for start in range(0, len(self.data), rows))

    def slice(self, start: int, stop: int) -> "Batch":
        """Some of the rows, with their problems. The first slice has the count of empty rows."""
        inside = [bad for bad in self.problems if start <= bad.row < stop]
        problems = [BadValueError(bad.row - start, bad.column, bad.problem) for bad in inside]
        return Batch(self.data.slice(start, stop - start), problems, 0 if start else self.empty_rows)


@dataclass
class Survey(Generic[AnyFragment]):
    """A source's columns, and its pieces in row order."""

    schema: pa.Schema
    pieces: list[Piece[AnyFragment]]
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""
    unread_vectors: dict[str, str] = field(default_factory=dict)
    """The columns that look like vectors but are not read as such, each with what keeps it from being one.

    That is empty where naming the column as a feature is enough.
    """


class Source(Protocol[AnyFragment]):
    """One pinned version of a table's input rows.

    The driver opens and surveys a source, and saves it in the plan with `to_plain`. Workers, and later appends and
    `verify`, get it back with `from_plain`. Bad input raises `DataError`, and a bad option `ConfigError`.
    """

    kind: ClassVar[str]
    """The name under which plans store it."""
    options: InputOptions
    fragments: list[AnyFragment]
    """In row order. Empty if there is nothing to read."""

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> Self | None:
        """Pin the input that `--input` names, or return None if it is of another kind.

        Nothing below the folder `output` counts as input.
        """

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        """The inverse of `to_plain`."""

    def to_plain(self) -> dict[str, Any]:
        """The pinned version and what `survey` has learnt, as JSON values. They become keys of the table's plan."""

    def identity(self) -> list[Any]:
        """JSON values that change whenever the rows do. The job's name is hashed from them."""

    def pinned(self) -> dict[str, Any] | None:
        """The version that is read, as JSON values for the manifest and `inspect`. None for files.

        The keys are `kind`, `table`, `version` and `filter`. Only `kind` needs a value. They hold no secrets.
        """
        return None

    def is_expired(self) -> bool:
        """Whether a plan that holds this source can no longer be carried out. The same command then plans afresh."""
        return False

    def survey(self, roles: Roles) -> Survey[AnyFragment]:
        """Settle the schema and divide the rows into pieces, reading as little as possible."""

    def cut(self, piece: Piece[AnyFragment], parts: int) -> list[Piece[AnyFragment]]:
        """At most `parts` pieces with the same rows. A later one may have to decode what comes before it."""

    def read(self, piece: Piece[AnyFragment], schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        """The piece's rows, with exactly the columns of `schema`, which is a selection from the survey's.

        A batch has at most `batch_rows` rows, and fewer where they are long: see `sizes.bounded`.
        """

    def row_location(self, piece: Piece[AnyFragment], row: int) -> str:
        """Where a piece's row is, such as its file and line, for error messages."""

    def is_same_table(self, run: Self) -> bool:
        """Whether a run read the table that this source reads, wherever that was at the time. Files are no table."""
        return False

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        """For an append: the part of this source that the named runs have not packed.

        Raises if rows that they packed have changed since, or would now be read differently under `requested`, the
        options that the user gave.
        """

    def with_changes(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> tuple[Self, list[str]]:
        """For an upsert: as `without_packed`, but a part that has changed counts as new. Also the runs that had it."""
        return self.without_packed(runs, requested, roles), []

    def check_duplicates(self, survey: Survey[AnyFragment], runs: Mapping[str, Self]) -> list[str]:
        """Raise if the runs have packed these rows under another name. Returns warnings of repeats within it."""

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Self]:
        """For `verify`: the input of the runs as it is now, one source for each run or a single one for all.

        `paths`, if any, say where the input has moved, and `side_files` likewise for the "id" and "label" files.
        `output` is the output folder, which is never input.
        """
