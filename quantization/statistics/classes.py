"""Feature means per label class. They are statistics for the user: a codec that used them would leak the label."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..kernels.jit import kernel
from ..kernels.memory import row_major
from .summary import Summary

MAX_CELLS = 2**24
_MAX_ADDED_ROWS = 2**30  # A collector counts missing values in 32 bits.

Label = int | str | bool


class Labels(NamedTuple):
    """A batch's labels: row `i` has `classes[members[i]]`, or no label if `members[i]` is -1.

    `refusal`, if not empty, is the reason why the labels cannot be treated as classes.
    """

    classes: list[Label]
    members: np.ndarray
    refusal: str = ""


@dataclass(eq=False)
class ClassSums(Summary):
    """Per class, in ascending order: its rows, and each feature's sum and count of finite values.

    `counts` has the shape of `sums`, in the narrowest type that holds it. If every value is finite it is a broadcast
    view of one column, and only that column is stored.
    """

    kind = "classes"
    labels: list[Label]
    rows: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    refusal: str = ""

    def __post_init__(self) -> None:
        self.counts = np.broadcast_to(self.counts, self.sums.shape)

    @classmethod
    def refused(cls, width: int, refusal: str) -> "ClassSums":
        """No sums, and the reason."""
        return cls([], np.zeros(0, np.int64), np.zeros((0, width)), np.zeros((0, width), np.uint8), refusal)

    @property
    def _stored_counts(self) -> np.ndarray:
        return self.counts if self.counts.strides[1] else self.counts[:, :1]

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"counts": self._stored_counts}

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassSums, (self.labels, self.rows, self.sums, self._stored_counts, self.refusal)

    @property
    def means(self) -> np.ndarray:
        """float64 `[classes, features]`, NaN where a class has no value of a feature."""
        return np.divide(self.sums, self.counts, out=np.full(self.sums.shape, np.nan), where=self.counts > 0)

    def merge(self, other: "ClassSums", max_cells: int | None = None) -> "ClassSums":
        """The sums of both sets of rows. Beyond `max_cells` classes times features, none, with the reason."""
        width, parts = self.sums.shape[1], (self, other)
        if refusal := max(self.refusal, other.refusal):
            return ClassSums.refused(width, refusal)
        labels, slots = _union(self.labels, other.labels)
        if refusal := _too_many(len(labels), width, max_cells):
            return ClassSums.refused(width, refusal)
        rows, sums = np.zeros(len(labels), np.int64), np.zeros((len(labels), width))
        for part, places in zip(parts, slots, strict=True):
            rows[places] += part.rows
        counts = np.zeros((len(labels), max(part._stored_counts.shape[1] for part in parts)), _count_type(rows))
        step = 2**20 // max(width, 1)  # Indexing makes a copy.
        for part, places in zip(parts, slots, strict=True):
            for chunk in (slice(start, start + step) for start in range(0, len(places), step)):
                sums[places[chunk]] += part.sums[chunk]
                counts[places[chunk]] += part._stored_counts[chunk].astype(counts.dtype)
        return ClassSums(labels, rows, sums, counts)


def _union(first: list[Label], second: list[Label]) -> tuple[list[Label], list[np.ndarray]]:
    """The labels of two sorted lists, sorted and distinct, and where each list's labels are among them."""
    joined = np.array(first + second, object)
    order = np.argsort(joined, kind="stable")
    joined = joined[order]
    is_new = np.ones(len(joined), bool)
    is_new[1:] = joined[1:] != joined[:-1]
    slots = np.empty(len(joined), np.int64)
    slots[order] = np.cumsum(is_new) - 1
    return joined[is_new].tolist(), np.split(slots, [len(first)])


def _class_limit(width: int, max_cells: int | None) -> int:
    return (max_cells or MAX_CELLS) // max(width, 1)


def _too_many(classes: int, width: int, max_cells: int | None) -> str:
    limit = _class_limit(width, max_cells)
    return f"it has too many classes (over {limit:,}, the limit for {width:,} features)" if classes > limit else ""


def _count_type(rows: np.ndarray) -> np.dtype:
    largest = rows.max(initial=0)
    return np.min_scalar_type(largest) if largest < 2**32 else np.dtype(np.int64)


class ClassCollector:
    """Accumulates `ClassSums`. Beyond `max_cells` classes times features, it drops them and records why."""

    def __init__(self, width: int, max_cells: int | None = None) -> None:
        self._width, self._max_cells = width, max_cells
        self._earlier: ClassSums | None = None
        self._clear()

    def _clear(self) -> None:
        self._slots: dict[Label, int] = {}
        self._rows = np.zeros(0, np.int64)
        self._sums = np.zeros((0, self._width))
        self._missing = np.zeros((0, self._width), np.int32)
        self._added = 0

    def _grow(self) -> None:
        """Pages that are never written take no memory, so room is cheap, and `_missing` is free while it is zero."""
        size = min(8 * len(self._slots), _class_limit(self._width, self._max_cells))
        rows, sums, missing = self._rows, self._sums, self._missing
        self._rows, self._sums = np.zeros(size, np.int64), np.zeros((size, self._width))
        self._missing = np.zeros((size, self._width), np.int32)
        self._rows[: len(rows)], self._sums[: len(rows)] = rows, sums
        if missing.any():
            self._missing[: len(rows)] = missing

    def add(self, x: np.ndarray, labels: Labels) -> None:
        """Add float32 `[rows, width]` and its labels."""
        refusal = max(labels.refusal, self._earlier.refusal if self._earlier else "")
        slots = [] if refusal else [self._slots.setdefault(label, len(self._slots)) for label in labels.classes]
        if refusal := refusal or _too_many(len(self._slots), self._width, self._max_cells):
            self._earlier = ClassSums.refused(self._width, refusal)
            self._clear()
            return
        if x.shape != (len(labels.members), self._width):
            raise ValueError(f"{len(labels.members)} labels for a matrix of shape {x.shape}")
        if len(self._slots) > len(self._rows):
            self._grow()
        _add_rows(row_major(x), np.array([*slots, -1], np.int64)[labels.members], self._rows, self._sums, self._missing)
        self._added += len(x)
        if self._added > _MAX_ADDED_ROWS:
            self.result()

    def result(self) -> ClassSums:
        """The sums so far, sorted by label."""
        labels = sorted(self._slots)
        order = np.fromiter(map(self._slots.get, labels), np.int64, len(labels))
        rows, sums, missing = self._rows[order], self._sums[: len(labels)], self._missing[: len(labels)]
        self._clear()
        counts = rows.astype(_count_type(rows))[:, None]
        if missing.any():
            counts = counts - missing.astype(counts.dtype)[order]
        step = max(2**20 // max(len(labels), 1), 1)
        for start in range(0, self._width, step):  # In place, since a copy of all the sums may be large.
            sums[:, start : start + step] = sums[order, start : start + step]
        latest = ClassSums(labels, rows, sums, counts)
        self._earlier = self._earlier.merge(latest, self._max_cells) if self._earlier else latest
        return self._earlier


@kernel
def _add_rows(x: np.ndarray, slots: np.ndarray, rows: np.ndarray, sums: np.ndarray, missing: np.ndarray) -> None:
    for i in range(len(slots)):
        slot = slots[i]
        if slot >= 0:
            rows[slot] += 1
            finite_values = 0
            for j in range(x.shape[1]):
                finite = abs(x[i, j]) < np.float32(np.inf)
                sums[slot, j] += x[i, j] if finite else np.float32(0)
                finite_values += finite
            if finite_values < x.shape[1]:
                for j in range(x.shape[1]):
                    missing[slot, j] += not abs(x[i, j]) < np.float32(np.inf)
