"""Ascending, disjoint ranges of row numbers."""

from collections.abc import Sequence

import numpy as np


def overlaps(spans: Sequence[range], rows: range) -> list[range]:
    """The parts of `spans` that lie within `rows`, counted from its start."""
    parts = (range(max(span.start, rows.start) - rows.start, min(span.stop, rows.stop) - rows.start) for span in spans)
    return [part for part in parts if part]


def is_within(rows: np.ndarray, spans: Sequence[range]) -> np.ndarray:
    """Whether each row is in one of the spans."""
    bounds = np.array([bound for span in spans for bound in (span.start, span.stop)], np.int64)
    return np.asarray(np.searchsorted(bounds, rows, "right") % 2 == 1)


def mask_of(spans: Sequence[range], rows: range) -> np.ndarray:
    """Whether each of the consecutive rows is in one of the spans."""
    mask = np.zeros(len(rows), bool)
    for part in overlaps(spans, rows):
        mask[part.start : part.stop] = True
    return mask
