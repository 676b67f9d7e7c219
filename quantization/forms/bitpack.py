"""Packing codes of 0 to 8 bits into the bytes of a row. Every row starts on a new byte, and spare bits are zero."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ..base.serialization import checked_array
from ..kernels.arrays import check_out
from ..kernels.jit import kernel

BitOrder = Literal["high", "low"]


@dataclass(eq=False)
class BitLayout:
    """Consecutive codes of `bits[j]` bits. The first is in the high or low bits of the first byte, as `order` says.

    With `skips`, that many bits lie unread before each code. Such a layout only unpacks.
    """

    bits: np.ndarray
    order: BitOrder = "high"
    skips: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.bits = checked_array("bits", self.bits, np.int64, None)
        if self.order not in ("high", "low") or ((self.bits < 0) | (self.bits > 8)).any():
            raise ValueError("codes take 0 to 8 bits, in the order 'high' or 'low'")
        skips = np.zeros_like(self.bits) if self.skips is None else self.skips
        self._skips = checked_array("skips", skips, np.int64, len(self.bits))
        if (self._skips < 0).any():
            raise ValueError("codes cannot overlap")
        if self.order == "low" and (not self._width or (self._skips % self._width).any()):
            raise ValueError("the order 'low' needs one width of 1, 2, 4 or 8 bits")

    @cached_property
    def size(self) -> int:
        """The number of bytes in a row."""
        return (int((self.bits + self._skips).sum()) + 7) // 8

    @cached_property
    def uniform(self) -> int:
        """The width of every code if that is 1, 2, 4 or 8, and they are adjacent, so none straddles a byte; else 0."""
        return 0 if self._skips.any() else self._width

    @cached_property
    def _width(self) -> int:
        widths = set(self.bits.tolist())
        return widths.pop() if len(widths) == 1 and widths <= {1, 2, 4, 8} else 0

    @cached_property
    def positions(self) -> np.ndarray:
        """int64 `[3, codes]`: first, second, shift. A code is `(row[first] << 8 | row[second]) >> shift`, masked."""
        start = np.cumsum(self.bits + self._skips) - self.bits
        first = np.minimum(start // 8, max(self.size - 1, 0))
        second = np.where(start % 8 + self.bits > 8, first + 1, first)
        return np.stack([first, second, 16 - start % 8 - self.bits if self.order == "high" else 8 + start % 8])

    def blank_codes(self, rows: int) -> np.ndarray:
        """Allocate a uint8 matrix for `pack`. Its first columns are for the codes; any others pad the last byte."""
        padded = self.size * 8 // self.uniform if self.uniform else len(self.bits)
        allocate = np.empty if padded == len(self.bits) else np.zeros
        return allocate((rows, padded), np.uint8)

    def pack(self, codes: np.ndarray, out: np.ndarray) -> None:
        """Pack a filled `blank_codes` matrix into C-contiguous uint8 `[rows, size]`."""
        check_out(out, (len(codes), self.size), np.uint8)
        if codes.dtype != np.uint8 or codes.shape[1:] != self.blank_codes(0).shape[1:] or not out.flags.c_contiguous:
            raise ValueError(f"cannot pack {codes.dtype} {codes.shape} into {out.shape} with strides {out.strides}")
        if self.uniform == 8:
            out[:] = codes
        elif self.uniform:
            words = codes.reshape(-1).view(f"<u{8 // self.uniform}")
            shifts = tuple(words.dtype.type(shift - 8) for shift in self.positions[2, : 8 // self.uniform])
            shifts += (words.dtype.type(0),) * (8 // self.uniform - len(shifts))
            _pack_words(words, shifts, out.reshape(-1))
        else:
            _pack_stream(codes, self.bits, out)

    def reference_pack(self, codes: np.ndarray) -> np.ndarray:
        """uint8 `[rows, size]` from codes `[rows, len(bits)]`, in plain NumPy."""
        out = np.zeros((len(codes), self.size), np.uint8)
        for code, bits, (first, second, shift) in zip(codes.T, self.bits, self.positions.T, strict=True):
            if bits:
                window = code.astype(np.int64) << shift
                out[:, first] |= (window >> 8).astype(np.uint8)
                out[:, second] |= (window & 255).astype(np.uint8)
        return out

    def reference_unpack(self, packed: np.ndarray) -> np.ndarray:
        """int64 codes `[rows, len(bits)]`, in plain NumPy."""
        first, second, shift = self.positions
        rows = packed.astype(np.int64) if self.size else np.zeros((len(packed), 1), np.int64)
        return (rows[:, first] << 8 | rows[:, second]) >> shift & ((1 << self.bits) - 1)


@kernel
def _pack_words(words: np.ndarray, shifts: tuple[int, ...], out: np.ndarray) -> None:
    """Each word holds the codes of one output byte. The tuple's length is a constant, so the loop vectorises."""
    for i in range(len(out)):
        byte = np.uint8(0)
        for k in range(len(shifts)):
            byte = np.uint8(byte | np.uint16(np.uint8(words[i] >> (8 * k))) << (shifts[k] & 7))
        out[i] = byte


@kernel
def _pack_stream(codes: np.ndarray, bits: np.ndarray, out: np.ndarray) -> None:
    """Pack codes of mixed widths, which may straddle bytes."""
    for i in range(len(codes)):
        pending = pending_bits = written = 0
        for j in range(len(bits)):
            pending = pending << bits[j] | np.int64(codes[i, j])
            pending_bits += bits[j]
            if pending_bits >= 8:
                pending_bits -= 8
                out[i, written] = (pending >> pending_bits) & 255
                written += 1
        if pending_bits:
            out[i, written] = (pending << (8 - pending_bits)) & 255
