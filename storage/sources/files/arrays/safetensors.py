"""The tensors of a `.safetensors` file: a header's length in 8 bytes, that header as JSON, and then the values.

The `safetensors` library opens only local paths, and has no bfloat16 without torch. So the header is parsed here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .....quantization.errors import DataError
from .dense import Array

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_TYPES = {
    "BOOL": "?",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}
_Size = Annotated[int, Field(ge=0, lt=2**62)]


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    dtype: str
    shape: tuple[_Size, ...] = Field(max_length=32)
    data_offsets: tuple[_Size, _Size]


class _Header(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    __pydantic_extra__: dict[str, _Entry] = Field(init=False)
    metadata: object = Field(default=None, alias="__metadata__")


class _BFloat16(Array):
    """Stored in 16 bits, and given as float32."""

    def rows(self, start: int, stop: int, batch_rows: int) -> Iterator[np.ndarray]:
        for bits in Array(self.source, self.offset, np.dtype("<u2"), self.shape).rows(start, stop, batch_rows):
            yield np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


@dataclass
class UnsupportedTensor(Array):
    """A tensor of a type such as F8_E4M3. It is an error only if it is chosen."""

    type_name: str = ""


def _entries(opened: pa.NativeFile, size: int) -> tuple[dict[str, _Entry], int]:
    """The tensors by name, and where their values start."""
    length = int.from_bytes(opened.read_at(8, 0), "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise DataError(
            f"as safetensors it has a header of {length:,} bytes, in a file of {size:,}. "
            "It is cut short, or is not such a file."
        )
    try:
        return _Header.model_validate_json(opened.read_at(length, 8)).__pydantic_extra__, 8 + length
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise DataError(f"its safetensors header is damaged ({problem[:200]}). Write it again.") from None


def safetensors_arrays(opened: pa.NativeFile, size: int) -> dict[str, Array]:
    """A file's tensors by name. Raises `DataError` unless they fill it exactly, as the format demands."""
    entries, first = _entries(opened, size)
    arrays, end = dict[str, Array](), 0
    array: Array
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        start, stop = entry.data_offsets
        if entry.dtype == "BF16":
            array, item = _BFloat16(opened, first + start, np.dtype(np.float32), entry.shape), 2
        elif entry.dtype in _TYPES:
            dtype = np.dtype(_TYPES[entry.dtype])
            array, item = Array(opened, first + start, dtype, entry.shape), dtype.itemsize
        else:
            array, item = UnsupportedTensor(opened, 0, np.dtype(np.uint8), entry.shape, type_name=entry.dtype), 0
        if start != end or stop < start or (item and stop - start != item * math.prod(entry.shape)):
            raise DataError(f"the offsets of its tensor {name!r} do not fit the tensors' shapes. Write it again.")
        arrays[name], end = array, stop
    if first + end != size:
        problem = "is cut short" if size < first + end else "has more after its tensors"
        raise DataError(f"it {problem}: they end at byte {first + end:,}, and it has {size:,}. Write it again.")
    if not arrays:
        raise DataError("it holds no tensor. Leave it out.")
    return dict(sorted(arrays.items()))
