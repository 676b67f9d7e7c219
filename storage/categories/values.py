"""The kinds of category, and the conversion of an Arrow column to the values of one kind."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import BadValueError, DataError
from ..base.batches import shown
from ..base.columns import is_bytes, is_text, is_vector, item_type, plain_array

Kind = Literal["string", "bytes", "integer", "unsigned", "boolean"]

VALUE_TYPES: dict[Kind, pa.DataType] = {
    "string": pa.large_string(),
    "bytes": pa.large_binary(),
    "integer": pa.int64(),
    "unsigned": pa.uint64(),
    "boolean": pa.bool_(),
}
_INTEGER_TEXT = r"^(0|-?[1-9]\d{0,19})$"


class Categories(NamedTuple):
    """A column's values end to end, with null for a missing one."""

    values: pa.Array
    lengths: pa.Array | None = None
    """For a column of lists, the number of values in each row, or null for a null list."""

    def nested(self, items: pa.Array) -> pa.Array:
        """One item for each of `values`, as a column with these rows."""
        if self.lengths is None:
            return items
        offsets = np.r_[0, np.cumsum(self.lengths.fill_null(0).to_numpy())]
        mask = self.lengths.is_null() if self.lengths.null_count else None
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=mask)

    def row_of(self, index: int) -> int:
        """The row that holds one of `values`."""
        if self.lengths is None:
            return index
        return int(np.searchsorted(np.cumsum(self.lengths.fill_null(0).to_numpy()), index, "right"))


def kind_of(column_type: pa.DataType) -> Kind | None:
    """The kind of a column of this type or of lists of it. None if it cannot hold categories."""
    item = item_type(column_type)
    if is_text(item) or pa.types.is_null(item):
        return "string"
    if is_bytes(item):
        return "bytes"
    if pa.types.is_boolean(item):
        return "boolean"
    if item == pa.uint64():
        return "unsigned"
    # pandas stores integers with a null as floats.
    return "integer" if pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_decimal(item) else None


def read_categories(
    array: pa.Array | pa.ChunkedArray, name: str, kind: Kind, is_list: bool
) -> tuple[Categories, list[BadValueError]]:
    """A column as values of one kind, and its unusable rows. Raises `DataError` if its type cannot hold that kind."""
    array, lengths = plain_array(array), None
    if is_vector(array.type):
        if not is_list and array.null_count < len(array):
            raise DataError(f"the column {name!r} holds {array.type}, but the fit has one category in each row there.")
        lengths = pc.list_value_length(array) if is_list else None
        array = plain_array(array.flatten()) if is_list else pa.nulls(len(array))
    elif is_list:  # A format such as TFRecord shows a list only where a row has several values.
        lengths, array = pa.array(np.ones(len(array), np.int64), mask=np.asarray(array.is_null())), array.drop_null()
    values, faults = as_kind(array, name, kind)
    categories = Categories(values, lengths)
    return categories, [BadValueError(categories.row_of(index), name, fault) for index, fault in faults]


def as_kind(array: pa.Array, name: str, kind: Kind) -> tuple[pa.Array, list[tuple[int, str]]]:
    """Single values in the type of a kind, and the index and problem of each that has no such form.

    An integer and its decimal text are the same category, so that a fit on CSV files serves typed input too.
    """
    wanted, found = VALUE_TYPES[kind], None if is_vector(array.type) else kind_of(array.type)
    if array.null_count == len(array):
        return pa.nulls(len(array), wanted), []
    if found is None or ("boolean" in (kind, found) and found not in (kind, "string")) or found == "boolean" != kind:
        raise DataError(f"the column {name!r} holds {array.type}, but its categories are of the kind {kind}.")
    faults: list[tuple[int, str]] = []

    def without(is_bad: pa.Array | np.ndarray, problem: str) -> pa.Array:
        bad = np.asarray(pa.array(is_bad).fill_null(False))
        faults.extend((index, f"{shown(array[index].as_py())} {problem}") for index in np.flatnonzero(bad).tolist())
        return pc.if_else(bad, None, array) if bad.any() else array

    if pa.types.is_floating(array.type):
        largest = 2.0 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
        numbers = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        array = pa.array(numbers, from_pandas=True)
        is_bad = ~np.isnan(numbers) & ((numbers != np.rint(numbers)) | (np.abs(numbers) > largest))
        array = without(is_bad, "is not an exact integer, so it is no category. Store the column as integers or text.")
        array = array.cast(pa.int64())
    if kind in ("string", "bytes"):
        if found not in ("string", "bytes"):
            array = _integer_text(array)
        try:
            return array.cast(pa.large_binary() if found == "bytes" else pa.large_string()).cast(wanted), faults
        except pa.ArrowInvalid:
            raise DataError(f"the column {name!r} has bytes that are not UTF-8, but its categories are text.") from None
    if pa.types.is_integer(array.type) and kind_of(array.type) != kind:
        array = without(array.to_numpy(zero_copy_only=False) < 0 if kind == "unsigned" else _is_huge(array), _BEYOND)
    elif kind == "boolean" and found == "string":
        array = pc.utf8_lower(array.cast(pa.large_string()))
        array = without(pc.invert(pc.match_substring_regex(array, "^(true|false)$")), "is neither true nor false.")
    elif kind != "boolean" and not pa.types.is_integer(array.type):
        try:
            array = _integer_text(array)
        except pa.ArrowInvalid:
            raise DataError(f"the column {name!r} holds bytes, but its categories are integers.") from None
        problem = "is not an integer, as the column's categories are. Correct it, or fit on the column as text."
        array = without(pc.invert(pc.match_substring_regex(array, _INTEGER_TEXT)), problem)
        bounds = np.iinfo(wanted.to_pandas_dtype())
        wide = array.cast(pa.decimal128(20))
        ends = (pa.scalar(str(end)).cast(wide.type) for end in (bounds.min, bounds.max))
        array = without(pc.or_(pc.less(wide, next(ends)), pc.greater(wide, next(ends))), _BEYOND)
    return array.cast(wanted), faults


_BEYOND = "is beyond the 64-bit type of the column's categories. Fit again on the column as text."


def _is_huge(array: pa.Array) -> pa.Array:
    return pc.greater_equal(array, pa.scalar(2**63, pa.uint64()))


def _integer_text(array: pa.Array) -> pa.Array:
    """As text, with 7 for 7.0."""
    text = array.cast(pa.large_string())
    return text if pa.types.is_integer(array.type) else pc.replace_substring_regex(text, r"^(-?\d+)\.0*$", r"\1")


def to_arrays(values: pa.Array) -> dict[str, np.ndarray]:
    """Values without nulls as plain data: `numbers`, or the `bytes` of all and the `offsets` between them."""
    if not (is_text(values.type) or is_bytes(values.type)):
        return {"numbers": values.to_numpy(zero_copy_only=False)}
    _, offsets, data = values.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset) if len(values) else np.zeros(1, int)
    return {"offsets": offsets - offsets[0], "bytes": np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]}


def from_arrays(arrays: Mapping[str, np.ndarray], kind: Kind) -> pa.Array:
    """The inverse of `to_arrays`. Raises `ValueError` if the arrays are damaged."""
    if kind not in ("string", "bytes"):
        return pa.array(arrays["numbers"], VALUE_TYPES[kind])
    offsets, data = np.ascontiguousarray(arrays["offsets"], np.int64), np.ascontiguousarray(arrays["bytes"], np.uint8)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    values = pa.Array.from_buffers(VALUE_TYPES[kind], len(offsets) - 1, buffers)
    values.validate(full=True)
    return values
