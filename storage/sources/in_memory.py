"""A caller's own Arrow batch, with the columns that a job would see in a file of it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ...quantization.errors import DataError
from ..base.columns import is_bytes, is_fractional, is_text, is_vector, item_type, map_items, plain_array, plain_type
from .matrices import Shape, matrix_item, shape_of, shapes_of, usual_shape, with_shape
from .options import InputOptions, Roles
from .reshape import Conformer, logical_schema
from .source import Batch
from .spark import vector_sizes

# As bfloat16 bit patterns, all integers this close to zero are below 1e-28 or beyond 1e29 in size.
_UNLIKELY_BITS = 4096
_WIDENED_BITS = (pa.int32(), pa.int64(), pa.float64(), pa.binary(), pa.large_binary(), pa.binary_view())


def conform_batch(
    data: pa.RecordBatch,
    roles: Roles,
    widths: Mapping[str, int],
    bfloat16: Sequence[str] = (),
    shapes: Mapping[str, Shape] | None = None,
) -> pa.RecordBatch:
    """Reshape a batch as the job's readers do a file's.

    Struct fields get their dotted names, and Spark vectors become lists, of the given `widths` where known. So do
    features that are lists of lists, of the given `shapes` where known, and named ones that are vectors in text. The
    columns that `bfloat16` or `roles.fitted_bfloat16` names become float32.
    """
    if any(pa.types.is_struct(plain_type(kind)) for kind in data.schema.types):
        structs = [
            plain_array(array) if pa.types.is_struct(plain_type(array.type)) else array for array in data.columns
        ]
        schema = pa.schema(field.with_type(array.type) for field, array in zip(data.schema, structs, strict=True))
        data = _reshaped(pa.record_batch(structs, schema=schema), InputOptions(), roles, widths)
    known = shapes_of(data.schema) | dict(shapes or {})
    for index, field in enumerate(data.schema):
        is_feature, shape = roles.names_feature(field.name), known.get(field.name, ())
        item = pa.float64() if is_text(item_type(field.type)) and widths.get(field.name, 1) > 1 else None
        if item is None and (item := matrix_item(field.type)) is not None and roles.allows_feature(field.name):
            shape, is_regular = (shape, True) if shape else usual_shape(data.column(index))
            is_unseen = data.column(index).null_count == len(data)
            is_feature |= is_fractional(item) and (is_regular or is_unseen)
        if item is not None and is_feature:
            flat = with_shape(pa.field(field.name, pa.list_(item)), shape)
            data = data.set_column(index, flat, _conformed(data, pa.schema([flat]), InputOptions()).column(0))
    if bfloat16 or roles.fitted_bfloat16:
        for index, field in enumerate(data.schema):
            if field.name in roles.fitted_bfloat16 and item_type(field.type) in _WIDENED_BITS:
                bits = _as_16_bits(plain_array(data.column(index)), field.name)
                data = data.set_column(index, with_shape(pa.field(field.name, bits.type), shape_of(field)), bits)
        data = _reshaped(data, InputOptions(bfloat16=[*bfloat16, *roles.fitted_bfloat16]), roles, widths)
    return data


def _reshaped(data: pa.RecordBatch, options: InputOptions, roles: Roles, widths: Mapping[str, int]) -> pa.RecordBatch:
    def spark_width(column: pa.Field) -> int | None:
        vectors = Conformer(pa.schema([column]), options, {})(Batch(data)).data.column(0)
        return widths.get(column.name) or int(vector_sizes(vectors).max(initial=0))

    return _conformed(data, logical_schema(data.schema, options, roles, spark_width), options)


def _conformed(data: pa.RecordBatch, schema: pa.Schema, options: InputOptions) -> pa.RecordBatch:
    batch = Conformer(schema, options, {})(Batch(data))
    if batch.problems:
        raise min(batch.problems, key=lambda problem: problem.row)
    return batch.data


def _as_16_bits(array: pa.Array, name: str) -> pa.Array:
    """Restore the type of bit patterns that have passed through Python or a data frame. Numbers are left alone."""
    if is_vector(array.type):
        return map_items(array, lambda items: _as_16_bits(items, name))
    if is_bytes(array.type):
        if {len(value) for value in array.drop_null().to_pylist()} <= {2}:
            return array.cast(pa.binary()).cast(pa.binary(2))
    else:
        values = np.nan_to_num(array.drop_null().to_numpy().astype(np.float64))
        low, high = values.min(initial=0), values.max(initial=0)
        could_be_bits = low >= -(2**15) and high < 2**16 and not 0 < max(-low, high) < _UNLIKELY_BITS
        if array.type != pa.float64():
            if could_be_bits:
                return array.cast(pa.uint16(), safe=False)
        # pandas turns integers into floats, in a column with nulls and in a single row.
        elif not (could_be_bits and values.any() and (values % 1 == 0).all()):
            return array
    raise DataError(
        f"the column {name!r} was fitted as bfloat16, and these values could be either numbers or bit patterns. "
        "Pass the numbers as floats (float32 if they are whole), or the patterns as uint16."
    )
