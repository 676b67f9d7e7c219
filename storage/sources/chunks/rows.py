"""From rows as Python objects to Arrow batches: dicts, `beam.Row`, named tuples and data classes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ....quantization.errors import DataError
from ....quantization.kernels.frames import as_numpy
from ...base.batches import record_batch

# The schema of a batch of rows says under this key how many of its columns are the keys of its widest row.
_WIDEST_ROW = b"featpack.widest_row"
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, Decimal, date, datetime})
# Python's decimals have no type, so they get that of BigQuery's NUMERIC wherever they fit it.
_NUMERIC = pa.decimal128(38, 9)


def row_fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a row or struct by name. None for any other value."""
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def copy_row(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """A row in the types that Arrow understands. It shares no memory that its maker could reuse for the next row."""
    return {name: value if type(value) in _SCALARS else _plain(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS or isinstance(value, np.generic):
        return value
    if (fields := row_fields(value)) is not None:
        return copy_row(fields)
    if isinstance(value, list | tuple):
        return list(value) if _SCALARS.issuperset(map(type, value)) else [_plain(item) for item in value]
    if hasattr(value, "__array__"):
        array = as_numpy(value)
        if np.ma.isMaskedArray(array):
            return array.tolist()
        return array.flatten() if array.ndim else array[()]
    return value.to_utc_datetime(has_tz=True) if hasattr(value, "to_utc_datetime") else value  # Beam's Timestamp


def key_order(widest_rows: Iterable[Sequence[str]], names: Iterable[str]) -> tuple[list[str], int]:
    """An order of columns that does not depend on the order of rows, and the number of keys in the widest row.

    That row's keys come first, and then the others by name.
    """
    widest = min(map(list, widest_rows), key=lambda keys: (-len(keys), keys))
    return [*widest, *sorted(set(names).difference(widest))], len(widest)


def widest_row(schema: pa.Schema) -> list[str] | None:
    """The keys of the widest row of a batch from `rows_batch`. None for a batch that came with its own types."""
    count = (schema.metadata or {}).get(_WIDEST_ROW)
    return None if count is None else schema.names[: int(count)]


def with_widest_row(schema: pa.Schema, count: int) -> pa.Schema:
    """The schema for which `widest_row` gives its first `count` names."""
    return schema.with_metadata({_WIDEST_ROW: str(count)})


def rows_batch(rows: Sequence[Mapping[Any, Any]]) -> pa.RecordBatch:
    """Rows from `copy_row` as a batch. A key that a row lacks is null. Raises `DataError` for values of mixed types."""
    key_lists = set(map(tuple, rows))
    for name in (name for name in set(chain(*key_lists)) if not isinstance(name, str)):
        raise DataError(f"a row has the key {name!r}, but the names of columns are strings.")
    names, count = key_order(key_lists, chain(*key_lists))
    arrays = [cells_array(name, [row.get(name) for row in rows]) for name in names]
    schema = pa.schema((name, array.type) for name, array in zip(names, arrays, strict=True))
    return record_batch(arrays, with_widest_row(schema, count), len(rows))


def cells_array(name: str, cells: list[Any]) -> pa.Array:
    """A column from its cells, which have been through `copy_row`."""
    try:
        array = pa.array(cells, _stated_type(name, set(map(type, cells)), cells))
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"the column {name!r} has values of mixed or unknown types ({error}). Give it one type, or remove it."
        ) from None
    item = array.type.value_type if pa.types.is_list(array.type) else array.type
    if pa.types.is_decimal(item) and item.scale <= _NUMERIC.scale and item.precision - item.scale <= 29:
        return array.cast(_NUMERIC if item == array.type else pa.list_(_NUMERIC))
    return array


def _stated_type(name: str, types: set[type], cells: list[Any]) -> pa.DataType | None:
    """The type where Arrow would infer a wrong one or none."""
    if {date, datetime} <= types:
        raise DataError(f"the column {name!r} has both dates and times. Give it one type, or remove it.")
    is_unsigned = types - {type(None)} == {int} and max(filter(None, cells), default=0) >= 2**63
    return pa.uint64() if is_unsigned else None
