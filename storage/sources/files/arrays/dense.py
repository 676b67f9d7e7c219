"""Dense arrays in `.npy` and `.npz` files and in headerless binary, read a range of rows at a time."""

import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from .....quantization.base.serialization import NPY_HEADER_LOCK
from .....quantization.errors import ConfigError, DataError
from ....base.batches import pooled
from ...options import InputOptions

_HEADER_BYTES = 2**14
# An array in column order takes one read per column, or one pass if compressed, for each block of this size.
_BLOCK_BYTES, _COMPRESSED_BLOCK_BYTES = 2**25, 2**27


@dataclass
class Array:
    """An array whose values start at `offset` in a file that can seek."""

    source: Any
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool = False

    @property
    def row_bytes(self) -> int:
        """The bytes of one row."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def _fill(self, target: np.ndarray, offset: int) -> None:
        self.source.seek(self.offset + offset)
        if self.source.readinto(target.view(np.uint8)) != target.nbytes:
            raise DataError("the array is cut short. Write it again.")

    def slice(self, start: int, stop: int) -> np.ndarray:
        """A range of rows as one array."""
        return next(self.rows(start, stop, max(stop - start, 1)), np.empty((0, *self.shape[1:]), self.dtype))

    def as_one_row(self) -> "Array":
        """With a first axis of length 1."""
        return replace(self, shape=(1, *self.shape))

    def rows(self, start: int, stop: int, batch_rows: int) -> Iterator[np.ndarray]:
        """Arrays of exactly `batch_rows` rows, but for the last."""
        width, size, step = math.prod(self.shape[1:]), self.dtype.itemsize, batch_rows
        if self.fortran:
            block = _COMPRESSED_BLOCK_BYTES if isinstance(self.source, zipfile.ZipExtFile) else _BLOCK_BYTES
            step *= max(block // (batch_rows * self.row_bytes), 1)
        for first in range(start, stop, step):
            count = min(step, stop - first)
            values = pooled(self.dtype, count * width)
            if self.fortran:
                for column, target in enumerate(values.reshape(width, count)):
                    self._fill(target, (column * self.shape[0] + first) * size)
            else:
                self._fill(values, first * self.row_bytes)
            values = values.reshape((count, *self.shape[1:]), order="F" if self.fortran else "C")
            yield from (values[row : row + batch_rows] for row in range(0, count, batch_rows))


def npy_array(source: Any, offset: int, size: int) -> Array:
    """The array saved in the `size` bytes from `offset`."""
    source.seek(offset)
    head = io.BytesIO(source.read(min(size, _HEADER_BYTES)))
    if not head.getvalue().startswith(b"\x93NUMPY"):
        raise DataError(
            "it has no NumPy header. Leave out any --input-format. If it is headerless binary, give the values' type "
            "and the values in a row, such as --dtype float32 --width 128."
        )
    try:
        first_version = np.lib.format.read_magic(head) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        with NPY_HEADER_LOCK:
            shape, fortran, dtype = read(head)
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"its NumPy header is damaged ({str(error)[:200]}). Write it again.") from None
    array = Array(source, offset + head.tell(), dtype, shape, fortran and len(shape) > 1)
    held, stated = size - head.tell(), math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and (held != stated or min(shape, default=0) < 0):
        problem = "is cut short" if held < stated else "has more after the array (save one array to a file)"
        raise DataError(f"it {problem}: the shape {shape} of {dtype} takes {stated:,} bytes, and it has {held:,}.")
    return array


def headerless_array(source: pa.NativeFile, size: int, options: InputOptions) -> Array:
    """The matrix that `--dtype` and `--width` describe."""
    if not options.dtype or not options.width:
        raise ConfigError("headerless binary input needs --dtype and --width, such as --dtype float32 --width 128.")
    try:
        dtype = np.dtype("<u2" if options.dtype == "bfloat16" else options.dtype)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "fiu" or options.dtype in ("float", "int"):
        raise ConfigError(f"--dtype {options.dtype} is not a type of number such as float16, float32, bfloat16 or >f8.")
    rows, rest = divmod(size, options.width * dtype.itemsize)
    if rest:
        raise DataError(
            f"its {size:,} bytes are not a whole number of rows of {options.width:,} {options.dtype} values "
            f"({rest:,} are left over). Check --dtype and --width, and that the file is complete and has no header."
        )
    return Array(source, 0, dtype, (rows, options.width))


def npz_arrays(opened: pa.NativeFile, stack: ExitStack) -> dict[str, Array]:
    """An archive's arrays by name. They can be read until `stack` closes."""
    archive, arrays = stack.enter_context(zipfile.ZipFile(opened)), {}
    for info in archive.infolist():
        if info.filename.endswith(".npy"):
            source, offset = stack.enter_context(archive.open(info)), 0
            if info.compress_type == zipfile.ZIP_STORED:  # zipfile would read up to a place instead of seeking to it.
                lengths = struct.unpack("<HH", opened.read_at(4, info.header_offset + 26))
                source, offset = opened, info.header_offset + 30 + sum(lengths)
            arrays[info.filename.removesuffix(".npy")] = npy_array(source, offset, info.file_size)
    if not arrays:
        raise DataError("it is a zip archive with no NumPy array in it. Unpack it, or save the table as CSV.")
    return arrays
