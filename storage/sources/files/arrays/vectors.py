"""The vector files of the nearest-neighbour benchmarks. All are little-endian, and their suffix gives their type.

Each row of an `.fvecs` file starts with its length as an int32. An `.fbin` file starts with its rows and their length.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .....quantization.errors import ConfigError, DataError
from ...options import InputOptions
from ..format import row_place
from .dense import Array

VECTOR_TYPES = {
    "fvecs": "float32",
    "ivecs": "int32",
    "bvecs": "uint8",
    "fbin": "float32",
    "f16bin": "float16",
    "ibin": "int32",
    "u8bin": "uint8",
    "i8bin": "int8",
}


@dataclass
class _PrefixedRows(Array):
    def rows(self, start: int, stop: int, batch_rows: int) -> Iterator[np.ndarray]:
        width = self.shape[1]
        record = np.dtype([("length", "<i4"), ("values", self.dtype, (width,))])
        for records in Array(self.source, 0, record, self.shape[:1]).rows(start, stop, batch_rows):
            for row in np.flatnonzero(records["length"] != width)[:1]:
                raise DataError(
                    f"{row_place(start + row)} states {records['length'][row]:,} values, and the first {width:,}. "
                    "Write the file again with vectors of one length."
                )
            yield records["values"]
            start += len(records)


def stated_shape(format_name: str, head: bytes, size: int) -> tuple[int, int, int]:
    """The rows and width that a file's first 8 bytes state, and the size that it then has."""
    first, second = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    item = np.dtype(VECTOR_TYPES[format_name]).itemsize
    if format_name.endswith("vecs"):
        rows = -(-size // (4 + first * item))
        return rows, first, rows * (4 + first * item)
    return first, second, 8 + first * second * item


def matching_formats(opened: pa.NativeFile, size: int) -> list[str]:
    """The formats whose header the file has. A first value could pass for the length of a single row."""
    head, found = opened.read_at(8, 0), []
    for name in VECTOR_TYPES:
        rows, width, stated = stated_shape(name, head, size)
        lengths_agree = rows > 1 and stated == size and opened.read_at(4, size - size // rows) == head[:4]
        if width and (lengths_agree if name.endswith("vecs") else rows > 1 and stated == size):
            found.append(name)
    return found


def vector_file(opened: pa.NativeFile, size: int, format_name: str, options: InputOptions) -> Array:
    """The matrix in a file of one of `VECTOR_TYPES`."""
    kind, (rows, width, stated) = VECTOR_TYPES[format_name], stated_shape(format_name, opened.read_at(8, 0), size)
    if stated != size:
        is_vecs = format_name.endswith("vecs")
        cause = "It is cut short, or is not such a file" if size < stated else "It may hold neighbours and distances"
        repair = "cut it where a row ends" if is_vecs else "write their number in its first 4 bytes"
        raise DataError(
            f"as {format_name} it has {rows:,} rows of {width:,} {kind} values, which take {stated:,} bytes, but it "
            f"has {size:,}. {cause}. If you kept only the first rows of a larger file, {repair}."
        )
    dtype = np.dtype(kind).newbyteorder("<")
    if options.width not in (None, width) or options.dtype not in (None, kind, dtype.str, dtype.str[1:]):
        raise ConfigError(f"it states rows of {width:,} {kind} values. Leave --dtype and --width out.")
    if format_name.endswith("vecs"):
        return _PrefixedRows(opened, 0, dtype, (rows, width))
    return Array(opened, 8, dtype, (rows, width))
