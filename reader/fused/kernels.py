"""The Triton kernels. This is the only module that imports Triton.

Each program writes one tile of the output. `tables.py` builds the per-column arrays and defines a field. Loads from
the packed rows need no masks: a row outside the batch or out of range reads row 0, and a padding column reads byte 0.

Launch with `enable_fp_fusion=False`, since the format rounds after each operation.
"""

import triton
import triton.language as tl

# One compiled kernel serves every batch size and alignment, so the self-check runs the code that later calls run.
_ANY_VALUE = ["count", "total", "row_stride"]
_ANY_ALIGNMENT = ["packed", "rows"]


@triton.jit(do_not_specialize=_ANY_VALUE, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def decode_features(
    out: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    total: tl.int64,
    row_stride: tl.int64,
    all_in_range: tl.tensor,
    products: tl.tensor,
    product_stride: tl.constexpr,
    codes: tl.tensor,
    flips: tl.tensor,
    affine: tl.tensor,
    level_starts: tl.tensor,
    raw_bytes: tl.tensor,
    rotated: tl.tensor,
    ranges: tl.tensor,
    missing: tl.tensor,
    fill: tl.tensor,
    values: tl.tensor,
    width: tl.constexpr,
    code_bytes: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Gather and decode `packed[rows]`. A row number that is out of range gives a row of NaN.

    Args:
        out: `[count, width]` of float32, float16 or bfloat16.
        packed: uint8, `total` rows that are `row_stride` bytes apart. There is at least one.
        rows: Integers `[count]`, or None for the first `count` rows.
        all_in_range: int32 `[1]`, set to 0 if a row is out of range. Optional.
        products: float32 `[count, product_stride]`, the rotated segments' coordinates times their bases.
        codes: The field of each column's code, or of its centroid's index.
        flips: The sign bit of a signed affine code.
        affine: Zero, step and offset.
        level_starts: Where a table column's levels start in `values`, else -1.
        raw_bytes: Where a raw column starts in the row, else -1.
        rotated: A rotated column's place in `products`, else -1. Then its first centroid's place in `values`, the
            stride between centroids, and the last centroid's index.
        ranges: A rotated column's scale, offset, low and high.
        missing: The field of each column's mask bit.
        fill: What replaces NaN.
        values: float32, all levels and centroids.
    """
    padded: tl.constexpr = (width + block_columns - 1) // block_columns * block_columns
    position, column = _tile(padded, block_rows, block_columns)
    row, in_range = _row_pointers(packed, rows, position, count, total, row_stride)
    code = _read_field(row, codes + column, padded, code_bytes)

    value = tl.full((block_rows, block_columns), 0, tl.float32)
    if affine is not None:
        level = code
        if flips is not None:
            level = code ^ tl.load(flips + column)
        value = level.to(tl.float32) - tl.load(affine + column)
        value = value * tl.load(affine + padded + column) + tl.load(affine + 2 * padded + column)
    if level_starts is not None:
        start = tl.load(level_starts + column)
        value = tl.where(start >= 0, tl.load(values + (start + code), mask=start >= 0), value)
    if raw_bytes is not None:
        first = tl.load(raw_bytes + column)
        word = tl.full((block_rows, block_columns), 0, tl.int32)
        for byte in tl.static_range(4):  # A raw value may start at any byte.
            word |= tl.load(row + first + byte, mask=first >= 0).to(tl.int32) << (8 * byte)
        value = tl.where(first >= 0, word.to(tl.float32, bitcast=True), value)
    if rotated is not None:
        slot = tl.load(rotated + column)
        centroid = tl.minimum(code, tl.load(rotated + 3 * padded + column))
        place = tl.load(rotated + padded + column) + centroid * tl.load(rotated + 2 * padded + column)
        restored = tl.load(products + position * product_stride + slot, mask=(slot >= 0) & (position < count))
        restored += tl.load(values + place, mask=slot >= 0)
        restored = restored * tl.load(ranges + column) + tl.load(ranges + padded + column)
        restored = tl.maximum(restored, tl.load(ranges + 2 * padded + column))
        restored = tl.minimum(restored, tl.load(ranges + 3 * padded + column))
        value = tl.where(slot >= 0, restored, value)

    if missing is not None:
        value = tl.where(_read_field(row, missing + column, padded, 1) != 0, float("nan"), value)
    if fill is not None:
        value = tl.where(value != value, tl.load(fill + column), value)
    if rows is not None:
        value = tl.where(in_range, value, float("nan"))
    if all_in_range is not None:
        tl.store(all_in_range + tl.full((block_rows, 1), 0, tl.int32), 0, mask=(position < count) & ~in_range)
    inside = (position < count) & (column < width)
    tl.store(out + position * width + column, value.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=_ANY_VALUE, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def decode_coordinates(
    out: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    total: tl.int64,
    row_stride: tl.int64,
    codes: tl.tensor,
    gain_codes: tl.tensor,
    starts: tl.tensor,
    spread: tl.tensor,
    values: tl.tensor,
    width: tl.constexpr,
    code_bytes: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Gather the coordinates of `packed[rows]` along the axes of all rotated segments.

    Args:
        out: float32 `[count, width]`, with a column for each axis.
        codes: The field of each axis's index.
        gain_codes: The field of its segment's gain index.
        starts: Where its table starts in `values`, and where its segment's gains do.
        spread: Its standard deviation.
        values: float32, all tables and gains.
    """
    padded: tl.constexpr = (width + block_columns - 1) // block_columns * block_columns
    position, column = _tile(padded, block_rows, block_columns)
    row, _ = _row_pointers(packed, rows, position, count, total, row_stride)
    level = tl.load(starts + column) + _read_field(row, codes + column, padded, code_bytes)
    gain = tl.load(starts + padded + column) + _read_field(row, gain_codes + column, padded, code_bytes)
    coordinate = tl.load(values + level) * tl.load(spread + column) * tl.load(values + gain)
    tl.store(out + position * width + column, coordinate, mask=(position < count) & (column < width))


@triton.jit
def _tile(padded: tl.constexpr, block_rows: tl.constexpr, block_columns: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's output rows, int64 `[block_rows, 1]`, and columns `[1, block_columns]`."""
    across: tl.constexpr = padded // block_columns
    position = (tl.program_id(0) // across).to(tl.int64) * block_rows + tl.arange(0, block_rows)
    column = tl.program_id(0) % across * block_columns + tl.arange(0, block_columns)
    return position[:, None], column[None, :]


@triton.jit
def _row_pointers(
    packed: tl.tensor, rows: tl.tensor, position: tl.tensor, count: tl.int64, total: tl.int64, row_stride: tl.int64
) -> tuple[tl.tensor, tl.tensor]:
    """The address of each packed row, and whether its number is in range."""
    number = position
    if rows is not None:
        number = tl.load(rows + position, mask=position < count, other=0).to(tl.int64)
    in_range = number.to(tl.uint64) < total.to(tl.uint64)  # A negative number becomes a huge one.
    return packed + tl.where(in_range, number, 0) * row_stride, in_range


@triton.jit
def _read_field(row: tl.tensor, field: tl.tensor, padded: tl.constexpr, code_bytes: tl.constexpr) -> tl.tensor:
    """The value of each column's field in each row, as int32."""
    last = tl.load(field)
    window = tl.load(row + last).to(tl.int32)
    for back in tl.static_range(1, code_bytes):
        window |= tl.load(row + tl.maximum(last - back, 0)).to(tl.int32) << (8 * back)
    return (window >> tl.load(field + padded)) & tl.load(field + 2 * padded)
