"""Feature means per label class. They are statistics for the user: a codec that used them would leak the label."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..kernels.jit import kernel
from ..kernels.memory import row_major
from .summary import Summary

MAX_CELLS = 2**24
_CHUNK_VALUES = 2**20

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
        """The sums of both sets of rows. See `ClassCollector` for `max_cells`."""
        collector = ClassCollector(self.sums.shape[1], max_cells)
        for part in (self, other):
            collector.add_sums(part)
        return collector.result()


class ClassCollector:
    """Accumulates `ClassSums`. Beyond `max_cells` classes times features, it drops them and records why.

    At that limit the sums take 128 MB, so nothing here copies them whole or keeps more objects than it must.
    """

    def __init__(self, width: int, max_cells: int | None = None) -> None:
        self._width, self._limit = width, (max_cells or MAX_CELLS) // max(width, 1)
        self._clear("")

    def _clear(self, refusal: str) -> None:
        self._refusal, self._added, self._is_shared = refusal, 0, False
        self._labels, self._slots = np.zeros(0, np.int64), np.zeros(0, np.int64)  # Sorted, each with its row below.
        self._rows, self._sums = np.zeros(0, np.int64), np.zeros((0, self._width))
        # By feature, since pages that are never written take no memory.
        self._missing = np.zeros((self._width, 0), np.int32)

    def _assign_slots(self, labels: list[Label], rows: int, refusal: str) -> np.ndarray | None:
        """Each label's row in the accumulators, which grow as needed. None once the sums have been dropped."""
        if refusal or self._refusal:
            self._clear(max(refusal, self._refusal))
            return None
        keys = _label_array(labels)
        order = np.argsort(keys, kind="stable")
        keys, known = keys[order], len(self._labels)
        if keys.dtype == object and self._labels.dtype != object:
            self._labels = self._labels.astype(object)
        places = np.searchsorted(self._labels, keys)
        is_new = self._labels[places.clip(max=known - 1)] != keys if known else np.ones(len(keys), bool)
        classes = known + int(is_new.sum())
        if classes > self._limit:
            self._clear(f"it has too many classes (over {self._limit:,}, the limit for {self._width:,} features)")
            return None
        slots = np.empty(len(keys), np.int64)
        slots[order[~is_new]], slots[order[is_new]] = self._slots[places[~is_new]], np.arange(known, classes)
        if classes > known:
            self._labels = np.insert(self._labels, places[is_new], keys[is_new])
            self._slots = np.insert(self._slots, places[is_new], np.arange(known, classes))
        self._added += rows
        if self._added >= 2**31:
            self._missing = self._missing.astype(np.int64, copy=False)
        if classes > len(self._rows) or self._is_shared:
            self._reallocate(known, min(8 * classes, self._limit))
        return slots

    def _reallocate(self, used: int, size: int) -> None:
        rows, sums, missing = self._rows[:used], self._sums[:used], self._missing[:, :used]
        self._rows, self._sums = np.zeros(size, np.int64), np.zeros((size, self._width))
        self._missing, self._is_shared = np.zeros((self._width, size), missing.dtype), False
        self._rows[:used], self._sums[:used] = rows, sums
        for feature in np.flatnonzero(missing.any(axis=1)):
            self._missing[feature, :used] = missing[feature]

    def add(self, x: np.ndarray, labels: Labels) -> None:
        """Add float32 `[rows, width]` and its labels."""
        slots = self._assign_slots(labels.classes, len(x), labels.refusal)
        if slots is None:
            return
        if x.shape != (len(labels.members), self._width):
            raise ValueError(f"{len(labels.members)} labels for a matrix of shape {x.shape}")
        _add_rows(row_major(x), np.append(slots, -1)[labels.members], self._rows, self._sums, self._missing)

    def add_sums(self, part: ClassSums) -> None:
        """Add the sums of other rows."""
        slots = self._assign_slots(part.labels, int(part.rows.sum()), part.refusal)
        if slots is None:
            return
        self._rows[slots] += part.rows
        for columns in _column_chunks(len(slots), self._width):
            self._sums[slots, columns] += part.sums[:, columns]
            if (missing := part.rows - part.counts[:, columns].T).any():
                self._missing[columns, slots] += missing

    def result(self) -> ClassSums:
        """The sums so far, sorted by label."""
        classes, order, has_missing = len(self._labels), self._slots, self._missing.any(axis=1)
        if not self._is_shared:  # The accumulators are sorted in place, and copied only if more rows come.
            self._rows[:classes] = self._rows[order]
            for columns in _column_chunks(classes, self._width):
                self._sums[:classes, columns] = self._sums[order, columns]
            for feature in np.flatnonzero(has_missing):
                self._missing[feature, :classes] = self._missing[feature, order]
            self._slots, self._is_shared = np.arange(classes), True
        rows = self._rows[:classes]
        largest = rows.max(initial=0)
        counts = rows.astype(np.min_scalar_type(largest) if largest < 2**32 else np.int64)[:, None]
        if has_missing.any():
            counts = np.repeat(counts, self._width, axis=1)
            for feature in np.flatnonzero(has_missing):
                counts[:, feature] = rows - self._missing[feature, :classes]
        labels: list[Any] = self._labels.tolist()
        return ClassSums(labels, rows, self._sums[:classes], counts, self._refusal)


def _label_array(labels: list[Label]) -> np.ndarray:
    """int64 where that holds the labels, and otherwise the objects themselves."""
    is_int64 = not labels or (type(labels[0]) is int and max(labels) < 2**63)  # type: ignore[operator]
    return np.array(labels, np.int64 if is_int64 else object)


def _column_chunks(rows: int, width: int) -> Iterator[slice]:
    """Ranges of columns that are small enough to copy."""
    step = max(_CHUNK_VALUES // max(rows, 1), 1)
    return (slice(start, start + step) for start in range(0, width, step))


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
                    if not abs(x[i, j]) < np.float32(np.inf):
                        missing[j, slot] += 1
