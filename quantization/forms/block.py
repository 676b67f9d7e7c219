"""Blocks of 32 values with a float16 scale each: GGML's Q4_0 and Q8_0, and tract's Q8_1 and Q2_0_T."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from ..errors import BadValueError, ConfigError, did_you_mean
from ..kernels.jit import (
    FLOATS,
    I8,
    I32,
    INTS,
    LANES,
    address_of,
    byte_at,
    copy_bytes,
    frozen,
    intrinsic,
    kernel,
    load,
    splat,
    store,
)
from ..kernels.memory import prefetch_row
from .segment import Segment

BLOCK = 32
_Q4_0, _Q8_0, _Q8_1, _Q2_0_T = range(4)
# Adding this and truncating rounds ties away from zero. Adding 0.5 would also round up the float just below 0.5.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))


class BlockFormat(NamedTuple):
    """A block is `header` bytes that start with the scale, then the codes. A value is `(code - zero) * scale`."""

    rule: int
    bits: int
    header: int
    zero: int
    divisor: int
    """The scale is the block's peak (for q2_0_t its summed magnitudes) over this."""

    @property
    def size(self) -> int:
        """The number of bytes in a block."""
        return self.header + BLOCK * self.bits // 8

    @property
    def flip(self) -> int:
        """8-bit codes are two's complement. Flipping these bits first makes every code count up from 0."""
        return 128 if self.bits == 8 else 0

    @property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The byte of the block that holds each code, and how far the code is shifted left in it."""
        j = np.arange(BLOCK)
        byte, shift = (j % 16, j // 16 * 4) if self.bits == 4 else np.divmod(j * self.bits, 8)
        return self.header + byte, shift


BLOCK_FORMATS = {
    "q4_0": BlockFormat(_Q4_0, bits=4, header=2, zero=8, divisor=-8),
    "q8_0": BlockFormat(_Q8_0, bits=8, header=2, zero=128, divisor=127),
    "q8_1": BlockFormat(_Q8_1, bits=8, header=4, zero=128, divisor=127),
    "q2_0_t": BlockFormat(_Q2_0_T, bits=2, header=2, zero=1, divisor=BLOCK),
}


def block_format(name: str) -> BlockFormat:
    """Look up a format by name. Raises `ConfigError` if it is unknown."""
    if name not in BLOCK_FORMATS:
        hint = did_you_mean(str(name), BLOCK_FORMATS)
        raise ConfigError(f"unknown block format {name!r}.{hint} This featpack has {', '.join(BLOCK_FORMATS)}.")
    return BLOCK_FORMATS[name]


@dataclass(eq=False)
class Block(Segment):
    """Columns stored as blocks in one of `BLOCK_FORMATS`. The last block is padded with zeros."""

    form = "block"
    decodes_strided_rows = True
    format: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spec = block_format(self.format)
        self.blocks = -(-len(self.columns) // BLOCK)

    @property
    def size(self) -> int:
        return self.blocks * self.spec.size

    def _encode(self, x: np.ndarray, out: np.ndarray) -> None:
        values, packed = self._split_into_blocks(x), out.reshape(len(x) * self.blocks, self.spec.size)
        headers = np.empty((len(values), self.spec.header // 2), np.float32)
        _encode_blocks(values, values.view(np.int32), self.spec.rule, np.float32(self.spec.divisor), headers, packed)
        packed[:, : self.spec.header].view("<f2")[:] = self._float16_headers(headers, values)

    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        _decode_blocks(addresses, self.size, self.spec.bits, self.spec.header, np.empty(BLOCK, np.float32), out)

    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        spec, values = self.spec, self._split_into_blocks(x)
        peak = np.take_along_axis(values, np.abs(values).argmax(axis=1, keepdims=True), axis=1)
        with np.errstate(all="ignore"):
            total = np.cumsum(np.abs(values) if spec.rule == _Q2_0_T else values, axis=1)[:, -1:] + np.float32(0)
            numerator = {_Q4_0: peak, _Q8_0: np.abs(peak), _Q8_1: peak + np.float32(0), _Q2_0_T: total}[spec.rule]
            scale = numerator / np.float32(spec.divisor)
            headers = self._float16_headers(np.hstack([scale, total])[:, : spec.header // 2], values)
            scaled = values * np.nan_to_num(1 / scale, posinf=0, neginf=0)
        if spec.rule == _Q4_0:
            codes = np.trunc(scaled + np.float32(8.5))
        else:
            codes = np.copysign(np.floor(np.abs(scaled.astype(np.float64)) + 0.5), scaled) + spec.zero
        codes = codes.clip(0, 2 if spec.rule == _Q2_0_T else 2**spec.bits - 1).astype(np.uint8) ^ spec.flip
        packed = np.pad(headers.view(np.uint8), ((0, 0), (0, spec.size - spec.header)))
        for code, byte, shift in zip(codes.T, *spec.positions, strict=True):
            packed[:, byte] |= code << int(shift)
        return packed.reshape(len(x), self.size)

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        spec, (byte, shift) = self.spec, self.spec.positions
        blocks = np.ascontiguousarray(packed).reshape(len(packed), self.blocks, spec.size)
        codes = (blocks[..., byte] >> shift & (2**spec.bits - 1)) ^ spec.flip
        with np.errstate(invalid="ignore"):
            values = (codes - spec.zero).astype(np.float32) * blocks[..., :2].view("<f2").astype(np.float32)
        return values.reshape(len(packed), self.blocks * BLOCK)[:, : len(self.columns)]

    def _split_into_blocks(self, x: np.ndarray) -> np.ndarray:
        """Read-only float32 `[rows * blocks, 32]`."""
        padding = -x.shape[1] % BLOCK
        return frozen(np.ascontiguousarray(np.pad(x, ((0, 0), (0, padding))) if padding else x).reshape(-1, BLOCK))

    def _float16_headers(self, headers: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The headers as float16. Only q8_1's sum may overflow, since nothing is decoded from it."""
        with np.errstate(over="ignore"):
            halves = np.ascontiguousarray(headers, "<f2")
        for bad in np.flatnonzero(~np.isfinite(halves[:, 0]))[:1]:
            (row, block), peak = divmod(int(bad), self.blocks), int(np.abs(values[bad]).argmax())
            problem = (
                f"{values[bad, peak]:g} makes the scale of its {self.format} block overflow float16. "
                "Rescale the column, keep it as float32 with --raw, or choose another scheme."
            )
            raise BadValueError(row, block * BLOCK + peak, problem)
        return halves


@kernel
def _encode_blocks(
    x: np.ndarray, as_bits: np.ndarray, rule: int, divisor: float, headers: np.ndarray, out: np.ndarray
) -> None:
    """Writes the codes to `out`, and each block's scale and, if there is room, its sum to `headers`."""
    count, zero, header_bytes = x.shape[1], np.float32(0), np.uint64(2 * headers.shape[1])
    codes = np.empty(count, np.int32)
    for i in range(len(x)):
        # A float's bits order by magnitude, so the positive and the negative peak are two integer maxima.
        max_positive = max_negative = np.int32(-1)
        for j in range(count):
            max_positive = max(max_positive, as_bits[i, j])
            max_negative = max(max_negative, np.int32(as_bits[i, j] ^ -(2**31)))
        numerator = np.int32(max(max_positive, max_negative)).view(np.float32)
        if rule in (_Q4_0, _Q8_1):
            negative = max_negative > max_positive
            if max_negative == max_positive:  # Of equal peaks, the first sets the sign.
                j = 0
                while abs(x[i, j]) < numerator:
                    j += 1
                negative = as_bits[i, j] < 0
            numerator *= np.float32(1 - 2 * negative)
        if rule == _Q8_1:
            total = zero
            for j in range(count):
                total += x[i, j]
            numerator, headers[i, 1] = numerator + zero, total
        elif rule == _Q2_0_T:
            numerator = zero
            for j in range(count):
                numerator += abs(x[i, j])
        headers[i, 0] = numerator / divisor
        inverse = np.float32(1) / headers[i, 0]
        inverse = inverse if abs(inverse) < np.inf else zero
        if rule == _Q4_0:
            for j in range(count):
                codes[j] = np.int32(min(x[i, j] * inverse + np.float32(8.5), np.float32(15)))
            for j in range(count // 2):
                out[i, header_bytes + np.uint64(j)] = codes[j] | codes[j + 16] << 4
        elif rule == _Q2_0_T:
            for j in range(count):
                codes[j] = 1 + (x[i, j] * inverse >= np.float32(0.5)) - (x[i, j] * inverse <= np.float32(-0.5))
            for j in range(BLOCK // 4):
                low, high = codes[4 * j] | codes[4 * j + 1] << 2, codes[4 * j + 2] | codes[4 * j + 3] << 2
                out[i, header_bytes + np.uint64(j)] = low | high << 4
        else:
            for j in range(count):
                scaled = x[i, j] * inverse
                out[i, header_bytes + np.uint64(j)] = np.int32(scaled + np.copysign(_ALMOST_HALF, scaled))


@kernel
def _load_float16(address: int) -> Any:
    """A stored float16 as float32, without the conversion instruction that some processors lack."""
    half = byte_at(address) | byte_at(address + 1) << 8
    exponent, sign = half >> 10 & 31, np.float32(1 - (half >> 14 & 2))
    if exponent == 0:
        return sign * np.float32(half & 1023) * np.float32(2.0**-24)
    return sign * np.int32((255 if exponent == 31 else exponent + 112) << 23 | (half & 1023) << 13).view(np.float32)


@intrinsic
def _decode_block(_: Any, bits: Any, source: Any, scale: Any, target: Any) -> Any:
    """Decode the 32 codes at `source`, eight at a time. `bits` must be a compile-time constant."""
    if not isinstance(bits, types.IntegerLiteral):
        return None
    spec = next(spec for spec in BLOCK_FORMATS.values() if spec.bits == bits.literal_value)
    byte, shift = (place.reshape(-1, LANES) for place in spec.positions)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def lanes(values: Any) -> Any:
            return ir.Constant(INTS, np.broadcast_to(values, LANES).tolist())

        for group in range(BLOCK // LANES):
            start = builder.add(args[1], args[1].type(int(byte[group, 0]) - spec.header))
            if spec.bits == 2:
                codes = splat(builder, builder.zext(load(builder, start, ir.IntType(16)), I32))
                codes = builder.lshr(codes, lanes(2 * np.arange(LANES)))
            else:
                codes = builder.zext(load(builder, start, ir.VectorType(I8, LANES)), INTS)
                codes = builder.lshr(codes, lanes(shift[group]))
            codes = builder.xor(builder.and_(codes, lanes(2**spec.bits - 1)), lanes(spec.flip))
            values = builder.fmul(builder.sitofp(builder.sub(codes, lanes(spec.zero)), FLOATS), splat(builder, args[2]))
            store(builder, builder.add(args[3], args[3].type(4 * LANES * group)), values)

    return types.void(bits, types.int64, types.float32, types.int64), generate


@kernel
def _decode_blocks(
    addresses: np.ndarray, size: int, bits: int, header: int, scratch: np.ndarray, out: np.ndarray
) -> None:
    width = out.shape[1]
    for i in range(len(addresses)):
        prefetch_row(addresses, i, size)
        source, row = addresses[i], address_of(out) + out.strides[0] * i
        for start in range(0, width, BLOCK):
            is_full, scale = start + BLOCK <= width, _load_float16(source)
            target = row + 4 * start if is_full else address_of(scratch)
            if bits == 8:
                _decode_block(8, source + header, scale, target)
            elif bits == 4:
                _decode_block(4, source + header, scale, target)
            else:
                _decode_block(2, source + header, scale, target)
            if not is_full:
                copy_bytes(row + 4 * start, target, 4 * (width - start))
            source += header + BLOCK * bits // 8
