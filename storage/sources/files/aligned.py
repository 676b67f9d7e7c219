"""Ids and labels from files of their own, whose rows line up with the input's."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa

from ....quantization.errors import ConfigError, DataError, listing
from ...base.columns import index_columns
from ..options import InputOptions, Patterns, Roles
from ..source import Batch, Survey
from .discovery import find_files
from .formats import format_reader
from .input_file import FilePiece, InputFile, SideColumn, SidePiece
from .reading import read_piece, survey
from .recognition import named_format
from .row_numbers import count_rows, first_row, number_rows
from .text.header import HeaderError

_BATCH_ROWS = 2**16
_SHARED_OPTIONS = ("encoding", "quote", "escape", "decimal", "missing", "keep_empty_rows", "sample_rows")
_HEADER_RULE = (
    "A CSV file of {role}s has a header unless you pass --no-header, which also applies to CSV input. "
    "A .txt file never has one, so rename the file if only it lacks a header."
)


def _is_bare_list(path: str) -> bool:
    return path.removesuffix(".gz").endswith(".txt")


def _side_options(path: str, options: InputOptions) -> InputOptions:
    """The input's CSV options, less those that describe one file. A `.txt` file never has a header."""
    shared = {key: getattr(options, key) for key in _SHARED_OPTIONS}
    if _is_bare_list(path):
        return InputOptions(no_header=True, **shared)
    layout = {key: getattr(options, key) for key in ("delimiter", "no_header", "has_header")}
    return InputOptions(**layout, **shared)


def _scalars(array: pa.Array) -> pa.Array:
    """A matrix of one column counts as a list of values."""
    return array.flatten() if getattr(array.type, "list_size", 0) == 1 and not array.null_count else array


class AlignedFiles:
    """The id and label files of a table. `paths` has the files, folders or globs under "id" and "label"."""

    def __init__(self, paths: Mapping[str, Sequence[str]], options: InputOptions, roles: Roles) -> None:
        self._files = {role: (getattr(roles, role) or role, find_files(paths[role])) for role in paths if paths[role]}
        self._options, self._roles = options, roles
        self.paths = {file.path for _, found in self._files.values() for file in found}

    def attach(self, source: Survey[InputFile]) -> Survey[InputFile]:
        """Add the columns to the schema, and to each input file the pieces that hold their values."""
        totals = number_rows(source.pieces, self._options) if self._files else {}
        inputs = {piece.fragment.path: piece.fragment for piece in source.pieces}
        for role, (name, found) in self._files.items():
            if name in source.schema.names:
                raise ConfigError(
                    f"--{role}-file: the input already has a column {name!r}. Give --{role} another name."
                )
            options = _side_options(found[0].path, self._options)
            try:
                column, side = self._survey(role, name, found, options)
            except HeaderError as error:
                raise DataError(f"--{role}-file: {error} {_HEADER_RULE.format(role=role)}") from None
            counts = [count_rows(piece, options) for piece in side.pieces]
            if sum(counts) != sum(totals.values()):
                raise DataError(_count_message(role, found, sum(counts), [*inputs.values()], sum(totals.values())))
            kind = _scalars(pa.array([], column.type)).type
            starts, first = [0, *accumulate(counts)], 0
            for path, rows in totals.items():
                span = range(bisect_right(starts, first) - 1, bisect_left(starts, first + rows))
                parts = [(starts[index] - first, counts[index], SidePiece.of(side.pieces[index])) for index in span]
                inputs[path].details.aligned[name] = SideColumn(column.name, kind != column.type, parts)
                first += rows
            source.schema = source.schema.append(pa.field(name, kind))
            source.notes += side.notes
        return source

    def read_ids(self) -> tuple[pa.ChunkedArray, str | None]:
        """The id files by themselves: their values, and the header of a text file unless it is the id column's name."""
        name, found = self._files["id"]
        options = _side_options(found[0].path, self._options)
        options = options.replace(skip_rows=self._options.skip_rows, input_format=self._options.input_format)
        try:
            column, side = self._survey("id", name, found, options)
        except HeaderError as error:
            raise DataError(f"--id-file: {error} {_HEADER_RULE.format(role='id')}") from None
        arrays = []
        for piece in side.pieces:
            row, reader = 0, format_reader(piece.fragment.format)
            for batch in read_piece(piece, pa.schema([column]), options, _BATCH_ROWS):
                for bad in sorted(batch.problems, key=lambda bad: bad.row)[:1]:
                    place = reader.row_location(piece, row + bad.row, options)
                    raise DataError(f"{piece.fragment.path}, {place}: the id cannot be read: {bad.problem}")
                arrays.append(_scalars(batch.data[0]))
                row += len(batch.data)
        is_text = {file.format for file in found} <= {"csv", "tsv"}
        if is_text and column.name == "f0" and len(side.schema) > 1:
            raise DataError(
                f"--id-file: {found[0].path} has several fields on a line. Give one id on each, in quotes if need be."
            )
        header = column.name if is_text and not options.no_header and column.name != name else None
        return pa.chunked_array(arrays, _scalars(pa.array([], column.type)).type), header

    def _survey(
        self, role: str, name: str, found: list[InputFile], options: InputOptions
    ) -> tuple[pa.Field, Survey[InputFile]]:
        """The column that holds the values, and the files' survey with that column in its role."""

        def survey_with(column: str) -> Survey[InputFile]:
            kind = self._roles.stored_type(name)
            stored = None if kind is None else pa.schema({column: kind})
            is_text = name in Patterns(*self._options.text_columns)
            given = options.replace(text_columns=[column] * is_text)
            keys = {"id": column} if role == "id" else {"label": column}
            return survey(found, given, Roles(keys.get("id"), keys.get("label"), exact=("*",), stored=stored))

        is_csv = {options.input_format or named_format(file.path) for file in found} == {"csv"}
        side = survey_with(column := "f0" if options.no_header and is_csv else name)
        names = side.schema.names
        if column == "f0" and len(names) > 1:
            fields = f"--{role}-file: {found[0].path} has {len(names):,} fields on a line"
            if not _is_bare_list(found[0].path):
                raise ConfigError(f"{fields}, and no header to choose one by. Give a file with only the {role}s.")
            side.notes.append(f"{fields}, and the first is read as the {role}. If the whole line is one, quote it.")
        if column not in names:
            names = [other for other in names if other not in index_columns(side.schema)] or names
            if len(names) > 1:
                raise ConfigError(f"--{role}-file has the columns {listing(names)}. Name one with --{role}.")
            side = survey_with(column := names[0])
        return side.schema.field(column), side


def _count_message(role: str, found: list[InputFile], count: int, inputs: list[InputFile], total: int) -> str:
    message = (
        f"--{role}-file: {listing((file.path for file in found), 3)} has {count:,} rows, but the input has {total:,}. "
        f"It needs one {role} for each row, in the input's order."
    )
    if not any(file.format in ("csv", "tsv") for file in (*found, *inputs)):
        return message
    if abs(count - total) in (len(found), len(inputs)):
        message += f" {_HEADER_RULE.format(role=role)}"
    return f"{message} Empty lines count only under --keep-empty-rows."


def _values(piece: FilePiece, name: str, kind: pa.DataType, options: InputOptions, from_row: int) -> Iterator[pa.Array]:
    """The aligned column from the file's `from_row` on, in batches of any size."""
    entry = piece.fragment.details.aligned[name]
    for first, count, saved in entry.parts:
        if (start := max(from_row - first, 0)) >= count:
            continue
        part, row = saved.piece(), 0
        if part.rows is not None:
            part, row = replace(part, start=part.start + start, rows=count - start), start
        schema = pa.schema({entry.column: pa.list_(kind, 1) if entry.wrapped else kind})
        side_options = _side_options(part.fragment.path, options)
        for batch in read_piece(part, schema, side_options, _BATCH_ROWS):
            if batch.problems:
                bad, reader = min(batch.problems, key=lambda bad: bad.row), format_reader(part.fragment.format)
                place = reader.row_location(part, row + bad.row - (0 if part.rows is None else start), side_options)
                raise DataError(f"its {name} in {part.fragment.path}, {place}, cannot be read: {bad.problem}")
            yield _scalars(batch.data[0])[max(start - row, 0) :]
            row += len(batch.data)


def with_aligned(
    piece: FilePiece, schema: pa.Schema, options: InputOptions, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """Append to each batch the aligned columns that `schema` has."""
    kinds = {field.name: field.type for field in schema if field.name in piece.fragment.details.aligned}
    row = first_row(piece, options) if kinds else 0
    readers = {name: _values(piece, name, kind, options, row) for name, kind in kinds.items()}
    waiting = {name: pa.array([], kind) for name, kind in kinds.items()}
    for batch in batches:
        rows = len(batch.data)
        for name, reader in readers.items():
            while len(waiting[name]) < rows:
                waiting[name] = pa.concat_arrays([waiting[name], next(reader)])
            batch.data, waiting[name] = batch.data.append_column(name, waiting[name][:rows]), waiting[name][rows:]
        yield batch


def side_files_of(inputs: Sequence[InputFile], column: str | None) -> list[InputFile]:
    """The files that gave `inputs` their id or label `column`, in order."""
    sides = [file.details.aligned[column] for file in inputs if column and column in file.details.aligned]
    return list({part.file.path: part.file for side in sides for _, _, part in side.parts}.values())
