"""Converts ids to the int64 keys of the id index. An integer is its own key; a string's key is its hash."""

import uuid
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError
from ...quantization.kernels.jit import frozen, kernel
from ..base.columns import is_bytes, is_text, plain_array, plain_type
from . import uuids

_NO_OFFSETS, _NO_BYTES = frozen(np.zeros(0, np.int64)), frozen(np.zeros(0, np.uint8))


class Keys(NamedTuple):
    """Some ids as arrays. `offsets` and `data` are Arrow's for strings, and empty for integers."""

    keys: np.ndarray
    valid: np.ndarray
    """False for a null, and for an integer that the id column cannot hold."""
    offsets: np.ndarray
    data: np.ndarray


def is_string(kind: pa.DataType) -> bool:
    """Whether ids of this type are text or bytes."""
    return is_text(plain_type(kind)) or is_bytes(plain_type(kind))


def keys_of(ids: pa.Array, kind: pa.DataType) -> Keys:
    """The keys of ids, for an id column of the type `kind`."""
    ids = plain_array(uuids.as_stored(ids, kind))
    if pa.types.is_floating(ids.type):
        ids = pa.array(ids.to_numpy(zero_copy_only=False), from_pandas=True)  # NaN is null.
    if len(ids) > ids.null_count and is_string(ids.type) != is_string(kind):
        raise ConfigError(f"the ids are {kind}, so they cannot be looked up by {ids.type}.")
    valid = ids.is_valid().to_numpy(zero_copy_only=False) if ids.null_count else np.ones(len(ids), bool)
    if is_string(kind):
        ids = ids.cast(pa.large_binary()) if valid.any() else pa.nulls(len(ids), pa.large_binary())
        offsets = frozen(np.frombuffer(ids.buffers()[1], np.int64, len(ids) + 1, 8 * ids.offset))
        data = frozen(np.frombuffer(ids.buffers()[2] or b"", np.uint8))
        return Keys(frozen(_hash_strings(offsets, data)), valid, offsets, data)
    unsigned = ids.type == pa.uint64()
    try:
        ids = ids if unsigned or ids.type == pa.int64() else ids.cast(pa.int64())
    except pa.ArrowException:
        raise ConfigError(f"ids must be whole numbers or strings, and these {ids.type} values are not.") from None
    keys = frozen((ids.fill_null(0) if ids.null_count else ids).to_numpy().view(np.int64))
    if unsigned != (kind == pa.uint64()):  # Signed and unsigned ids agree only where the top bit is clear.
        valid = valid & (keys >= 0)
    return Keys(keys, valid, _NO_OFFSETS, _NO_BYTES)


def as_ids(ids: Any) -> tuple[pa.Array, tuple[int, ...]]:
    """A caller's ids as a flat Arrow array, and their shape."""
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        plain = plain_array(ids)
        return plain.cast(pa.uuid()) if ids.type == pa.uuid() else plain, (len(ids),)
    # Python objects stay objects: NumPy would round large integers through float64 and cut a string's last NULs.
    array = np.asarray(ids) if hasattr(ids, "__array__") else np.asarray(ids, object)
    flat = array.reshape(-1)
    try:
        try:
            first = next((value for value in flat if value is not None), None)
            converted = uuids.from_objects(flat.tolist()) if isinstance(first, uuid.UUID) else pa.array(flat)
        except OverflowError:
            converted = pa.array(flat, pa.uint64())
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"ids must be all 64-bit integers, all strings or all UUIDs: {error}") from None
    if pa.types.is_boolean(converted.type) or (converted.type in (pa.float16(), pa.float32()) and len(converted)):
        raise ConfigError(f"ids must be integers or strings, not {converted.type}.")
    return converted, array.shape


@kernel
def _hash_strings(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    """64-bit FNV-1a."""
    keys = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325)
        for k in range(offsets[i], offsets[i + 1]):
            key = (key ^ np.uint64(data[k])) * np.uint64(0x100000001B3)
        keys[i] = key
    return keys
