"""The `where` option: an Arrow expression on pass-through columns."""

import pickle
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import ConfigError, listing
from ...storage.base.columns import plain_array
from ...storage.filesystems import files
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from .scan import RowFilter, chunk_ranges


class Where(RowFilter):
    """Keeps the rows for which an expression is true. As in SQL, null is not true."""

    def __init__(self, table: OutputTable, expression: pc.Expression, passed_through: list[str]) -> None:
        super().__init__(table)
        if not isinstance(expression, pc.Expression):
            raise ConfigError(
                "where must be a pyarrow.compute expression, such as pc.field('country') == 'jp', not "
                f"{type(expression).__name__}. A mask goes in rows=."
            )
        self._expression = expression
        try:
            serialized = pickle.dumps(expression)
        except pa.ArrowException as error:
            raise ConfigError(f"where cannot be {expression} ({error}). Refer to each column by its name.") from None
        empty = _plain(table.entry.shard_schema.empty_table().select(passed_through))
        try:
            kind = _evaluate(expression, empty).type
        except pa.ArrowException as error:
            columns = listing((f"{field.name} ({field.type})" for field in empty.schema), 20) or "none"
            problem = re.sub(r"(?s)^No match for (.*?\)) in .*", r"there is no \1", str(error))
            raise ConfigError(
                f"where={expression} does not suit {table.output.folder}: {problem}. It can use "
                f"the pass-through columns, which are {columns}, and no features."
            ) from None
        if kind != pa.bool_():
            raise ConfigError(f"where={expression} gives {kind}. It must be true or false for each row.")
        # Arrow does not tell which columns an expression uses.
        mentioned = [name for name in passed_through if name.encode() in serialized]
        self.columns = [name for name in mentioned if not _binds(expression, empty.drop_columns([name]))]
        self._key = None if _calls_python(expression) else f"where {pa.__version__} {files.checksum(serialized)}"

    def key(self, shard: Shard) -> str | None:
        return self._key

    def known_chunks(self, shard: Shard) -> Iterator[pa.Table] | None:
        return None if self.columns else (pa.table({"": pa.nulls(len(rows))}) for rows in chunk_ranges(shard))

    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        try:
            is_kept = _evaluate(self._expression, _plain(chunk))
        except pa.ArrowException as error:
            path = self.table.output.path(shard.path)
            raise ConfigError(f"where={self._expression} fails on a row of {path}: {error}") from None
        return np.asarray(is_kept.fill_null(False))[None]


def _plain(table: pa.Table) -> pa.Table:
    """Without dictionaries and extension types, for which most of Arrow's functions have no kernel."""
    return pa.table([plain_array(column) for column in table.columns], table.column_names)


def _evaluate(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    from pyarrow import acero

    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    plan = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return plan.to_table(use_threads=False).column(0)  # Without threads, the rows stay in order.


def _binds(expression: pc.Expression, empty: pa.Table) -> bool:
    try:
        _evaluate(expression, empty)
    except pa.ArrowInvalid:
        return False
    return True


def _calls_python(expression: pc.Expression) -> bool:
    """Whether it calls a function that the user registered, which may do something else the next time."""
    text = str(expression)
    return any(f"{name}(" in text for name in pc.list_functions() if not hasattr(pc, name))
