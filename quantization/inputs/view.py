"""A codec that decodes some features of another codec's rows, and the two segments that only such a view has."""

from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

import numpy as np

from ..codec import Codec
from ..errors import ConfigError
from ..forms import Mask, Table
from ..forms.bitpack import BitLayout


@dataclass(eq=False, repr=False)
class CodecView(Codec):
    """Decodes the packed rows of another codec. It cannot encode.

    Its segments need not be adjacent, or start at the row's first byte: `spans` says where each one lies.

    Args:
        starts: The first byte of each segment.
        row_bytes: The size of a packed row.
    """

    starts: list[int] = field(default_factory=list)
    row_bytes: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._read_bytes, self.bytes_per_row = self.bytes_per_row, self.row_bytes
        self.spans = [slice(start, start + s.size) for start, s in zip(self.starts, self.segments, strict=True)]
        if any(span.start < 0 or span.stop > self.row_bytes for span in self.spans):
            raise ValueError(f"a segment lies outside the row's {self.row_bytes} bytes")

    def __reduce__(self) -> tuple[Any, ...]:
        return CodecView, tuple(getattr(self, each.name) for each in fields(self))

    def decode_scattered(self, addresses: np.ndarray, out: np.ndarray) -> None:
        if 2 * self._read_bytes < self.bytes_per_row:  # Gathering whole rows would mostly copy bytes that go unread.
            self.decode_at(addresses, out)
        else:
            super().decode_scattered(addresses, out)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("this codec is a view that only decodes. Encode with the fit's codec, and save that one.")

    encode = reference_encode = to_plain = _refuse


@dataclass(eq=False)
class SpacedTable(Table):
    """A table whose codes lie apart: `skips[j]` bits of other features come before code j."""

    skips: np.ndarray = field(kw_only=True)

    def _bit_layout(self) -> BitLayout:
        return BitLayout(self.bits, self.order, self.skips)


@dataclass(eq=False)
class PartialMask(Mask):
    """A mask that reads only some of its bits."""

    def _check_slots(self) -> None:
        if (self.slots < 0).any():
            raise ValueError("mask bits count from 0")
