"""Converts Arrow columns to tensors, and checks the readers' common arguments."""

import numbers
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..quantization import ConfigError
from ..storage.base.columns import plain_array

Values = torch.Tensor | list[Any]


def column_values(array: pa.Array | pa.ChunkedArray, shape: list[int] | None) -> Values:
    """A tensor `[rows, *shape]` with NaN for a null. If `shape` is None, a list with None for a null."""
    if shape is None:
        return _temporal_as_integers(plain_array(array)).to_pylist()
    return torch.from_numpy(column_array(array, shape).copy())


def column_array(array: pa.Array | pa.ChunkedArray, shape: list[int]) -> np.ndarray:
    """A regular column as `[rows, *shape]`. It may be a read-only view."""
    array = plain_array(array)
    items = _temporal_as_integers(plain_array(array.flatten()) if shape else array)
    return items.to_numpy(zero_copy_only=False).reshape(len(array), *shape)


def _temporal_as_integers(array: pa.Array) -> pa.Array:
    """View times and dates as integers in their stored unit, which keeps nanoseconds."""
    if pa.types.is_temporal(array.type) and not pa.types.is_interval(array.type):
        return array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return array


def on_host(values: Any) -> Any:
    """A tensor as a NumPy array in host memory. Other values are returned unchanged."""
    if not isinstance(values, torch.Tensor):
        return values
    return values.numpy(force=not values.is_cpu or values.requires_grad)  # Forcing costs microseconds.


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int. Raises `ConfigError` unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number from {minimum} up, not {value!r}")
    return int(value)


def device_and_dtype(device: Any, dtype: torch.dtype | None) -> tuple[torch.device | None, torch.dtype | None]:
    """Normalize the arguments of a `.to`, where a dtype may also come first."""
    if isinstance(device, torch.dtype):
        device, dtype = None, device
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype must be a floating-point type such as torch.float16, not {dtype!r}")
    return None if device is None else torch.device(device), dtype
