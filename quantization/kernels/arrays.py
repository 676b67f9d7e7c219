"""Validation, conversion and allocation of arrays."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import BadValueError, ConfigError, did_you_mean
from .frames import as_numpy, frame_blocks, holds_vectors, hugging_face_view, is_hugging_face

FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_float32(values: np.ndarray) -> np.ndarray:
    """Numbers `[rows, columns]` as float32. A finite value that would become infinite is a `BadValueError`."""
    if values.dtype.kind in "iu" and values.dtype.itemsize > 4:
        values = values.astype(np.float64)  # The pipeline converts via float64, and ties must round alike.
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if values.dtype.kind == "f" and values.dtype.itemsize > 4 and (infinite := np.isinf(narrow)).any():
        for row, column in np.argwhere(infinite & np.isfinite(values))[:1]:
            problem = f"{values[row, column]:g} is beyond the range of float32. Rescale the column, or leave it out."
            raise BadValueError(int(row), int(column), problem)
    return narrow


def column_names(x: Any) -> list[str]:
    """The column names of a pandas or Polars frame or an Arrow table. Anything else has none."""
    return [] if isinstance(x, np.ndarray) else [str(name) for name in _labels(x)]


def _labels(frame: Any) -> list[Any]:
    if is_hugging_face(frame):
        return list(hugging_face_view(frame).column_names or ())
    return list(frame.column_names if hasattr(frame, "column_names") else getattr(frame, "columns", ()))


def select_columns(x: Any, name_lists: Sequence[Sequence[str]], width: int | None = None) -> Any:
    """Select a frame's columns by the first of `name_lists` whose names it all has.

    An array, or a frame with none of the names, is returned as it is. One with only some is a `ConfigError`.
    A list shorter than `width` names vector columns, so it does not apply to a frame of `width` scalars.
    """
    present = column_names(x) if name_lists else []
    if not present:
        return x
    labels = dict(zip(present, _labels(x), strict=True))
    name_lists = [names for names in name_lists if labels.keys() & set(names)]
    if len(present) == width and any(len(names) < width for names in name_lists) and not holds_vectors(x):
        name_lists = [names for names in name_lists if len(names) == width]
    for names in name_lists:
        if present == names:
            return x
        if labels.keys() >= set(names):
            if len(labels) < len(present):
                raise ConfigError("the frame has columns of the same name. Rename all but one.")
            selected = [labels[name] for name in names]
            if is_hugging_face(x):
                return x.select_columns(selected)
            return x.select(selected) if hasattr(x, "column_names") else x[selected]
    for names in name_lists:
        absent = next(name for name in names if name not in labels)
        raise ConfigError(
            f"the frame has no column {absent!r}.{did_you_mean(absent, labels.keys() - set(names))} "
            "To match its columns by position, pass it as a NumPy array."
        )
    return x


def float_matrix(x: Any, width: int | None = None, shapes: Mapping[str, tuple[int, ...]] | None = None) -> np.ndarray:
    """Validate and convert numbers `[rows, width]` to float32. Masked entries become NaN.

    `shapes` are those of the matrix columns. If one fills the row, `x` may also be `[rows, *shape]`.
    """
    if type(x) is not np.ndarray:
        x = side_by_side(blocks, shapes) if (blocks := frame_blocks(x)) else as_numpy(x)
    elif x.dtype.kind == "V":  # As ml_dtypes' bfloat16 is.
        x = as_numpy(x)
    values = np.ma.filled(x.astype(np.float64), np.nan) if isinstance(x, np.ma.MaskedArray) else np.asarray(x)
    if shapes and values.shape[1:] in shapes.values() and math.prod(values.shape[1:]) == width:
        values = values.reshape(len(values), math.prod(values.shape[1:]))
    if values.ndim != 2 or width not in (None, values.shape[1]):
        raise ConfigError(f"expected a matrix of shape [rows, {width or 'features'}], got {list(values.shape)}")
    if width is None and not values.shape[1]:
        raise ConfigError("the matrix has no features")
    if values.dtype.kind not in "fiub":
        raise ConfigError(f"expected a matrix of numbers, got {values.dtype}")
    return as_float32(values)


def side_by_side(blocks: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]] | None = None) -> np.ndarray:
    """The result of `frame_blocks` as `[rows, features]`. Raises `ConfigError` for a matrix not of its `shapes`."""
    for name, shape in (shapes or {}).items():
        if name in blocks and blocks[name].ndim > 2 and blocks[name].shape[1:] != shape:
            raise ConfigError(f"the column {name!r} has the shape {list(blocks[name].shape[1:])}, not {list(shape)}")
    return np.column_stack([block.reshape(len(block), math.prod(block.shape[1:])) for block in blocks.values()])


def aligned_empty(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """`np.empty`, aligned to a cache line. NumPy aligns to 16 bytes, which splits every other vector store."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `memory.ctypes.data` takes microseconds.
    return np.ndarray(shape, dtype, memory, -start % 64)


def output_array(out: np.ndarray | None, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return `out` after checking it, or a new array if it is None."""
    if out is None:
        return aligned_empty(shape, dtype)
    check_out(out, shape, dtype)
    return out


def check_out(out: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    """Raise `ConfigError` unless `out` is a writable array of this shape and type."""
    if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype or not out.flags.writeable:
        needed = f"a writable {np.dtype(dtype)} array of shape {list(shape)}"
        raise ConfigError(f"out must be {needed}, got {describe_array(out)}")


def describe_array(value: Any) -> str:
    """Describe a value's type and shape for an error message."""
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{'' if value.flags.writeable else 'read-only '}{value.dtype} {list(value.shape)}"
