"""From rows as Python objects to Arrow batches: dicts, `beam.Row`, named tuples and data classes."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ....quantization.errors import DataError
from ....quantization.kernels.frames import as_numpy
from ...base.batches import record_batch, shown
from ...base.columns import is_fractional
from ..files.format import row_place
from ..matrices import Shape, with_shapes

# The schema of a batch of rows has under this key the keys of its widest row, and of each column's widest dict.
_WIDEST_KEYS = b"featpack.widest_keys"
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, Decimal, date, datetime})
# Python's decimals have no type, so they get that of BigQuery's NUMERIC wherever they fit it.
_NUMERIC = pa.decimal128(38, 9)
_PANDAS_NULLS = ("NAType", "NaTType")
ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)

Ignores = Callable[[str], bool]
"""Whether a column is dropped, so that its values need not have one type."""
KeyPath = tuple[str, ...]
"""The keys that lead to a nested dict. Empty for the row itself."""


class _Flattened(np.ndarray):
    """A matrix as Arrow takes it, in one dimension."""

    matrix_shape: Shape

    @classmethod
    def of(cls, matrix: np.ndarray) -> "_Flattened":
        flat = np.asarray(matrix).flatten().view(cls)
        flat.matrix_shape = matrix.shape
        return flat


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
    if type(value).__name__ in _PANDAS_NULLS:
        return None
    if (fields := row_fields(value)) is not None:
        return copy_row(fields)
    if isinstance(value, list | tuple):
        return list(value) if _SCALARS.issuperset(map(type, value)) else [_plain(item) for item in value]
    if hasattr(value, "__array__"):
        array = as_numpy(value)
        if np.ma.isMaskedArray(array):
            return array.tolist()
        return _Flattened.of(array) if array.ndim > 1 else array.flatten() if array.ndim else array[()]
    return value.to_utc_datetime(has_tz=True) if hasattr(value, "to_utc_datetime") else value  # Beam's Timestamp


def _widest(key_lists: Iterable[Sequence[str]]) -> list[str]:
    return min(map(list, key_lists), key=lambda keys: (-len(keys), keys), default=[])


def key_order(key_lists: Iterable[Sequence[str]], names: Iterable[str]) -> list[str]:
    """An order of `names` that does not depend on that of the rows: the widest row's keys, then the others by name."""
    places = {key: place for place, key in enumerate(_widest(key_lists))}
    return sorted(set(names), key=lambda name: (places.get(name, len(places)), name))


def is_untyped(schema: pa.Schema) -> bool:
    """Whether the batch is from `rows_batch`, rather than having come with its own types."""
    return _WIDEST_KEYS in (schema.metadata or {})


def widest_keys(schema: pa.Schema) -> dict[KeyPath, list[str]]:
    """The keys of the widest dict at each path of a batch's rows. Empty unless it `is_untyped`."""
    return {tuple(path): keys for path, keys in json.loads((schema.metadata or {}).get(_WIDEST_KEYS, "[]"))}


def with_widest_keys(schema: pa.Schema, widest: Mapping[KeyPath, list[str]]) -> pa.Schema:
    """The inverse of `widest_keys`."""
    return schema.with_metadata({_WIDEST_KEYS: json.dumps(list(widest.items()))})


def _nested_keys(path: KeyPath, kind: pa.DataType, cells: Iterable[Any]) -> Iterator[tuple[KeyPath, list[str]]]:
    if pa.types.is_list(kind):
        yield from _nested_keys(path, kind.value_type, (item for cell in cells if cell is not None for item in cell))
    elif pa.types.is_struct(kind):
        dicts = [cell for cell in cells if isinstance(cell, dict)]
        yield path, _widest(set(map(tuple, dicts)))
        for field in kind:
            yield from _nested_keys((*path, field.name), field.type, (cell.get(field.name) for cell in dicts))


def rows_batch(rows: Sequence[Mapping[Any, Any]], ignores: Ignores) -> pa.RecordBatch:
    """Rows from `copy_row` as a batch. A key that a row lacks is null. Raises `DataError` for values of mixed types."""
    key_lists = set(map(tuple, rows))
    for name in (name for name in set(chain(*key_lists)) if not isinstance(name, str)):
        raise DataError(f"a row has the key {name!r}, but the names of columns are strings.")
    arrays, widest = {}, dict[KeyPath, list[str]]({(): _widest(key_lists)})
    shapes = {}
    for name in key_order(key_lists, chain(*key_lists)):
        cells = [row.get(name) for row in rows]
        arrays[name] = cells_array(name, cells, ignores, are_numbered=False)
        shapes[name] = cells_shape(name, cells, arrays[name].type, ignores)
        widest.update(_nested_keys((name,), arrays[name].type, cells))
    schema = pa.schema((name, array.type) for name, array in arrays.items())
    return record_batch(list(arrays.values()), with_widest_keys(with_shapes(schema, shapes), widest), len(rows))


def cells_array(name: str, cells: list[Any], ignores: Ignores, *, are_numbered: bool = True) -> pa.Array:
    """A column from its cells, which have been through `copy_row`. If they `are_numbered`, a message names the row."""
    try:
        array = _inferred(cells)
    except ARROW_ERRORS as error:
        if ignores(name):
            return pa.nulls(len(cells))
        raise DataError(
            f"the column {name!r} has values of mixed or unknown types ({_odd_cell(cells, are_numbered) or error}). "
            "Give it one type, with None for a missing value, or leave it out with `drop`."
        ) from None
    item = array.type.value_type if pa.types.is_list(array.type) else array.type
    if pa.types.is_decimal(item) and item.scale <= _NUMERIC.scale and item.precision - item.scale <= 29:
        return array.cast(_NUMERIC if item == array.type else pa.list_(_NUMERIC))
    return array


def cells_shape(name: str, cells: list[Any], kind: pa.DataType, ignores: Ignores) -> Shape:
    """The usual shape of the cells that were arrays of several axes, which `cells_array` gave the type `kind`."""
    if not pa.types.is_list(kind):
        return ()
    shapes = Counter(cell.matrix_shape for cell in cells if isinstance(cell, _Flattened))
    usual = max(shapes, key=shapes.__getitem__, default=())
    for shape in shapes.keys() - {usual} if is_fractional(kind) and not ignores(name) else ():
        if math.prod(shape) == math.prod(usual):  # A row of another size is found later, as a bad one.
            raise DataError(f"the column {name!r} has the shapes {list(usual)} and {list(shape)}. Give it one.")
    return usual


def _inferred(cells: list[Any]) -> pa.Array:
    """Raises where Arrow would infer a type that changes some of the values."""
    types = set(map(type, cells))
    if any(issubclass(kind, datetime) for kind in types):
        if date in types:
            raise TypeError("both dates and times")
        if len({cell.tzinfo is None for cell in cells if isinstance(cell, datetime)}) > 1:
            raise TypeError("times with a zone and without")
    is_unsigned = types - {type(None)} == {int} and max(filter(None, cells), default=0) >= 2**63
    with suppress(*ARROW_ERRORS):
        return pa.array(cells, pa.uint64() if is_unsigned else None)
    return pa.array(cells, from_pandas=True)  # pandas writes NaN for a missing string or list.


def _odd_cell(cells: list[Any], is_numbered: bool) -> str | None:
    """The first cell that is not of the usual type, for a message."""

    def kind(cell: Any) -> str:
        return "number" if isinstance(cell, int | float | np.number) else type(cell).__name__

    counts = Counter(kind(cell) for cell in cells if cell is not None)
    if len(counts) < 2:
        return None
    usual = counts.most_common(1)[0][0]
    row, cell = next((row, cell) for row, cell in enumerate(cells) if cell is not None and kind(cell) != usual)
    return f"{row_place(row) if is_numbered else 'one row'} has the {kind(cell)} {shown(cell)}, and most have a {usual}"
