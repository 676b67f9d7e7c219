"""Lets UUIDs be looked up as text, objects or 16 bytes, whichever way the id column stores them."""

import binascii
import uuid

import pyarrow as pa
import pyarrow.compute as pc

from ..base.columns import is_text, plain_array, plain_type

_BYTES = pa.binary(16)
_TEXT = "^[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}$"


def as_stored(ids: pa.Array, kind: pa.DataType) -> pa.Array:
    """`ids` with UUIDs as an id column of the type `kind` holds them: as 16 bytes, or as lower-case text."""
    if ids.type == pa.uuid() and is_text(plain_type(kind)):
        return pa.array([value and str(value) for value in ids.to_pylist()], pa.string())
    if plain_type(kind) == _BYTES and is_text(plain_type(ids.type)):
        return _parse(plain_array(ids).cast(pa.large_string()))
    return ids


def _parse(text: pa.Array) -> pa.Array:
    """Text that is no UUID keeps its own bytes."""
    is_uuid = pc.match_substring_regex(text, _TEXT).fill_null(False)
    digits = pc.replace_substring(text.filter(is_uuid), "-", "").cast(pa.binary(32))
    if not len(digits):
        return text
    data = pa.py_buffer(binascii.unhexlify(digits.buffers()[1][: 32 * len(digits)]))
    parsed = pa.Array.from_buffers(_BYTES, len(digits), [None, data]).cast(pa.large_binary())
    return pc.replace_with_mask(text.cast(pa.large_binary()), is_uuid, parsed)


def from_objects(values: list[object]) -> pa.Array:
    """An array of `uuid.UUID` objects and None. Raises `ArrowTypeError` if there is anything else."""
    if not all(value is None or isinstance(value, uuid.UUID) for value in values):
        raise pa.ArrowTypeError("some are uuid.UUID objects and some are not")
    return pa.array([value.bytes if isinstance(value, uuid.UUID) else None for value in values], pa.uuid())
