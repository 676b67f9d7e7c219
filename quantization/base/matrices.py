"""Matrix columns, such as a history `[positions, dimensions]`, and their padding: the positions that are all zeros."""

import math
from typing import NamedTuple

import numpy as np

from ..errors import ConfigError
from .layout import Layout, match_names
from .options import FitOptions


class Matrix(NamedTuple):
    """A column of two or more axes, the first of which counts its positions, with the options that apply to it."""

    name: str
    start: int
    shape: tuple[int, ...]
    padded: bool | None = None
    shared_levels: bool | None = None

    @property
    def span(self) -> slice:
        """Its slice of the feature axis."""
        return slice(self.start, self.start + math.prod(self.shape))

    @property
    def features(self) -> np.ndarray:
        """int64 `[positions, dimensions]`: its features."""
        return np.arange(self.span.start, self.span.stop).reshape(self.shape[0], -1)

    def by_position(self, x: np.ndarray) -> np.ndarray:
        """Its part of `[rows, width]` as `[rows, positions, dimensions]`."""
        return x[:, self.span].reshape(len(x), self.shape[0], math.prod(self.shape[1:]))

    def is_padding(self, x: np.ndarray) -> np.ndarray:
        """bool `[rows, positions]` for `[rows, width]`."""
        return ~(self.by_position(x) != 0).any(axis=2)

    def spread(self, by_position: np.ndarray) -> np.ndarray:
        """Repeat each entry of `[..., positions]` for all the features of its position."""
        return np.repeat(by_position, math.prod(self.shape[1:]), axis=-1)


def matrices_of(layout: Layout, options: FitOptions, *, can_pad: bool = True) -> list[Matrix]:
    """The matrix columns. Unless the scheme `can_pad`, none is padded. Raises `ConfigError` for a misplaced option."""
    matrices = {c.name: Matrix(c.name, layout.spans[c.name].start, c.shape) for c in layout.columns if c.shape}
    for pattern, column in options.columns.items():
        if changes := column.model_dump(include={"padded", "shared_levels"}, exclude_none=True):
            option = f"columns: {' and '.join(changes)}"
            if not matrices:
                raise ConfigError(f"{option} is for matrix columns, and no feature is one.")
            for name in match_names(option, [pattern], list(matrices), "matrix column"):
                matrices[name] = matrices[name]._replace(**changes)
    return [matrix if can_pad else matrix._replace(padded=False) for matrix in matrices.values()]
