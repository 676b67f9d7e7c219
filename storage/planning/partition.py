"""Dividing a table's input into units of work."""

import math
from dataclasses import replace
from typing import Any

from ..job.plan import Unit
from ..sources import Piece, Source

_TARGET_BYTES = 2**29
# A feature's sketch takes up to 48 kB, and a unit should cover a hundred times what it hands to the combiners.
_BYTES_PER_FEATURE = 100 * 48 * 1024
_SMALLEST_BYTES = 2**18


def plan_units(
    table: int, source: Source[Any], pieces: list[Piece], width: int, workers: int, num_shards: int | None
) -> list[Unit]:
    """Group the pieces into units of about equal weight, in order. Tiny files share a unit; large ones are split."""
    total = sum(max(piece.weight, 1) for piece in pieces)
    busy = max(min(workers, total // _SMALLEST_BYTES), 1)
    count = num_shards or busy * max(math.ceil(total / max(_TARGET_BYTES, width * _BYTES_PER_FEATURE) / busy), 1)
    # Cutting can cost reading twice, so it is done only where a piece would leave workers idle or shards empty.
    share = total / (num_shards or busy)
    cut = [
        part
        for piece in pieces
        for part in (source.cut(piece, round(piece.weight / share)) if piece.weight >= 1.5 * share else [piece])
    ]
    groups: list[list[Piece]] = [[] for _ in range(count)]
    total, done, index = sum(max(piece.weight, 1) for piece in cut), 0, 0
    for piece in cut:
        weight = max(piece.weight, 1)
        index = max(index, min(int((done + weight / 2) * count / total), count - 1))
        _extend(groups[index], piece)
        done += weight
    numbers = {fragment.path: number for number, fragment in enumerate(source.fragments)}
    kept = groups if num_shards else [group for group in groups if group] or [[]]
    return [
        Unit(table=table, ranges=[(numbers[p.fragment.path], p.start, p.stop, p.weight, p.rows) for p in group])
        for group in kept
    ]


def _extend(group: list[Piece], piece: Piece) -> None:
    last = group[-1] if group else None
    if last is None or last.fragment.path != piece.fragment.path or last.stop != piece.start:
        group.append(piece)
        return
    rows = None if last.rows is None or piece.rows is None else last.rows + piece.rows
    group[-1] = replace(last, stop=piece.stop, weight=last.weight + piece.weight, rows=rows)
