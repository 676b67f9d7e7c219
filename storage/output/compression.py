"""Lossless compression of numeric arrays: their bytes are grouped by significance, and each group goes through zstd."""

from typing import IO

import numpy as np
import pyarrow as pa

_CHUNK_BYTES = 2**22
_LENGTH_BYTES = 4


def write_array(sink: IO[bytes], array: np.ndarray) -> None:
    """Write an array's values in C order, a chunk at a time. The caller records its dtype and shape."""
    codec = pa.Codec("zstd", 1)
    for chunk in _chunks(np.ascontiguousarray(array)):
        for plane in np.ascontiguousarray(chunk.T):
            frame = codec.compress(plane.data)
            sink.write(len(frame).to_bytes(_LENGTH_BYTES, "little"))
            sink.write(frame)


def read_array(source: IO[bytes], dtype: str, shape: list[int]) -> np.ndarray:
    """The inverse of `write_array`. Raises `ValueError` if the data is damaged."""
    if np.dtype(dtype).hasobject:
        raise ValueError("an array holds Python objects")
    array, codec = np.empty(shape, dtype), pa.Codec("zstd")
    for chunk in _chunks(array):
        for plane in chunk.T:
            frame = source.read(int.from_bytes(source.read(_LENGTH_BYTES), "little"))
            try:
                plane[:] = np.frombuffer(codec.decompress(frame, len(plane)), np.uint8)
            except OSError as error:  # Arrow's type for a bad frame.
                raise ValueError(error) from None
    return array


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    """uint8 views `[values, bytes of a value]` of a C-contiguous array."""
    values, step = array.reshape(-1), max(_CHUNK_BYTES // max(array.itemsize, 1), 1)
    starts = range(0, len(values), step) if array.nbytes else ()
    return [values[start : start + step].view(np.uint8).reshape(-1, array.itemsize) for start in starts]
