"""Choosing where `--fit-rows` takes its sample. The rows depend on the input alone, and not on the workers."""

import math
from typing import Any

import numpy as np

from ..job.plan import SampledPiece, Unit
from ..sources import Piece, Source

# Even the first rows of a Parquet row group can cost half of it, for its dictionaries. So one piece in eight is read.
_PIECE_STRIDE, _MIN_PIECES, _MAX_PIECES = 8, 32, 1024
# The starts of fewer pieces than this would say too little of the rows between them.
_MIN_STARTS = 8
# A generous size for a value in text or TFRecord input, whose rows are not counted until they are read.
_BYTES_PER_VALUE = 16


def add_sample(
    units: list[Unit], source: Source[Any], pieces: list[Piece[Any]], width: int, rows: int, workers: int
) -> None:
    """Share out a sample of about `rows` rows among the first units. An input that has no more rows gets none."""
    numbers = {fragment.path: number for number, fragment in enumerate(source.fragments)}
    for index, (piece, share, whole) in enumerate(_choose([piece for piece in pieces if piece.rows != 0], width, rows)):
        span = (numbers[piece.fragment.path], piece.start, piece.stop, piece.weight, piece.rows)
        sampled = SampledPiece(span=span, rows=math.ceil(rows * share), whole=whole)
        units[index % min(workers, len(units))].sample.append(sampled)


def _choose(pieces: list[Piece[Any]], width: int, rows: int) -> list[tuple[Piece[Any], float, bool]]:
    """Evenly spaced pieces, each with its share of the sample and whether to read it whole.

    The last is always read whole, since the end of an input that is sorted holds its extremes.
    """
    sizes = np.array([piece.rows or max(piece.weight / (_BYTES_PER_VALUE * max(width, 1)), 1) for piece in pieces])
    ends = np.cumsum(sizes)
    if rows >= ends[-1] and all(piece.rows is not None for piece in pieces):
        return []
    spread = min(max(len(pieces) // _PIECE_STRIDE, _MIN_PIECES), _MAX_PIECES)
    count = max(spread, math.ceil(2 * rows / sizes.mean()))
    chosen = np.arange(len(pieces))
    if count < len(pieces):
        chosen = np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], count)))
    nearest = np.searchsorted((chosen[:-1] + chosen[1:]) / 2, np.arange(len(pieces)))
    shares = np.bincount(nearest, sizes) / ends[-1]
    return [
        (pieces[index], share, len(chosen) < _MIN_STARTS or index == chosen[-1])
        for index, share in zip(chosen.tolist(), shares.tolist(), strict=True)
    ]
