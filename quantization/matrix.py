"""Checking the arrays that callers hand in."""

import ctypes
import math
from typing import Any

import numpy as np

from .errors import BadValueError, ConfigError


def as_float32(values: np.ndarray) -> np.ndarray:
    """Numbers `[rows, columns]` as float32. A finite value that would become infinite is a `BadValueError`."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if values.dtype.kind == "f" and values.dtype.itemsize > 4 and (infinite := np.isinf(narrow)).any():
        for row, column in np.argwhere(infinite & np.isfinite(values))[:1]:
            problem = f"{values[row, column]:g} is beyond the range of float32. Rescale the column, or leave it out."
            raise BadValueError(int(row), int(column), problem)
    return narrow


def float_matrix(x: Any, width: int | None = None) -> np.ndarray:
    """A caller's `[rows, width]` numbers as float32. Masked entries count as missing."""
    values = np.ma.filled(x.astype(np.float64), np.nan) if isinstance(x, np.ma.MaskedArray) else np.asarray(x)
    if values.ndim != 2 or width not in (None, values.shape[1]):
        raise ConfigError(f"expected a matrix of shape [rows, {width or 'features'}], got {list(values.shape)}")
    if width is None and not values.shape[1]:
        raise ConfigError("the matrix has no features")
    if values.dtype.kind not in "fiub":
        raise ConfigError(f"expected a matrix of numbers, got {values.dtype}")
    return as_float32(values)


def aligned_empty(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Starts on a cache line. NumPy promises only 16 bytes, which splits every other vector store over two lines."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # NumPy's own ways take microseconds.
    return np.ndarray(shape, dtype, memory, -start % 64)


def output_array(out: np.ndarray | None, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A new array, or the caller's if it is exactly what is needed."""
    if out is None:
        return aligned_empty(shape, dtype)
    if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype or not out.flags.writeable:
        got = f"{out.dtype} {list(out.shape)}" if isinstance(out, np.ndarray) else type(out).__name__
        raise ConfigError(f"out must be a writable {np.dtype(dtype)} array of shape {list(shape)}, got {got}")
    return out
