"""Rewrites a codec's segments so that they decode only some features, already normalized where their form allows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..codec import Codec
from ..forms import Affine, Mask, Raw, Segment, Table
from ..forms.block import BLOCK, Block
from ..forms.padding import Padding
from ..forms.rotated import Rotated
from ..forms.thresholds import Thresholds
from ..kernels.arrays import FLOAT32_MAX
from .normalization import Normalization
from .view import CodecView, PartialMask, SpacedTable

# A shorter run of adjacent codes is not worth a segment, and so a pass over the rows, of its own.
_MIN_RUN = 32
# A table of up to 4 bits is almost as fast as an affine map, so beside one it takes a longer run.
_MIN_RUN_BESIDE_TABLE = 256

# A segment, and its first byte within the one that it was made from.
_Placed = Iterator[tuple[int, Segment]]


class Folded(NamedTuple):
    """A codec whose first features are the selected ones, and the normalization that is left to apply to those.

    Any further features share a block with a selected one or are padding bits, and are to be dropped. `padded` is
    int64 `[2, n]`: the selected features that may be padding, and for each the further one that is 1 where it is.
    """

    codec: Codec
    remaining: Normalization
    padded: np.ndarray


def fold(codec: Codec, features: np.ndarray, normalization: Normalization) -> Folded:
    """Fold a selection of distinct features, and the normalization of that selection, into a codec."""
    if normalization.is_identity and np.array_equal(features, np.arange(codec.width)) and not codec.padding:
        return Folded(codec, normalization, np.zeros((2, 0), np.int64))
    folder, starts, segments = _Folder(codec.width, features, normalization), [], []
    for segment, span in zip(codec.segments, codec.spans, strict=True):
        for offset, part in folder.rewrite(segment):
            starts.append(span.start + offset if part.size else 0)
            segments.append(part)
    limits = np.tile([[-np.inf], [np.inf]], folder.width)
    view = CodecView(codec.scheme, folder.width, segments, limits, starts=starts, row_bytes=codec.bytes_per_row)
    return Folded(view, normalization.only(folder.remains), folder.padded)


class _Folder:
    """Each method takes a segment and `targets`: where each of its columns goes in the result, or -1 for nowhere."""

    def __init__(self, width: int, features: np.ndarray, normalization: Normalization) -> None:
        self._targets = np.full(width, -1)
        self._targets[features] = np.arange(len(features))
        self._normalization = normalization
        self.width, self.remains = len(features), np.ones(len(features), bool)
        self.padded = np.zeros((2, 0), np.int64)

    def rewrite(self, segment: Segment) -> _Placed:
        targets = self._targets[segment.columns]
        if not (selected := targets >= 0).any():
            return
        if isinstance(segment, Affine | Table):
            yield from self._codes(segment, targets)
        elif isinstance(segment, Rotated):
            yield 0, self._rotated(segment, targets)
        elif isinstance(segment, Block):
            yield from self._blocks(segment, targets)
        elif isinstance(segment, Raw):
            yield from ((4 * start, Raw(targets[start:stop])) for start, stop in _runs(selected))
        elif isinstance(segment, Padding):
            yield 0, self._padding_bits(segment, targets)
        elif isinstance(segment, Mask):
            yield 0, PartialMask(targets[selected], segment.slots[selected], segment.stand_in[selected])
        else:
            yield 0, replace(segment, columns=self._with_extras(targets))

    def _with_extras(self, targets: np.ndarray) -> np.ndarray:
        """Give the columns that must be decoded, though they are not selected, places after all others."""
        first, self.width = self.width, self.width + int((targets < 0).sum())
        return np.where(targets < 0, first + np.cumsum(targets < 0) - 1, targets)

    def _padding_bits(self, segment: Padding, targets: np.ndarray) -> Table:
        """The bits become features, so that padding can be zeroed after all normalization, and by any decoder."""
        slots = segment.slots[targets >= 0]
        bits = np.ones(slots.max() + 1, np.int64)
        flags = self._with_extras(np.full(len(bits), -1))
        self.padded = np.stack([targets[targets >= 0], flags[slots]])
        return Table(flags, bits, np.tile([0, 1], len(bits)), _unused_rule(bits))

    def _codes(self, segment: Affine | Table, targets: np.ndarray) -> _Placed:
        """Long runs that start on a byte keep their fast kernel. All other codes go into one table."""
        rest, layout = targets >= 0, segment.layout
        self.remains[targets[rest]] = False
        is_ranked = rest & self._normalization.is_ranked[targets]
        if isinstance(segment, Affine) and is_ranked.any():
            shortest = _MIN_RUN if segment.bits > 4 else _MIN_RUN_BESIDE_TABLE
            yield from self._split(segment, targets, _runs(rest & ~is_ranked), shortest, rest)
        if layout.uniform:
            yield from self._split(segment, targets, _runs(rest), _MIN_RUN, rest)
        if rest.any():
            yield self._table(segment, targets, np.flatnonzero(rest))

    def _split(
        self, segment: Affine | Table, targets: np.ndarray, runs: list[list[int]], shortest: int, rest: np.ndarray
    ) -> _Placed:
        """Make a segment of each run that is long enough or is all that is left, and clear its columns in `rest`."""
        per_byte = 8 // segment.layout.uniform
        for first, stop in runs:
            start = first + -first % per_byte
            if stop - start < shortest and not (start == first and stop - start == rest.sum()):
                continue
            rest[start:stop], run = False, np.arange(start, stop)
            if isinstance(segment, Affine) and not self._normalization.is_ranked[targets[run]].any():
                yield start // per_byte, self._affine(segment, targets, run)
            else:
                yield self._table(segment, targets, run)

    def _affine(self, segment: Affine, targets: np.ndarray, kept: np.ndarray) -> Affine:
        normalization = self._normalization.take(targets[kept])
        step, offset = _rescaled(segment.step[kept], segment.offset[kept], normalization)
        rule = _unused_rule(np.full(len(kept), segment.bits)) if segment.signed else None
        zero = segment.zero[kept]
        return replace(segment, columns=targets[kept], zero=zero, step=step, offset=offset, thresholds=rule)

    def _table(self, segment: Affine | Table, targets: np.ndarray, kept: np.ndarray) -> tuple[int, Table]:
        bits, ends = segment.layout.bits[kept], np.cumsum(segment.layout.bits)[kept]
        offset = int(ends[0] - bits[0]) // 8
        skips = ends - bits - np.r_[8 * offset, ends[:-1]]
        arguments = targets[kept], bits, self._levels(segment, targets, kept), _unused_rule(bits), segment.order
        return offset, SpacedTable(*arguments, skips=skips) if skips.any() else Table(*arguments)

    def _levels(self, segment: Affine | Table, targets: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """The normalized levels of these columns, concatenated."""
        normalization = self._normalization.take(targets[kept])
        if isinstance(segment, Affine):
            # Round as a folded affine map does, so that no value depends on the selection.
            levels = np.transpose(self._affine(segment, targets, kept).levels())
            return normalization.only(normalization.is_ranked)(levels).T.reshape(-1)
        sizes = 1 << segment.bits[kept]
        codes = np.arange(sizes.max())[:, None]
        return normalization(segment.values[segment.starts[kept] + codes % sizes]).T[(codes < sizes).T]

    def _rotated(self, segment: Rotated, targets: np.ndarray) -> Rotated:
        """All axes are read, but only the selected columns of the basis are multiplied."""
        kept = np.flatnonzero(targets >= 0)
        normalization = self._normalization.take(targets[kept])
        self.remains[targets[kept]] = normalization.is_ranked
        scale, offset = _rescaled(segment.scale[kept], segment.offset[kept], normalization)
        low, high = (_rescaled(scale, limit[kept], normalization)[1] for limit in (segment.low, segment.high))
        return replace(
            segment,
            columns=targets[kept],
            low=low,
            high=high,
            offset=offset,
            scale=np.maximum(scale, np.finfo(np.float32).smallest_subnormal),
            centroids=segment.centroids[:, kept],
            basis=segment.basis[:, kept],
            held_out_error=segment.held_out_error[kept],
        )

    def _blocks(self, segment: Block, targets: np.ndarray) -> _Placed:
        is_needed = np.logical_or.reduceat(targets >= 0, np.arange(0, len(targets), BLOCK))
        for first, stop in _runs(is_needed):
            columns = targets[first * BLOCK : stop * BLOCK]
            columns = columns[: np.flatnonzero(columns >= 0)[-1] + 1]
            yield first * segment.spec.size, replace(segment, columns=self._with_extras(columns))


def _runs(flags: np.ndarray) -> list[list[int]]:
    """The start and stop of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _rescaled(factor: np.ndarray, offset: np.ndarray, normalization: Normalization) -> tuple[np.ndarray, np.ndarray]:
    """The factor and offset of `x * factor + offset` followed by the normalization's shift and scale."""
    shift, scale = normalization.shift.astype(np.float64), normalization.scale.astype(np.float64)
    return (factor / scale).clip(-FLOAT32_MAX, FLOAT32_MAX), ((offset - shift) / scale).clip(-FLOAT32_MAX, FLOAT32_MAX)


def _unused_rule(bits: np.ndarray) -> Thresholds:
    """A segment must have a rounding rule of the right size, even in a view."""
    size = int((1 << bits).sum())
    return Thresholds(np.zeros(size, np.float32), np.zeros(size, np.uint8))
