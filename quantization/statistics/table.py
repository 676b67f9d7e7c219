"""All statistics of one table, as named summaries that merge independently."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from ..base.layout import Layout
from ..base.matrices import Matrix
from ..base.serialization import Plain
from .cast import CastColumn, CastLoss
from .classes import ClassCollector, ClassSums, Labels
from .features import BLOCK_WIDTH, FeatureCollector, FeatureStats
from .padding import PaddingCounts, without_padding
from .summary import Collector, Summary, merge_parts


@dataclass(eq=False)
class RowCounts(Summary):
    """The number of rows, and per vector column the number in which the entire vector is missing."""

    kind = "rows"
    rows: int
    absent: np.ndarray

    def merge(self, other: "RowCounts") -> "RowCounts":
        return RowCounts(self.rows + other.rows, self.absent + other.absent)


class _RowCollector:
    def __init__(self, layout: Layout) -> None:
        self._vectors = layout.vectors
        self._counts = RowCounts(0, np.zeros(len(layout.vectors), np.int64))

    def add(self, x: np.ndarray) -> None:
        absent = [np.isnan(x[np.isnan(x[:, start]), start:stop]).all(axis=1).sum() for start, stop in self._vectors]
        self._counts = self._counts.merge(RowCounts(len(x), np.array(absent, np.int64)))

    def result(self) -> RowCounts:
        return self._counts


@dataclass(eq=False)
class Statistics(Plain):
    """`parts` holds "rows", a "features_N" per block of features, "classes", and what the scheme asked for.

    It has "cast" if some values were changed by their conversion to float32, and "padding" if a matrix had any.
    """

    parts: dict[str, Summary]

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Statistics":
        return cls({name: Summary.load(part) for name, part in plain["parts"].items()})

    @property
    def rows(self) -> int:
        """The number of rows."""
        return cast(RowCounts, self.parts["rows"]).rows

    @property
    def absent(self) -> np.ndarray:
        """Per vector column, the number of rows in which the entire vector is missing."""
        return cast(RowCounts, self.parts["rows"]).absent

    @property
    def classes(self) -> ClassSums | None:
        """The feature sums per label class, or None if there are no labels."""
        return cast(ClassSums | None, self.parts.get("classes"))

    @cached_property
    def features(self) -> FeatureStats:
        """The per-feature statistics, with all blocks concatenated."""
        blocks = [self.parts[name] for name in sorted(self.parts) if name.startswith("features_")]
        return FeatureStats.concatenate(cast(list[FeatureStats], blocks))

    @property
    def cast_loss(self) -> CastLoss:
        """The error of the conversion to float32. All zero if it was exact."""
        return cast(CastLoss, self.parts.get("cast") or CastLoss.of((), len(self.features)))

    @property
    def padding(self) -> np.ndarray:
        """int64 `[width]`: each feature's zeros of padding, which `features` leaves out."""
        part = cast(PaddingCounts | None, self.parts.get("padding"))
        return part.counts if part else np.zeros(len(self.features), np.int64)

    @cached_property
    def source_variance(self) -> np.ndarray:
        """Each feature's variance as the input holds it, which errors are measured against."""
        return self.cast_loss.source_variance(self.features)

    def with_padding_as_values(self, matrices: Sequence[Matrix]) -> "Statistics":
        """The statistics in which the padding of these matrices counts as ordinary zeros."""
        zeros, parts = np.zeros_like(self.padding), dict(self.parts)
        for matrix in matrices:
            zeros[matrix.span] = self.padding[matrix.span]
        if not zeros.any():
            return self
        for first in range(0, len(zeros), BLOCK_WIDTH):
            block = cast(FeatureStats, parts[name := f"features_{first:05d}"])
            parts[name] = block.with_repeats(np.zeros(len(block), np.float32), zeros[first : first + BLOCK_WIDTH])
        return Statistics(parts | {"padding": PaddingCounts(self.padding - zeros)})

    def merge(self, other: "Statistics") -> "Statistics":
        """The statistics of both sets of rows.

        A part that only one side has would describe neither, and is dropped. The exceptions are a `CastLoss` and
        `PaddingCounts`, whose absence means that there was none.
        """
        shared, merged = self.parts.keys() & other.parts.keys(), merge_parts(self.parts, other.parts)
        shared |= {name for name, part in merged.items() if isinstance(part, CastLoss | PaddingCounts)}
        return Statistics({name: part for name, part in merged.items() if name in shared})


class StatisticsCollector:
    """Accumulates `Statistics`. `extras` are the additional collectors that the scheme asks for.

    To those, the padding of `matrices` looks like missing values.
    """

    def __init__(
        self, layout: Layout, extras: Mapping[str, Collector] | None = None, matrices: Sequence[Matrix] = ()
    ) -> None:
        self._width, self._rows = layout.width, _RowCollector(layout)
        self._padded = [matrix for matrix in matrices if matrix.padded is not False]
        self._padding = np.zeros(layout.width, np.int64)
        self._classes: ClassCollector | None = None
        self._cast: dict[str, Summary] = {}
        self._collectors: dict[str, Collector] = dict(extras or {})
        for first in range(0, max(layout.width, 1), BLOCK_WIDTH):
            self._collectors[f"features_{first:05d}"] = FeatureCollector(first, min(BLOCK_WIDTH, layout.width - first))

    def add(self, x: np.ndarray, labels: Labels | None = None, casts: Sequence[CastColumn] = ()) -> None:
        """Take float32 `[rows, features]` in either memory order, and the columns whose conversion lost digits."""
        if x.dtype != np.float32 or x.shape[1:] != (self._width,):
            raise ValueError(f"expected float32 [rows, {self._width}], got {x.dtype} {list(x.shape)}")
        self._rows.add(x)
        real = without_padding(x, self._padded, self._padding)
        for collector in self._collectors.values():
            collector.add(real)
        if casts:
            self._cast = merge_parts(self._cast, {"cast": CastLoss.of(casts, self._width)})
        if labels is not None:
            self._classes = self._classes or ClassCollector(self._width)
            self._classes.add(x, labels)

    def result(self) -> Statistics:
        """The statistics of the rows added so far."""
        parts: dict[str, Summary] = {"rows": self._rows.result()}
        parts |= {name: collector.result() for name, collector in self._collectors.items()} | self._cast
        if self._padding.any():
            parts["padding"] = PaddingCounts(self._padding.copy())
            for first in range(0, self._width, BLOCK_WIDTH):
                block = cast(FeatureStats, parts[name := f"features_{first:05d}"])
                parts[name] = replace(block, missing=block.missing - self._padding[first : first + BLOCK_WIDTH])
        return Statistics({**parts, "classes": self._classes.result()} if self._classes else parts)
