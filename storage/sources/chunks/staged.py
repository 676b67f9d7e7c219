"""Rows that were staged in the job's folder as a source, for input that can be read only once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import pyarrow as pa

from ....quantization.errors import ConfigError, FeatpackError
from ...base.batches import shown
from ...base.records import Record, decode_schema
from ...filesystems import files
from ..options import InputOptions, Roles
from ..source import Piece, Survey
from .source import AllRows, ChunkedSource

INPUT_SCHEMA = b"featpack.input_schema"
"""The metadata key under which a staged file has the schema of the rows that it was made from."""


class StagedPart(Record):
    """One Arrow file of staged rows: as they came, or packed if there is a `fit_id`."""

    table: str
    path: str
    rows: int
    """Rejected rows count too, as if they came last."""
    weight: int
    batch_rows: list[int]
    schema_hash: str
    fit_id: str | None = None
    packed_column: str | None = None
    rejects: str | None = None
    summaries: str | None = None
    """The statistics of packed rows. One file covers all the parts of a bundle."""

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The file. Raises `FeatpackError` if it is gone, since no retry would bring it back."""
        try:
            with files.filesystem(self.path).open(self.path) as file:
                yield file
        except FileNotFoundError:
            raise FeatpackError(
                f"the staged rows in {self.path} are gone, so nothing was published. "
                "Check that all workers share the output folder and that nothing cleans it, and run again."
            ) from None

    def read(self, start: int, stop: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """These rows, with those of `columns` that the file has."""
        with self.open() as file:
            wanted = set(columns)
            fields = [at for at, name in enumerate(pa.ipc.open_file(file).schema.names) if name in wanted]
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields))
            for index, (first, end) in enumerate(pairwise(accumulate(self.batch_rows, initial=0))):
                if max(first, start) < min(end, stop):
                    batch = reader.get_batch(index).slice(max(start - first, 0), min(end, stop) - max(first, start))
                    yield batch if fields else batch.select([])


class StagedSource(ChunkedSource[StagedPart]):
    """Unless it `is_ordered`, a row's number means nothing to the user, and messages give its id."""

    kind: ClassVar[str] = "staged"

    def __init__(
        self, name: str, token: str, parts: Sequence[StagedPart], options: InputOptions, is_ordered: bool
    ) -> None:
        super().__init__(name, token, parts, options)
        self.is_ordered = is_ordered
        self.id_column: str | None = None

    @property
    def fit_ids(self) -> set[str | None]:
        """The fits that the parts are packed with. None stands for parts that are not packed."""
        return {part.fit_id for part in self.chunks}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        parts = [StagedPart(**part) for part in plain["parts"]]
        source = cls(plain["rows_name"], plain["token"], parts, options, plain["is_ordered"])
        source.empty_is_missing, source.id_column = plain["empty_is_missing"], plain["id_column"]
        return source

    def to_plain(self) -> dict[str, Any]:
        parts = [part.model_dump(exclude_defaults=True) for part in self.chunks]
        return super().to_plain() | {"parts": parts, "is_ordered": self.is_ordered, "id_column": self.id_column}

    def schema_groups(self) -> list[tuple[pa.Schema, list[StagedPart]]]:
        groups: dict[str, list[StagedPart]] = {}
        for part in self.chunks:
            groups.setdefault(part.schema_hash, []).append(part)
        members = list(groups.values())
        schemas = files.parallel_map(_input_schema, [parts[0] for parts in members])
        return list(zip(schemas, members, strict=True))

    def survey(self, roles: Roles) -> Survey[AllRows]:
        self.id_column = roles.id
        # Packed parts have the schema that the survey of their rows gave.
        return super().survey(roles) if self.fit_ids == {None} else self.stored_survey(roles)[0]

    def require_order(self, output: str) -> None:
        """Raise `ConfigError` unless the rows can be compared in order with those of a file."""
        if not self.is_ordered:
            raise ConfigError(
                f"{output} has rows of {self.name}, which are in no defined order, so they cannot be compared with a "
                "source. Leave --source out."
            )

    def row_location(self, piece: Piece[AllRows], row: int) -> str:
        if self.is_ordered:
            return super().row_location(piece, row)
        part, at, _ = next(self.overlaps(piece.start + row, piece.start + row + 1))
        ids = _column(part.model_dump_json(), self.id_column) if self.id_column else None
        return place_by_id(self.name, self.id_column, None if ids is None else ids[at].as_py())


def place_by_id(name: str, column: str | None, value: object) -> str:
    """How a message names a row among rows that have no order."""
    return f"a row of {name}" if value is None else f"{name}, the row whose {column} is {shown(value)}"


def _input_schema(part: StagedPart) -> pa.Schema:
    with part.open() as file:
        return decode_schema(pa.ipc.open_file(file).schema.metadata[INPUT_SCHEMA].decode())


@lru_cache(maxsize=4)
def _column(part_json: str, name: str) -> pa.ChunkedArray | None:
    part = StagedPart.model_validate_json(part_json)
    arrays = [array for batch in part.read(0, part.rows, [name]) for array in batch.columns]
    return pa.chunked_array(arrays) if arrays else None
