"""Matrix columns. A job reads one as a flat list, with its shape in the metadata of its field."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import BadValueError
from ..base.columns import is_numeric, is_vector, item_type, plain_array

Shape = tuple[int, ...]
PADDING_ADVICE = "Give every row that shape, with vectors of zeros as padding (a missing matrix is null)."
_SHAPE = b"featpack.shape"


def shape_of(field: pa.Field) -> Shape:
    """The shape that a field or its tensor type states. Empty unless that has two axes or more."""
    if isinstance(kind := field.type, pa.FixedShapeTensorType):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
    else:
        shape = json.loads((field.metadata or {}).get(_SHAPE, "[]"))
    return tuple(shape) if len(shape) > 1 and all(shape) else ()


def shapes_of(schema: pa.Schema) -> dict[str, Shape]:
    """The shape of each column that states one."""
    return {field.name: shape for field in schema if (shape := shape_of(field))}


def with_shape(field: pa.Field, shape: Shape) -> pa.Field:
    """The field for which `shape_of` gives this shape, or none if it has fewer than two axes."""
    if len(shape) > 1:
        return field.with_metadata({_SHAPE: json.dumps(shape)})
    return field.remove_metadata() if _SHAPE in (field.metadata or {}) else field


def with_shapes(schema: pa.Schema, shapes: Mapping[str, Shape]) -> pa.Schema:
    """The schema with these shapes for those of the columns that it has."""
    if not shapes:
        return schema
    fields = (with_shape(field, shapes[field.name]) if field.name in shapes else field for field in schema)
    return pa.schema(fields, schema.metadata)


def matrix_item(kind: pa.DataType) -> pa.DataType | None:
    """The type of the numbers in lists of lists. None for any other type."""
    if not is_vector(kind) or not is_vector(kind := item_type(kind)):
        return None
    while is_vector(kind):
        kind = item_type(kind)
    return kind if is_numeric(kind) else None


def _flattened(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
    """The numbers of lists of lists; and by row their count, their shape, and whether its lists differ in length."""
    counts, is_ragged = pc.list_value_length(array).fill_null(0).to_numpy(), np.zeros(len(array), bool)
    values, axes = plain_array(array.flatten()), [counts]
    while is_vector(values.type):
        lengths, owners = pc.list_value_length(values).fill_null(0).to_numpy(), np.repeat(range(len(array)), counts)
        is_ragged[owners[1:][(np.diff(lengths) != 0) & (np.diff(owners) == 0)]] = True
        inner = np.bincount(owners, lengths, len(array)).astype(np.int64)
        axes.append(inner // np.maximum(counts, 1))
        counts, values = inner, plain_array(values.flatten())
    return values, counts, np.stack(axes, axis=1), is_ragged


def usual_shape(array: pa.Array) -> tuple[Shape, bool]:
    """The commonest shape among lists of lists, if any has one, and whether all that are not empty have its size."""
    _, counts, shapes, is_ragged = _flattened(plain_array(array))
    found = Counter(map(tuple, shapes[~is_ragged & (counts > 0)].tolist()))
    return max(found, key=found.__getitem__, default=()), not is_ragged.any() and len(set(map(math.prod, found))) == 1


def flatten_matrices(array: pa.Array, name: str, problems: list[BadValueError], shape: Shape = ()) -> pa.Array:
    """One list for each row, in row-major order. A row that is ragged, or not of `shape`, is null and a problem."""
    array = plain_array(array)
    values, counts, shapes, is_bad = _flattened(array)
    problem = "its lists differ in length, so it is not a matrix. Pad them to one length."
    problems.extend(BadValueError(row, name, problem) for row in np.flatnonzero(is_bad).tolist())
    if shape:  # An empty row is left to the caller, for which it may be a missing one.
        is_other = ~is_bad & (counts > 0) & ((shapes != shape).any(axis=1) if shapes.shape[1] == len(shape) else True)
        for row in np.flatnonzero(is_other).tolist():
            problems.append(BadValueError(row, name, other_shape(shapes[row].tolist(), shape)))
        is_bad |= is_other
    is_null = is_bad | array.is_null().to_numpy(zero_copy_only=False)
    values = values.filter(np.repeat(~is_null, counts)) if is_bad.any() else values
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(counts * ~is_null)], values, mask=pa.array(is_null))


def other_shape(found: Sequence[int], wanted: Shape) -> str:
    """The problem of a matrix that has the wrong shape."""
    return f"the matrix has the shape {list(found)}, not {list(wanted)}. {PADDING_ADVICE}"
