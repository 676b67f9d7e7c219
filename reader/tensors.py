"""From Arrow columns to what a training loop takes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..storage.columns import is_vector, plain_array


def column_values(array: pa.Array | pa.ChunkedArray) -> torch.Tensor | list[Any]:
    """A tensor where one holds the values exactly, with NaN for a null float. Otherwise a list, with None."""
    array = items = plain_array(array)
    shape: tuple[int, ...] = (len(array),)
    if is_vector(array.type) and not array.null_count and len(pc.unique(pc.list_value_length(array))) == 1:
        items = array.flatten()
        shape = len(array), len(items) // len(array)
    whole = pa.types.is_integer(items.type) or pa.types.is_boolean(items.type)
    if pa.types.is_floating(items.type) or (whole and not items.null_count):
        return torch.from_numpy(np.array(items.to_numpy(zero_copy_only=False)).reshape(shape))
    return array.to_pylist()
