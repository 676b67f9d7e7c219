"""Vectors that are stored as text, as bytes or as lists of lists. Each is read as a vector or gets a warning."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.columns import is_bytes, is_fractional, is_text, item_type
from .matrices import matrix_item, usual_shape, with_shape
from .options import InputOptions, Roles
from .structs import with_nested_fields
from .text_vectors import as_cells, holds_fractions, is_vector_text, parse_vectors

_SAMPLED_CELLS = 64
# A few whole numbers are more often a date, a phone number or some tags.
_FEWEST_INTEGERS = 8


def candidates(schema: pa.Schema, roles: Roles) -> pa.Schema:
    """The columns and struct fields that may hide a vector, and have no role but that of a feature."""
    return pa.schema(
        (name, kind)
        for field in schema
        if roles.names_feature(field.name) or not (field.name in roles.as_used or field.name in roles.as_dropped)
        for name, kind in with_nested_fields(field)
        if is_text(item_type(kind)) or is_bytes(kind) or matrix_item(kind) is not None
    )


def first_values(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> dict[str, pa.Array]:
    """Some values of each column, from the first batch that has any. Reads no further than it must."""
    found: dict[str, pa.Array] = {}
    for batch in batches:
        for name in set(schema.names) - found.keys():
            values = as_cells(batch[name]) if is_text(item_type(batch[name].type)) else batch[name]
            if is_text(values.type):
                values = values.filter(pc.not_equal(values, "[]"))
            if values.null_count < len(values):
                found[name] = values.drop_null()[:_SAMPLED_CELLS]
        if len(found) == len(schema):
            break
    return found


def settle_vectors(
    schema: pa.Schema, samples: Mapping[str, pa.Array], options: InputOptions, roles: Roles
) -> tuple[pa.Schema, dict[str, str]]:
    """The schema with lists for the hidden vectors that are features, and the others as `Survey.unread_vectors`."""
    unread, owners = {}, {name: field.name for field in schema for name, _ in with_nested_fields(field)}
    for name in filter(samples.__contains__, owners):
        values, is_named, shape = samples[name], roles.names_feature(name), tuple[int, ...]()
        if (item := matrix_item(values.type)) is not None:
            shape, is_regular = usual_shape(values)
            problem = "" if is_regular else "Its lists differ in length: pad them to one shape."
            is_feature = is_named or (is_regular and is_fractional(item) and roles.allows_feature(name))
            if not is_feature and (is_regular or is_fractional(item)):
                unread[name] = problem
        elif is_bytes(values.type):
            is_feature = False
            if kind := _float_type(values.to_pylist()):
                unread[name] = f"If it holds {kind} values, store them as a list: numpy.frombuffer(cell, '{kind}')."
        else:
            found, item = values.filter(is_vector_text(values)), pa.float64()
            is_feature = is_named and 2 * len(found) > len(values)
            if not is_named and 2 * len(found) > len(values):
                unread |= _unread_text(name, found, options)
            elif not is_named and 2 * holds_fractions(values).sum() > len(values):
                unread[name] = "Write each value as a list such as [0.1, 0.2], and name the column in --features."
        if owners[name] != name:
            if name in unread:
                unread[owners[name]] = f"Its field is {name!r}. {unread.pop(name) or 'Name that in --features.'}"
        elif is_feature:
            schema = schema.set(schema.get_field_index(name), with_shape(pa.field(name, pa.list_(item)), shape))
    return schema, unread


def _unread_text(name: str, cells: pa.Array, options: InputOptions) -> dict[str, str]:
    vectors, faults = parse_vectors(cells, options.decimal == ",")
    lengths = set(pc.list_value_length(vectors).drop_null().to_pylist())
    has_fractions = pc.match_substring_regex(cells, r"\d\.|\.\d|\de-").true_count
    has_commas = options.decimal == "," or any("decimal commas" in fault for _, fault in faults)
    if not (has_fractions or has_commas or (len(lengths) == 1 and min(lengths) >= _FEWEST_INTEGERS)):
        return {}
    return {name: faults[0][1] if faults else ""}


def _float_type(cells: list[bytes]) -> str | None:
    """The type of float that cells of one length hold, if all their values are then of a usual size."""
    sizes = {len(cell) for cell in cells}
    # Widest first: a float32 that was widened has a low half of zeros, and passes for two float32s.
    for kind in map(np.dtype, ("float64", "float32")) if len(sizes) == 1 else ():
        if len(cells[0]) >= 8 * kind.itemsize and len(cells[0]) % kind.itemsize == 0:
            content = b"".join(cells)
            is_two_halves = kind.itemsize == 8 and _is_usual(np.frombuffer(content, np.float32)[::2])
            if _is_usual(np.frombuffer(content, kind)) and not is_two_halves:
                return kind.name
    if len(sizes) == 1 and len(cells[0]) >= 16 and len(cells[0]) % 2 == 0:
        halves = np.frombuffer(b"".join(cells), np.float16)
        # Most pairs of bytes are a float16. But those of a hash are often large, and those of ASCII never negative.
        if len(halves) >= 64 and (np.abs(halves) < 100).all() and (halves < 0).any():
            return "float16"
    return None


def _is_usual(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(values.any() and ((values == 0) | ((np.abs(values) > 1e-12) & (np.abs(values) < 1e6))).all())
