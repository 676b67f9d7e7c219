"""Evenly spaced levels: `(code - zero) * step + offset`, each operation rounded to float32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.serialization import checked_array
from ..kernels.arrays import aligned_empty
from ..kernels.jit import address_of, kernel
from ..kernels.memory import prefetch_bytes
from .affine_decode import decode_rows, lane_shifts
from .bitpack import BitLayout, BitOrder
from .segment import Segment
from .thresholds import Thresholds

_PREFETCH_BYTES = 4096  # The hardware prefetcher stops at each page boundary.


@dataclass(eq=False)
class Affine(Segment):
    """Evenly spaced levels. A code decodes to `(code - zero) * step + offset`. This is the fastest form.

    Args:
        columns: The indices of the features that the segment holds.
        bits: The width of every code: 1, 2, 4 or 8.
        zero: `[len(columns)]`, the code that decodes to `offset`.
        step: `[len(columns)]`, the distance between levels.
        offset: `[len(columns)]`.
        order: Whether the first code is in the "high" or the "low" bits of a byte.
        signed: Whether codes are two's complement. Requires `thresholds`.
        thresholds: The rounding rule. By default, values round to the nearest level.

    Raises:
        ValueError: `bits`, `order`, the thresholds or an array's shape is invalid.
    """

    form = "affine"
    decodes_strided_rows = True
    bits: int
    zero: np.ndarray
    step: np.ndarray
    offset: np.ndarray
    order: BitOrder = "high"
    signed: bool = False
    thresholds: Thresholds | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        width = len(self.columns)
        self.zero = checked_array("zero", self.zero, np.float32, width)
        self.step = checked_array("step", self.step, np.float32, width)
        self.offset = checked_array("offset", self.offset, np.float32, width)
        self.layout = BitLayout(np.full(width, self.bits), self.order)
        self.bits, self.signed = int(self.bits), bool(self.signed)
        if not self.layout.uniform or (self.signed and not self.thresholds):
            raise ValueError("an affine segment has codes of 1, 2, 4 or 8 bits, and thresholds if they are signed")
        if self.thresholds:
            self.thresholds.check(self.layout.bits)
        # Flipping the top bit turns two's complement into a code that counts up from the lowest level.
        self.flip = 1 << (self.bits - 1) if self.signed else 0
        self._inverse = np.divide(1, self.step, out=np.zeros(width, np.float32), where=np.abs(self.step) > 1e-38)
        self._parameters = aligned_empty((3, width), np.float32)
        self._parameters[:] = self.zero + np.float32(self.flip), self.step, self.offset
        self._shifts = lane_shifts(self.layout.positions)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Affine":
        return cls(**{**plain, "thresholds": plain["thresholds"] and Thresholds.from_plain(plain["thresholds"])})

    @property
    def size(self) -> int:
        return self.layout.size

    def _encode(self, x: np.ndarray, out: np.ndarray) -> None:
        if not self.thresholds:
            self._encode_nearest(x, out)
            return
        codes = self.layout.blank_codes(len(x))
        self.thresholds.apply(x, self.layout.bits, codes)
        self.layout.pack(codes, out)

    def _encode_if_complete(self, x: np.ndarray, out: np.ndarray) -> bool:
        return super()._encode_if_complete(x, out) if self.thresholds else self._encode_nearest(x, out)

    def _encode_nearest(self, x: np.ndarray, out: np.ndarray) -> bool:
        """Returns whether `x` held no NaN."""
        codes = self.layout.blank_codes(len(x))
        found_nan = _round_to_nearest(x, self.offset, self._inverse, self.zero, np.float32(2**self.bits - 1), codes)
        self.layout.pack(codes, out)
        return not found_nan

    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        decode_rows(addresses, self.size, self.bits, self.flip, self._shifts, self._parameters, out)

    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        if self.thresholds:
            return self.layout.reference_pack(self.thresholds.reference(x, self.layout.bits))
        with np.errstate(all="ignore"):
            position = np.rint((x - self.offset) * self._inverse) + self.zero
        return self.layout.reference_pack(np.nan_to_num(position).clip(0, 2**self.bits - 1).astype(np.uint8))

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        return self._values(self.layout.reference_unpack(packed))

    def levels(self) -> list[np.ndarray]:
        return list(self._values(np.arange(2**self.bits)[:, None]).T)

    def _values(self, codes: np.ndarray) -> np.ndarray:
        return (((codes ^ self.flip) - self.flip).astype(np.float32) - self.zero) * self.step + self.offset


@kernel
def _round_to_nearest(
    x: np.ndarray, offset: np.ndarray, inverse_step: np.ndarray, zero: np.ndarray, max_code: float, out: np.ndarray
) -> bool:
    """Write each value's code to `out`. Returns whether `x` holds a NaN."""
    max_abs_bits = np.int32(0)
    for i in range(len(x)):
        prefetch_bytes(address_of(x) + 4 * len(offset) * i + _PREFETCH_BYTES, 4 * len(offset))
        for j in range(len(offset)):
            max_abs_bits = max(max_abs_bits, np.int32(np.float32(x[i, j]).view(np.int32) & 0x7FFFFFFF))
            position = np.rint((x[i, j] - offset[j]) * inverse_step[j]) + zero[j]
            position = position if position > np.float32(0) else np.float32(0)  # Also catches NaN from inf * 0.
            out[i, j] = np.int32(position if position < max_code else max_code)
    return bool(max_abs_bits > 0x7F800000)
