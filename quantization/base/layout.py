"""Which input column each feature of the matrix comes from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ConfigError, did_you_mean, listing

MAX_FEATURES = 16_384


@dataclass(frozen=True)
class Column:
    """A scalar column, or a vector column that takes `width` consecutive features."""

    name: str
    width: int = 1
    vector: bool = False
    shape: tuple[int, ...] = field(default=(), compare=False)
    """For a matrix, the shape of one row's value. In all else it is a vector, of its values in row-major order."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.shape and not (self.vector and len(self.shape) > 1 and math.prod(self.shape) == self.width):
            raise ValueError(f"the shape {list(self.shape)} is not that of a matrix of {self.width} values")

    @classmethod
    def of_shape(cls, name: str, shape: tuple[int, ...]) -> "Column":
        """The scalar, vector or matrix column whose value in one row has this shape."""
        return cls(name, math.prod(shape), bool(shape), shape if len(shape) > 1 else ())

    def to_plain(self) -> dict[str, Any]:
        """As JSON values. Only a matrix has the key `shape`."""
        plain: dict[str, Any] = {"name": self.name, "width": self.width, "vector": self.vector}
        return plain | {"shape": list(self.shape)} if self.shape else plain

    @property
    def feature_names(self) -> list[str]:
        """The column's name, or `name[0]`, `name[1]`... for a vector."""
        return [f"{self.name}[{index}]" for index in range(self.width)] if self.vector else [self.name]


def match_names(option: str, patterns: Iterable[str], names: Sequence[str], noun: str = "column") -> list[str]:
    """Expand names and globs to the matching `names`, in pattern order and without duplicates.

    Raises a `ConfigError` that mentions `option` and `noun` if a pattern matches nothing.
    """
    known = set(names)
    matched: dict[str, None] = {}
    for pattern in patterns:
        found = [pattern] if pattern in known else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise ConfigError(
                f"{option}: there is no {noun} {pattern!r}.{did_you_mean(pattern, names)} "
                f"The {noun}s are {listing(names, 20)}."
            )
        matched.update(dict.fromkeys(found))
    return list(matched)


@dataclass(frozen=True)
class Layout:
    """The feature columns in the model's order. A table of edges or of sparse features may have none."""

    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        if self.width > MAX_FEATURES:
            raise ConfigError(
                f"there are {self.width:,} features; a table takes at most {MAX_FEATURES:,}. "
                "Name the ones to pack with --features."
            )

    @cached_property
    def width(self) -> int:
        """The number of features."""
        return sum(column.width for column in self.columns)

    @cached_property
    def feature_names(self) -> list[str]:
        """The name of each feature, in matrix order."""
        return [name for column in self.columns for name in column.feature_names]

    @cached_property
    def widths(self) -> dict[str, int]:
        """The number of features in each column, by column name."""
        return {column.name: column.width for column in self.columns}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each matrix column, by name."""
        return {column.name: column.shape for column in self.columns if column.shape}

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each column's slice of the feature axis, by column name."""
        ends = np.cumsum([column.width for column in self.columns]).tolist()
        return {column.name: slice(end - column.width, end) for column, end in zip(self.columns, ends, strict=True)}

    @cached_property
    def vectors(self) -> np.ndarray:
        """int64 `[vector columns, 2]`: each one's start and stop on the feature axis."""
        spans = [self.spans[column.name] for column in self.columns if column.vector]
        return np.array([(span.start, span.stop) for span in spans], np.int64).reshape(-1, 2)

    @cached_property
    def _by_name(self) -> dict[str, slice]:
        return {**{name: slice(j, j + 1) for j, name in enumerate(self.feature_names)}, **self.spans}

    def select(self, option: str, patterns: Iterable[str]) -> np.ndarray:
        """A bool mask `[width]` of the features that match: by column name, glob or feature name such as `emb[3]`."""
        selected = np.zeros(self.width, bool)
        for pattern in patterns:
            exact = pattern in self._by_name
            for name in [pattern] if exact else match_names(option, [pattern], list(self.spans), "feature"):
                selected[self._by_name[name]] = True
        return selected
