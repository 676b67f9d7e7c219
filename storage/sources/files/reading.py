"""Files of any mix of formats under one schema: surveying them, and reading a piece."""

from collections.abc import Callable, Container, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from ....quantization.base.layout import MAX_FEATURES
from ....quantization.errors import DataError, listing
from ...base.columns import check_contents, with_index_columns
from ..hidden_vectors import candidates, first_values, settle_vectors
from ..options import InputOptions, Roles
from ..reshape import Conformer, logical_schema
from ..sizes import bounded
from ..source import Batch, Survey
from ..spark import vector_sizes
from ..unify import absence_notes, unify
from .format import file_errors
from .formats import format_reader
from .input_file import FilePiece, InputFile
from .pandas_index import absent_index, settle_index, with_ranges
from .recognition import reader_name, recognize

_PEEK_PIECES, _PEEK_BATCHES, _PEEK_ROWS = 4, 8, 1024


def survey(
    files: list[InputFile], options: InputOptions, roles: Roles, excluded: Container[str] = ()
) -> Survey[InputFile]:
    """Settle the schema from footers or a bounded sample, and split the files whose paths are not `excluded`."""
    notes = [note for file in files for note in file.notes]
    inputs = recognize([file for file in files if file.path not in excluded], options, notes)
    groups, pieces = [], {file.path: list[FilePiece]() for file in inputs}
    for name in dict.fromkeys(reader_name(file.format) for file in inputs):
        found = format_reader(name).survey(
            [file for file in inputs if reader_name(file.format) == name], options, roles
        )
        groups += found.schemas
        notes += found.notes
        for piece in found.pieces:
            pieces[piece.fragment.path].append(piece)
    order = {path: index for index, path in enumerate(pieces)}
    filled = [(schema, [file for file in members if pieces[file.path]]) for schema, members in groups]
    groups = sorted([group for group in filled if group[1]] or groups[:1], key=lambda group: order[group[1][0].path])
    if not groups or not any(len(schema) for schema, _ in groups):
        raise DataError(f"the input is empty: there are no rows in {listing((file.path for file in files), 3)}.")

    def has_value(file: InputFile, name: str) -> bool:
        with file_errors(file):
            batches = (
                b for piece in pieces[file.path] for b in format_reader(file.format).read(piece, [name], options, 256)
            )
            return any(batch.data[name].null_count < len(batch.data) for batch in batches)

    groups, index = settle_index(groups, pieces, options, roles)
    ordered = [piece for file_pieces in pieces.values() for piece in file_pieces]
    stored = unify(groups, roles, has_value)
    notes += absence_notes((schema.names, members) for schema, members in groups)
    whole_index = replace(roles, exact=(*roles.exact, *index))  # An index of intervals is a struct of floats.
    schema = logical_schema(stored, options, whole_index, lambda column: _spark_width(column, ordered, options))
    hiding = candidates(schema, whole_index)
    samples = first_values(hiding, _first_batches(hiding, ordered, options)) if len(hiding) else {}
    schema, unread_vectors = settle_vectors(schema, samples, options, roles)
    schema = pa.schema([*schema, *absent_index(schema, roles)])
    partitions = dict.fromkeys(key for file in inputs for key in file.details.partition)
    schema = pa.schema([*schema, *(pa.field(key, pa.string()) for key in partitions if key not in schema.names)])
    return Survey(with_index_columns(schema, index), ordered, notes, unread_vectors)


def _first_batches(schema: pa.Schema, pieces: list[FilePiece], options: InputOptions) -> Iterator[pa.RecordBatch]:
    """The start of a few pieces across the input. A fault in them is left for the job, which knows if it matters."""
    for piece in pieces[:: max(-(-len(pieces) // _PEEK_PIECES), 1)]:
        with suppress(DataError), closing(read_piece(piece, schema, options, _PEEK_ROWS)) as batches:
            for batch in islice(batches, _PEEK_BATCHES):
                with file_errors(piece.fragment):
                    check_contents(batch.data)
                yield batch.data


def _spark_width(column: pa.Field, pieces: list[FilePiece], options: InputOptions) -> int | None:
    """The size of the first vector. The pieces' weights grow to what they take once dense."""
    for piece in pieces:
        with closing(read_piece(piece, pa.schema([column]), options, _PEEK_ROWS)) as batches:
            width = next((int(s[s > 0][0]) for b in batches if ((s := vector_sizes(b.data[0])) > 0).any()), None)
        if width is None:
            continue
        if width > MAX_FEATURES:
            raise DataError(
                f"{piece.fragment.path}: the Spark vector {column.name!r} has {width:,} dimensions, and a table "
                f"takes at most {MAX_FEATURES:,} dense features. Keep it sparse with --sparse {column.name}."
            )
        for other in pieces:
            other.weight = max(other.weight, 4 * width * (other.rows or 0))
        return width
    return None


def read_piece(
    piece: FilePiece,
    schema: pa.Schema,
    options: InputOptions,
    batch_rows: int,
    extend: Callable[[Iterator[Batch]], Iterator[Batch]] = iter,
) -> Generator[Batch, None, None]:
    """The piece's rows with exactly the columns of `schema`. `extend` may add columns that the file does not hold."""
    file = piece.fragment
    file.check_unchanged()
    names = [name for name in schema.names if name not in file.details.replaced]
    batches = bounded(format_reader(file.format).read(piece, names, options, batch_rows))
    batches = extend(with_ranges(piece, schema.names, options, batches))
    with file_errors(file):
        yield from map(Conformer(schema, options, file.details.partition), batches)
    file.check_unchanged()
