"""The kernel that decodes table codes of up to 4 bits, 16 columns at a time.

It holds each level of 16 columns in one vector, and chooses among those vectors by each bit of the codes in turn.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types

from ..kernels.arrays import aligned_empty
from ..kernels.jit import F32, I32, I64, address_of, byte_at, emit_prefetch, intrinsic, kernel, load, store
from ..kernels.memory import OUTPUT_AHEAD, touch_bytes
from .affine_decode import LINE, RUN_BYTES, RUN_ROWS, load_codes

# 4 bits take 15 selections. Without AVX-512, one look-up for each byte is faster than those.
_MAX_BITS = 4 if binding.get_host_cpu_features().get("avx512f") else 2
# Measured: a column beyond the last whole group loses about as much time as this many columns in groups save.
_TAIL_COST = 6


def is_faster(bits: int, width: int) -> bool:
    """Whether `select_rows` beats a look-up for each byte, on `width` codes of 1, 2, 4 or 8 bits."""
    return bits <= _MAX_BITS and _TAIL_COST * (width % LINE) <= width


def level_vectors(levels: np.ndarray) -> np.ndarray:
    """float32 `[groups, levels, 16]` from `[columns, levels]`."""
    groups = np.pad(levels, ((0, -len(levels) % LINE), (0, 0))).reshape(-1, LINE, levels.shape[1]).swapaxes(1, 2)
    vectors = aligned_empty(groups.shape, np.float32)
    vectors[:] = groups
    return vectors


@intrinsic
def _select_pair(
    _: Any, bits: Any, source: Any, target: Any, source_2: Any, target_2: Any, groups: Any, shifts: Any, vectors: Any
) -> Any:
    """Decode whole groups of two rows, which share the loads of the levels. `bits` must be a compile-time constant."""
    if not isinstance(bits, types.IntegerLiteral):
        return None
    width, floats, ints = bits.literal_value, ir.VectorType(F32, LINE), ir.VectorType(I32, LINE)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def at(start: Any, size: int, offset: int = 0) -> Any:
            return builder.add(builder.add(start, builder.mul(group.index, I64(size))), I64(offset))

        line_shifts = load(builder, args[6], ints)
        with cgutils.for_range(builder, args[5]) as group:
            levels = [load(builder, at(args[7], 4 * LINE << width, 4 * LINE * k), floats) for k in range(1 << width)]
            for source, target in args[1:3], args[3:5]:
                codes, choices = load_codes(builder, at(source, LINE * width // 8), width, line_shifts, LINE), levels
                for bit in range(width):
                    masked = builder.and_(codes, ir.Constant(ints, [1 << bit] * LINE))
                    is_set = builder.icmp_unsigned("!=", masked, ir.Constant(ints, None))
                    pairs = zip(choices[::2], choices[1::2], strict=True)
                    choices = [builder.select(is_set, odd, even) for even, odd in pairs]
                emit_prefetch(builder, at(target, 4 * LINE, OUTPUT_AHEAD))
                store(builder, at(target, 4 * LINE), choices[0])

    return types.void(bits, *[types.int64] * 7), generate


@kernel
def select_rows(
    addresses: np.ndarray, size: int, bits: int, shifts: np.ndarray, vectors: np.ndarray, out: np.ndarray
) -> None:
    """Load a run of rows into cache, then decode it, as `affine_decode.decode_rows` does."""
    width, stride, vectors_at, shifts_at = out.shape[1], out.strides[0], address_of(vectors), address_of(shifts)
    groups, step = width // LINE, min(max(RUN_BYTES // size, 2), RUN_ROWS)
    for start in range(0, len(addresses), step):
        stop = min(start + step, len(addresses))
        for i in range(start, stop):
            touch_bytes(addresses[np.uint64(i)], size)
        for i in range(start, stop, 2):
            k = min(i + 1, stop - 1)
            source, target = addresses[np.uint64(i)], address_of(out) + stride * i
            source_2, target_2 = addresses[np.uint64(k)], address_of(out) + stride * k
            if bits == 4:
                _select_pair(4, source, target, source_2, target_2, groups, shifts_at, vectors_at)
            elif bits == 2:
                _select_pair(2, source, target, source_2, target_2, groups, shifts_at, vectors_at)
            else:
                _select_pair(1, source, target, source_2, target_2, groups, shifts_at, vectors_at)
        for i in range(start, stop if width % LINE else start):
            for lane in range(width % LINE):
                j = LINE * groups + lane
                code = (byte_at(addresses[i] + (j * bits >> 3)) >> (shifts[lane] & 7)) & ((1 << bits) - 1)
                out[i, j] = vectors[groups, code, lane]
