"""Flattens a codec into the per-column arrays that the kernels read.

Arrays are indexed by output column, so the kernels need not know about segments or their order. A *field* is
int32 `[3, columns]`: byte, shift, mask. Its value is the big-endian integer that ends at that byte of the row,
shifted right and masked.
"""

from typing import Any, NamedTuple

import numpy as np

from ...quantization import Codec
from ...quantization.forms import Mask
from ...quantization.forms.bitpack import BitLayout
from ...quantization.forms.rotated import Rotated

_FORMS = {"affine", "table", "raw", "mask", "rotated"}
_MAX_BLOCK_COLUMNS = 128


class Tables(NamedTuple):
    """The constant arguments of one kernel.

    Attributes:
        arrays: By parameter name. None compiles out the code that would read an array.
        width: The number of output columns. Per-column arrays are zero-padded to whole blocks.
        code_bytes: The most bytes that a field spans, 1 to 3.
    """

    arrays: dict[str, Any]
    width: int
    code_bytes: int


def supports(codec: Codec) -> bool:
    """Whether the kernels know all of the codec's forms, and its rows have any bytes to read."""
    return codec.bytes_per_row > 0 and codec.width > 0 and all(segment.form in _FORMS for segment in codec.segments)


def block_columns(width: int) -> int:
    """The columns in one program's tile: a power of two."""
    return min(1 << (width - 1).bit_length(), _MAX_BLOCK_COLUMNS)


def rotated_segments(codec: Codec) -> list[Rotated]:
    """The codec's rotated segments, in the order of their axes and products in the kernels' buffers."""
    return [segment for segment in codec.segments if isinstance(segment, Rotated)]


def feature_tables(codec: Codec, fill: np.ndarray | None) -> Tables:
    """The arguments of `kernels.decode_features`, whose docstring describes them."""
    arrays: dict[str, Any] = dict.fromkeys(
        ["flips", "affine", "level_starts", "raw_bytes", "rotated", "ranges", "missing", "fill"]
    )
    values: list[np.ndarray] = []
    products = 0

    def put(name: str, columns: np.ndarray, rows: Any, dtype: type = np.int32, default: int = 0) -> None:
        if arrays.get(name) is None:
            arrays[name] = np.full((len(rows), _padded(codec.width)), default, dtype)
        for target, row in zip(arrays[name], rows, strict=True):
            target[columns] = row

    put("codes", np.arange(codec.width), [0, 0, 0])
    segment: Any
    for segment, span in zip(codec.segments, codec.spans, strict=True):
        columns, first_value = segment.columns, sum(map(len, values))
        if segment.form == "affine":
            put("codes", columns, _layout_field(segment.layout, span.start))
            put("affine", columns, [segment.zero + np.float32(segment.flip), segment.step, segment.offset], np.float32)
            if segment.flip:
                put("flips", columns, [segment.flip])
        elif segment.form == "table":
            put("codes", columns, _layout_field(segment.layout, span.start))
            put("level_starts", columns, [first_value + segment.starts], default=-1)
            values.append(segment.values)
        elif segment.form == "raw":
            put("raw_bytes", columns, [span.start + 4 * np.arange(len(columns))], default=-1)
        elif segment.form == "rotated":
            local, last_centroid = np.arange(len(columns)), len(segment.centroids) - 1
            put("codes", columns, _rotated_fields(segment, span.start)[:, 0])
            put("rotated", columns, [products + local, first_value + local, len(columns), last_centroid], default=-1)
            put("ranges", columns, [segment.scale, segment.offset, segment.low, segment.high], np.float32)
            values.append(segment.centroids.reshape(-1))
            products += len(columns)
        elif isinstance(segment, Mask):
            put("missing", columns, [span.start + segment.slots // 8, 7 - segment.slots % 8, 1])
    if fill is not None:
        put("fill", np.arange(codec.width), [fill], np.float32)
    arrays["values"] = np.concatenate(values, dtype=np.float32) if values else None
    return Tables(arrays, codec.width, _bytes_spanned(arrays["codes"]))


def axis_tables(codec: Codec) -> Tables | None:
    """The arguments of `kernels.decode_coordinates`, or None if the codec has no rotated axes."""
    parts: dict[str, list[np.ndarray]] = {"codes": [], "gain_codes": [], "starts": [], "spread": []}
    values: list[np.ndarray] = []
    for segment, span in zip(codec.segments, codec.spans, strict=True):
        if isinstance(segment, Rotated) and (axes := len(segment.bits)):
            fields, first_value = _rotated_fields(segment, span.start), sum(map(len, values))
            first_gain = np.full(axes, first_value + len(segment.values))
            parts["codes"].append(fields[:, 2:])
            parts["gain_codes"].append(fields[:, [1] * axes])
            parts["starts"].append(np.stack([first_value + segment.starts, first_gain]).astype(np.int32))
            parts["spread"].append(segment.spread[None])
            values += [segment.values, segment.gains]
    if not values:
        return None
    width = sum(part.shape[1] for part in parts["codes"])
    padding = (0, 0), (0, _padded(width) - width)
    arrays = {name: np.pad(np.concatenate(part, axis=1), padding) for name, part in parts.items()}
    code_bytes = max(_bytes_spanned(arrays["codes"]), _bytes_spanned(arrays["gain_codes"]))
    return Tables({**arrays, "values": np.concatenate(values)}, width, code_bytes)


def _padded(width: int) -> int:
    return width + -width % block_columns(width)


def _layout_field(layout: BitLayout, start: int) -> np.ndarray:
    first, last, shift = layout.positions
    return _field(start + last, np.where(first == last, shift - 8, shift), (1 << layout.bits) - 1)


def _rotated_fields(segment: Rotated, start: int) -> np.ndarray:
    """The fields of the centroid's index, the gain's index, and each axis's index."""
    last, shift, mask = segment.fields[2:]
    return _field(start + last, shift, mask)


def _field(byte: np.ndarray, shift: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A code of 0 bits is pointed at byte 0, since its own position may lie past the end of the row."""
    return np.where(mask > 0, np.stack([byte, shift, mask]), 0).astype(np.int32)


def _bytes_spanned(field: np.ndarray) -> int:
    _, shift, mask = field
    return max((int((mask << shift).max()).bit_length() + 7) // 8, 1)
