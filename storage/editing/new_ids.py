"""Refusing an upsert whose rows have no id or repeat one, with their places in the input."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import DataError
from ..base.batches import shown
from ..base.columns import plain_array
from ..job.edit import TableEdit
from ..sources import Piece, Source
from .context import EditContext

_BATCH_ROWS = 2**16


def check_new_ids(
    context: EditContext, edit: TableEdit, source: Source[Any], pieces: Sequence[list[Piece[Any]]], id_field: pa.Field
) -> None:
    """Raise `DataError` unless each row of the new run has an id of its own. `pieces` are each shard's input."""
    run = context.new_runs[edit.name]

    def places(shards: Iterable[int], value: pa.Scalar | None) -> Iterator[str]:
        return (
            place for shard in shards for piece in pieces[shard] for place in _places(source, piece, id_field, value)
        )

    for number, shard in enumerate(run.shards):
        if any(plain_array(ids).is_null(nan_is_null=True).true_count for ids in run.ids(shard)):
            place = next(places([number], None), "a row of the input")
            raise DataError(
                f"{place}, column {id_field.name!r}: --upsert needs an id in every row. Give it one, or remove the row."
            )
    index = context.index(edit)
    if index.repeats:
        (first, _), (second, value) = (context.new_id(edit, row) for row in index.first_repeat)
        found = list(dict.fromkeys(islice(places(dict.fromkeys([first, second]), value), 2))) or ["the input"]
        raise DataError(
            f"{found[-1]}, column {id_field.name!r}: the id {shown(value.as_py())} repeats"
            + (f" that of {found[0]}" if len(found) > 1 else "")
            + f" ({index.repeats:,} such rows in all), so --upsert cannot tell which row is meant. "
            "Keep one row for each id."
        )


def _places(source: Source[Any], piece: Piece[Any], id_field: pa.Field, value: pa.Scalar | None) -> Iterator[str]:
    """The places of a piece's rows that have this id, or with None no id."""
    first = 0
    for batch in source.read(piece, pa.schema([id_field]), _BATCH_ROWS):
        ids = plain_array(batch.data.column(0))
        if value is None:
            matches = ids.is_null(nan_is_null=True)
        else:
            matches = pc.equal(ids, value.cast(ids.type)).fill_null(False)
        yield from (source.row_location(piece, first + row) for row in np.flatnonzero(matches).tolist())
        first += len(ids)
