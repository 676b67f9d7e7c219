"""A data frame's index, which pandas records in the metadata of Parquet and Arrow files."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..options import InputOptions, Roles
from ..source import Batch
from ..unify import common_type, simple_type
from .input_file import FilePiece, InputFile
from .row_numbers import first_row, number_rows

_Groups = list[tuple[pa.Schema, list[InputFile]]]


def is_unnamed(name: str) -> bool:
    """pandas and R write an index to CSV as a first column without a name, which is read as `column_0`."""
    return bool(re.fullmatch(r"__index_level_\d+__|column_0", name))


def settle_index(
    groups: _Groups, pieces: dict[str, list[FilePiece]], options: InputOptions, roles: Roles
) -> tuple[_Groups, list[str]]:
    """The groups with the index columns that the job should see, and those columns' names.

    Whether pandas stores an index depends on its values, so one day's file has a column that the next one's lacks.
    An append therefore takes just the index that the output has, and a range stands in for a stored column.
    """
    stated = [pair for _, members in groups for file in members for pair in file.details.index.items()]
    held = {name for name, ends in stated if ends is None}
    types = {field.name: field.type for schema, _ in groups for field in schema if field.name in held}

    def is_wanted(name: str, is_range: bool) -> bool:
        if name in roles.as_used.names or name in roles.as_dropped or (name in roles.as_exact and not is_range):
            return True
        kind = types.get(name) if roles.stored is None else roles.stored_type(name)
        if kind is None:
            return roles.stored is None and not is_unnamed(name)
        if not is_range and is_unnamed(name):
            return common_type(simple_type(types[name]), kind, feature=False) is not None
        return not is_range or pa.types.is_integer(kind)

    wanted = {pair: is_wanted(*pair) for pair in {(name, ends is not None) for name, ends in stated}}
    regrouped: _Groups = []
    for schema, members in groups:
        alike: dict[tuple[tuple[str, ...], ...], list[InputFile]] = {}
        for file in members:
            index = file.details.index
            ranges = {name: ends for name, ends in index.items() if ends and wanted[name, True]}
            rows = number_rows(pieces[file.path], options).get(file.path, 0) if ranges else 0
            # Other tools copy the metadata to a part of the rows, of which it is then untrue.
            file.details.ranges = {name: ends for name, ends in ranges.items() if len(range(*ends)) == rows}
            hidden = tuple(name for name, ends in index.items() if not ends and not wanted[name, False])
            file.details.replaced = [name for name in hidden if roles.stored_type(name) is not None]
            alike.setdefault((hidden, tuple(file.details.ranges)), []).append(file)
        for (hidden, added), files in alike.items():
            fields = [field for field in schema if field.name not in hidden] if hidden else list(schema)
            regrouped.append((pa.schema([*fields, *(pa.field(name, pa.int64()) for name in added)]), files))
    return regrouped, list(dict.fromkeys(name for name, ends in stated if wanted[name, ends is not None]))


def absent_index(schema: pa.Schema, roles: Roles) -> list[pa.Field]:
    """The unnamed index columns that the output has and the input lacks. They are appended as nulls."""
    unnamed = (field for field in roles.stored or () if is_unnamed(field.name))
    return [field for field in unnamed if field.name not in schema.names and field.name not in roles.as_used.names]


def with_ranges(piece: FilePiece, names: list[str], options: InputOptions, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Append to each batch those of the columns `names` that are ranges in its file."""
    ranges = {name: ends for name, ends in piece.fragment.details.ranges.items() if name in names}
    row = first_row(piece, options) if ranges else 0
    for batch in batches:
        for name, (start, _, step) in ranges.items():
            batch.data = batch.data.append_column(name, pa.array(start + step * (row + np.arange(len(batch.data)))))
        row += len(batch.data)
        yield batch
