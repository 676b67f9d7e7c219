"""Sums bags of packed rows in registers, a tile of columns at a time.

A sum of `(code - zero) * step + offset` is `sum(code - zero) * step + count * offset`, so evenly spaced codes become
floats once for each bag. A tile is split into planes: plane p has the p-th code of every word, so that one shift and
one mask unpack a whole vector. The planes are interleaved again only after a bag's last row.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple

from .arrays import aligned_empty, check_out
from .bags import LOOKAHEAD, Bags
from .jit import F32, I32, I64, address_of, copy_bytes, emit_prefetch, intrinsic, kernel, load, splat, store
from .matmul import fma
from .memory import prefetch_output

TABLE_BITS = (1, 2, 4)
_I16 = ir.IntType(16)
_TILES = _WIDE, _MEDIUM, _NARROW = 128, 64, 32  # Columns in a tile. A narrow one of 1-bit codes is one 32-bit word.
_TABLE_TILE = 16  # The 16 levels of so many columns fill half of AVX-512's registers.
_RUN = 256  # So many 8-bit codes cannot overflow a 16-bit sum.


class CodeSums:
    """Pools rows of codes that decode to `((code ^ flip) - zero) * step + offset`, or through a table.

    Args:
        first_byte: Where the codes start in a packed row.
        bits: The width of every code: 1, 2, 4 or 8, and for a table one of `TABLE_BITS`.
        is_high_first: Whether a byte's first code is in its high bits.
        flip: The bits to flip in every code.
        parameters: float32 `[3, width]`: the zeros, the steps and the offsets. Or the table, `[2**bits, width]`.
    """

    def __init__(self, first_byte: int, bits: int, is_high_first: bool, flip: int, parameters: np.ndarray) -> None:
        self._width, self._is_table = parameters.shape[1], len(parameters) != 3
        if (bits not in TABLE_BITS or len(parameters) != 2**bits) if self._is_table else bits not in (1, 2, 4, 8):
            raise ValueError(f"cannot sum codes of {bits} bits with parameters of shape {parameters.shape}")
        padded = np.pad(parameters, ((0, 0), (0, -self._width % _NARROW)))
        self._reach, places = first_byte + padded.shape[1] * bits // 8, np.arange(0, 32, bits)
        if self._is_table and bits == 1:  # The tile is half of the word that is loaded.
            self._reach += 2
        shifts = (places ^ (8 - bits) if is_high_first else places).astype(np.int32)
        self._parameters = aligned_empty(padded.shape, np.float32)
        self._parameters[:] = padded
        self._layout = first_byte, bits, int((flip << places).sum()), shifts

    def __call__(self, packed: np.ndarray, bags: Bags, is_mean: bool, out: np.ndarray) -> None:
        """Write the sum or mean of each bag of rows in `packed` to C-contiguous float32 `[bags, width]`."""
        check_out(out, (len(bags.bounds), self._width), np.float32)
        addresses = bags.addresses
        if self._reach > packed.shape[1]:  # The last tile passes a row's end, so the last rows are read from a copy.
            last_bytes, end = packed.reshape(-1)[-self._reach :], packed.ctypes.data + packed.size
            tail = np.concatenate([last_bytes, np.zeros(self._reach, np.uint8)])
            if (is_last := addresses > end - self._reach).any():
                addresses = addresses.copy()
                addresses[is_last] += tail.ctypes.data + len(last_bytes) - end
        scratch = np.empty(_NARROW, np.float32)
        _sum_bags(
            addresses, bags.weights, bags.bounds, *self._layout, self._parameters, self._is_table, is_mean, scratch, out
        )


class _Run(NamedTuple):
    """A run of a bag's rows, as IR values of 64 bits."""

    addresses: Any
    weights: Any
    """Where the run's weights are, or 0."""
    rows: Any
    byte: Any
    """The tile's first byte in a packed row."""
    flip: Any
    shifts: Any
    """Where the int32 shifts of the planes are."""


def _pick(builder: Any, lanes: np.ndarray, first: Any, second: Any = None) -> Any:
    """IR for the given lanes of one vector, or of two end to end."""
    mask = ir.Constant(ir.VectorType(I32, lanes.size), lanes.ravel().tolist())
    return builder.shuffle_vector(first, second or first, mask)


def _interleave(builder: Any, planes: list[Any]) -> Any:
    """IR for a vector with the first lane of every plane, then the second of every plane, and so on."""
    if len(planes) == 1:
        return planes[0]
    even, odd = _interleave(builder, planes[::2]), _interleave(builder, planes[1::2])
    return _pick(builder, np.arange(2 * even.type.count).reshape(2, -1).T, even, odd)


def _load_words(builder: Any, run: _Run, row: Any, words: Any) -> Any:
    """IR that loads a row's tile, and prefetches the same tile of a later row."""
    entry, size = builder.add(run.addresses, builder.mul(row, I64(8))), words.count * words.element.width // 8
    source, later = (builder.add(load(builder, builder.add(entry, I64(8 * i)), I64), run.byte) for i in (0, LOOKAHEAD))
    for line in (*range(0, size, 64), size - 1):
        emit_prefetch(builder, builder.add(later, I64(line)))
    return builder.xor(
        load(builder, source, words), splat(builder, builder.trunc(run.flip, words.element), words.count)
    )


def _plain_sums(builder: Any, bits: int, run: _Run, zero: Any) -> tuple[Any, Any]:
    """IR for a tile's sums of `code - zero`, and the number of rows. The codes are added as 16-bit integers."""
    words, planes = ir.VectorType(_I16, zero.type.count * bits // 16), range(16 // bits)
    shifts = [splat(builder, load(builder, builder.add(run.shifts, I64(4 * p)), _I16), words.count) for p in planes]
    sums = [cgutils.alloca_once_value(builder, ir.Constant(words, None)) for _ in planes]
    with cgutils.for_range(builder, run.rows) as loop:
        packed = _load_words(builder, run, loop.index, words)
        for shift, total in zip(shifts, sums, strict=True):
            codes = builder.and_(builder.lshr(packed, shift), splat(builder, _I16(2**bits - 1), words.count))
            builder.store(builder.add(builder.load(total), codes), total)
    tile = builder.uitofp(_interleave(builder, [builder.load(total) for total in sums]), zero.type)
    rows = splat(builder, builder.sitofp(run.rows, F32), zero.type.count)
    return builder.fsub(tile, builder.fmul(rows, zero)), rows


def _weighted_sums(builder: Any, bits: int, run: _Run, zero: Any) -> tuple[Any, Any]:
    """IR for a tile's weighted sums of `code - zero`, and the sum of the weights. One vector holds all planes."""
    columns, planes = zero.type.count, 32 // bits
    column_of_lane = np.arange(columns).reshape(-1, planes).T.ravel()
    shifts = _pick(builder, column_of_lane % planes, load(builder, run.shifts, ir.VectorType(I32, planes)))
    zero = _pick(builder, column_of_lane, zero)
    sums, total_weight = (cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for kind in (zero.type, F32))
    with cgutils.for_range(builder, run.rows) as loop:
        words = _load_words(builder, run, loop.index, ir.VectorType(I32, columns // planes))
        shifted = builder.lshr(_pick(builder, column_of_lane // planes, words), shifts)
        codes = builder.sitofp(builder.and_(shifted, splat(builder, I32(2**bits - 1), columns)), zero.type)
        weight = load(builder, builder.add(run.weights, builder.mul(loop.index, I64(4))), F32)
        builder.store(
            fma(builder, builder.fsub(codes, zero), splat(builder, weight, columns), builder.load(sums)), sums
        )
        builder.store(builder.fadd(builder.load(total_weight), weight), total_weight)
    tile = _pick(builder, column_of_lane.argsort(), builder.load(sums))
    return tile, splat(builder, builder.load(total_weight), columns)


def _affine_tile(builder: Any, bits: int, run: _Run, is_weighted: bool, parameter: Callable[[int], Any]) -> Any:
    steps, weight = (_weighted_sums if is_weighted else _plain_sums)(builder, bits, run, parameter(0))
    return builder.fadd(builder.fmul(steps, parameter(1)), builder.fmul(weight, parameter(2)))


def _table_tile(builder: Any, bits: int, run: _Run, is_weighted: bool, level: Callable[[int], Any]) -> Any:
    """IR for a tile's sums of levels. All levels stay in registers, and each bit of a code selects half of them."""
    levels, (word, plane) = [level(code) for code in range(2**bits)], np.divmod(np.arange(_TABLE_TILE), 32 // bits)
    shifts = _pick(builder, plane, load(builder, run.shifts, ir.VectorType(I32, 32 // bits)))
    to_sign = [builder.sub(splat(builder, I32(31 - bit), _TABLE_TILE), shifts) for bit in range(bits)]
    sums = cgutils.alloca_once_value(builder, ir.Constant(levels[0].type, None))
    with cgutils.for_range(builder, run.rows) as loop:
        words = _pick(builder, word, _load_words(builder, run, loop.index, ir.VectorType(I32, int(word[-1]) + 1)))
        for shift in to_sign:
            is_set = builder.icmp_signed("<", builder.shl(words, shift), ir.Constant(words.type, None))
            levels = [builder.select(is_set, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
        weight = (
            load(builder, builder.add(run.weights, builder.mul(loop.index, I64(4))), F32) if is_weighted else F32(1)
        )
        builder.store(fma(builder, levels[0], splat(builder, weight, _TABLE_TILE), builder.load(sums)), sums)
    return builder.load(sums)


def _load_row(builder: Any, first: Any, stride: Any, columns: int, row: int) -> Any:
    return load(builder, builder.add(first, builder.mul(stride, I64(row))), ir.VectorType(F32, columns))


@intrinsic
def _sum_tile(_: Any, bits: Any, columns: Any, run: Any, parameters: Any, scale: Any, target: Any, adds: Any) -> Any:
    """Write `scale` times a `_Run`'s sum to a tile at `target`, or add it to what is there.

    `parameters` is where the tile's first row of parameters is, and the bytes between rows. Each width of code and of
    tile has its own loops. A tile of `_TABLE_TILE` columns is one of a table.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        run, (first, stride) = _Run(*cgutils.unpack_tuple(builder, args[2])), cgutils.unpack_tuple(builder, args[3])
        scale, target, adds = args[4:]
        actual = args[0], args[1], builder.icmp_unsigned("!=", run.weights, I64(0))
        tiles = [*itertools.product((1, 2, 4, 8), _TILES), *itertools.product(TABLE_BITS, [_TABLE_TILE])]
        for (bits, columns), is_weighted in itertools.product(tiles, (False, True)):
            case = zip(actual, (bits, columns, int(is_weighted)), strict=True)
            with builder.if_then(reduce(builder.and_, [builder.icmp_unsigned("==", a, a.type(b)) for a, b in case])):
                emit_tile = _table_tile if columns == _TABLE_TILE else _affine_tile
                total = emit_tile(builder, bits, run, is_weighted, partial(_load_row, builder, first, stride, columns))
                total = builder.fmul(total, splat(builder, scale, columns))
                with builder.if_else(adds) as (later_run, first_run):
                    with later_run:
                        store(builder, target, builder.fadd(load(builder, target, total.type), total))
                    with first_run:
                        store(builder, target, total)

    integers = [UniTuple(types.int64, count) for count in (6, 2)]
    return types.void(types.int64, types.int64, *integers, types.float32, types.int64, types.boolean), generate


@kernel
def _sum_bags(
    addresses: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    first_byte: int,
    bits: int,
    flip: int,
    shifts: np.ndarray,
    parameters: np.ndarray,
    is_table: bool,
    is_mean: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    width = out.shape[1]
    for bag in range(len(bounds)):
        start, stop, row = bounds[bag, 0], bounds[bag, 1], address_of(out) + 4 * width * bag
        scale, column = np.float32(1) / np.float32(max(stop - start, 1) if is_mean else 1), 0
        prefetch_output(row, 4 * width)
        while column < width:
            columns = _WIDE if column + _WIDE <= width else _MEDIUM if column + _MEDIUM <= width else _NARROW
            columns = _TABLE_TILE if is_table else columns
            tile_parameters = address_of(parameters) + 4 * column, 4 * parameters.shape[1]
            is_full, byte = column + columns <= width, first_byte + (column * bits >> 3)
            target = row + 4 * column if is_full else address_of(scratch)
            for first in range(start, max(stop, start + 1), _RUN):  # An empty bag is one run of no rows.
                run_weights, rows = address_of(weights) + 4 * first if len(weights) else 0, min(stop - first, _RUN)
                run = address_of(addresses) + 8 * first, run_weights, rows, byte, flip, address_of(shifts)
                _sum_tile(bits, columns, run, tile_parameters, scale, target, first > start)
            if not is_full:
                copy_bytes(row + 4 * column, target, 4 * (width - column))
            column += columns
