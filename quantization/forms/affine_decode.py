"""The kernels that decode affine codes. `parameters` holds the zeros, the steps and the offsets as three rows."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ..kernels.jit import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    address_of,
    byte_at,
    emit_prefetch,
    i64,
    intrinsic,
    kernel,
    load,
    splat,
    store,
)
from ..kernels.memory import OUTPUT_AHEAD, touch_bytes

LINE = 16  # Floats per cache line. LLVM splits such a vector on CPUs with narrower registers.
RUN_ROWS, RUN_BYTES = 128, 2**14  # A run of rows stays in the L1 cache.


def load_codes(builder: Any, source: Any, bits: int, shifts: Any, lanes: int) -> Any:
    """IR for `lanes` codes. Below 8 bits, every lane gets the word that its code is in and shifts the code down."""
    ints = ir.VectorType(I32, lanes)
    if bits == 8:
        return builder.zext(load(builder, source, ir.VectorType(I8, lanes)), ints)
    if lanes * bits > 32:
        words = load(builder, source, ir.VectorType(I32, lanes * bits // 32))
        words = builder.shuffle_vector(words, words, ir.Constant(ints, [lane * bits // 32 for lane in range(lanes)]))
    else:
        words = splat(builder, builder.zext(load(builder, source, ir.IntType(lanes * bits)), I32), lanes)
    return builder.and_(builder.lshr(words, shifts), ir.Constant(ints, [2**bits - 1] * lanes))


@intrinsic
def _decode_vectors(
    _: Any, bits: Any, source: Any, target: Any, width: Any, shifts: Any, flip: Any, parameters: Any
) -> Any:
    """Decode a row except its last `width % LANES` values. `bits` must be a compile-time constant."""
    if not isinstance(bits, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, target, width, shifts, flip, parameters = args[1:]

        def at(start: Any, index: Any, size: int) -> Any:
            return builder.add(start, builder.mul(index, I64(size)))

        def emit(group: Any, lanes: int, code_shifts: Any, signed: bool) -> None:
            floats = ir.VectorType(F32, lanes)
            codes = load_codes(builder, at(source, group, bits.literal_value), bits.literal_value, code_shifts, lanes)
            if signed:
                codes = builder.xor(codes, splat(builder, builder.trunc(flip, I32), lanes))
            value = builder.sitofp(codes, floats)
            for row, operation in enumerate((builder.fsub, builder.fmul, builder.fadd)):
                value = operation(value, load(builder, at(at(parameters, width, 4 * row), group, 4 * LANES), floats))
            store(builder, at(target, group, 4 * LANES), value)

        line_shifts, full_lines = load(builder, shifts, ir.VectorType(I32, LINE)), builder.udiv(width, I64(LINE))
        with builder.if_else(builder.icmp_unsigned("!=", flip, I64(0))) as branches:
            for branch, signed in zip(branches, (True, False), strict=True):
                with branch, cgutils.for_range(builder, full_lines) as line:
                    emit_prefetch(builder, at(builder.add(target, I64(OUTPUT_AHEAD)), line.index, 4 * LINE))
                    emit(builder.mul(line.index, I64(2)), LINE, line_shifts, signed)
        with builder.if_then(builder.icmp_unsigned("!=", builder.and_(width, I64(LANES)), I64(0))):
            emit(builder.mul(full_lines, I64(2)), LANES, load(builder, shifts, ir.VectorType(I32, LANES)), True)

    return types.void(bits, *[types.int64] * 6), generate


def lane_shifts(positions: np.ndarray) -> np.ndarray:
    """The bit offset of each of the first 16 codes in its 32-bit word, given `BitLayout.positions`."""
    first, _, shift = positions[:, :LINE]
    shifts = np.zeros(LINE, np.int32)
    shifts[: len(first)] = (8 * first + shift - 8) % 32
    return shifts


@kernel
def decode_rows(
    addresses: np.ndarray, size: int, bits: int, flip: int, shifts: np.ndarray, parameters: np.ndarray, out: np.ndarray
) -> None:
    """Load a run of rows into cache, then decode it: a loop that only loads keeps the most page walks in flight."""
    width, params_at, shifts_at = out.shape[1], address_of(parameters), address_of(shifts)
    step = min(max(RUN_BYTES // size, 1), RUN_ROWS)
    for start in range(0, len(addresses), step):
        first, stop = np.uint64(start), np.uint64(min(start + step, len(addresses)))
        for i in range(first, stop):
            touch_bytes(addresses[i], size)
        for i in range(first, stop):
            source, target = addresses[i], address_of(out) + out.strides[0] * i64(i)
            if bits == 8:
                _decode_vectors(8, source, target, width, shifts_at, flip, params_at)
            elif bits == 4:
                _decode_vectors(4, source, target, width, shifts_at, flip, params_at)
            elif bits == 2:
                _decode_vectors(2, source, target, width, shifts_at, flip, params_at)
            else:
                _decode_vectors(1, source, target, width, shifts_at, flip, params_at)
            for j in range(width - width % LANES, width):
                code = (byte_at(source + (j * bits >> 3)) >> (shifts[j % LANES] & 7)) & ((1 << bits) - 1)
                out[i, j] = (np.float32(code ^ flip) - parameters[0, j]) * parameters[1, j] + parameters[2, j]
