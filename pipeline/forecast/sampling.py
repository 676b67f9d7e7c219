"""A seeded sample of a table's input rows with their labels, spread over the input and bounded in size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...quantization.base.options import FitOptions
from ...quantization.errors import DataError
from ...storage import Fit
from ...storage.base.columns import plain_array
from ...storage.planning.config import TableConfig
from ...storage.sources import InputOptions, Piece, open_source
from ...storage.table.packing import RowParser, batch_rows
from ...storage.table.roles import ColumnRoles, resolve

_MAX_VALUES = 2**23
_MIN_ROWS, _MAX_ROWS = 3_000, 40_000
# Pieces are read whole, since most formats cannot seek within one, and its first rows may be unlike the rest.
_READ_BYTES = 2**30
_MIN_PIECES, _MAX_PIECES = 32, 1024


@dataclass
class Sample:
    """Rows in random order: float32 `x` of shape `[rows, width]`, and the label column if there is one."""

    x: np.ndarray
    labels: pa.Array | None = None

    def take(self, rows: np.ndarray) -> "Sample":
        """The rows at these positions."""
        return Sample(self.x[rows], None if self.labels is None else self.labels.take(rows))


def read_sample(table: TableConfig, fit: Fit, output: str | None, seed: int = 0) -> Sample:
    """Sample the table's input, with the columns of `fit`. Bad rows are skipped, and nothing below `output` is read.

    Raises `ConfigError` or `DataError` if the input cannot be read, or does not have the fit's columns.
    """
    options = table.subset(InputOptions).replace(bfloat16=list(dict.fromkeys([*table.bfloat16, *fit.bfloat16])))
    source = open_source(table.input, options, output)
    survey = source.survey(table.hints(FitOptions(), fit))
    spec = resolve(survey.schema, ColumnRoles(label=table.label), FitOptions(), lambda _: (), fit, options)
    random, parser, width = np.random.default_rng(seed), RowParser(spec, skip=True), fit.layout.width
    reservoir = Reservoir(min(max(_MAX_VALUES // width, _MIN_ROWS), _MAX_ROWS), random)
    for piece in spread_pieces(survey.pieces, random):
        for batch in source.read(piece, spec.fit_schema, batch_rows(width)):
            rows, _ = parser.parse(batch.data, batch.problems)
            reservoir.add(Sample(rows.x, _label_array(rows.data.column(spec.label)) if spec.label else None))
    if (sample := reservoir.result()) is None:
        raise DataError("none of its rows has the features that the statistics describe.")
    return sample


def _label_array(column: pa.Array) -> pa.Array:
    array = plain_array(column)
    takeable = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return array.cast(takeable.get(array.type, array.type))


def spread_pieces(pieces: list[Piece[Any]], random: np.random.Generator) -> list[Piece[Any]]:
    """All pieces of a small input. Of a large one, a random piece from each of many equal stretches."""
    affordable = _READ_BYTES * len(pieces) // max(sum(piece.weight for piece in pieces), 1)
    count = min(max(affordable, _MIN_PIECES), _MAX_PIECES)
    if len(pieces) <= count:
        return pieces
    return [pieces[random.choice(stretch)] for stretch in np.array_split(np.arange(len(pieces)), count)]


class Reservoir:
    """Keeps a uniform sample of at most `size` rows: those that draw the lowest random keys."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self._size, self._random = size, random
        self._parts: list[tuple[np.ndarray, Sample]] = []
        self._buffered_rows, self._max_key = 0, 1.0

    def add(self, batch: Sample) -> None:
        """Offer a batch of rows."""
        keys = self._random.random(len(batch.x))
        kept = np.flatnonzero(keys < self._max_key)
        if len(kept):
            self._parts.append((keys[kept], batch.take(kept)))
            self._buffered_rows += len(kept)
        if self._buffered_rows > 2 * self._size:
            self.result()

    def result(self) -> Sample | None:
        """The sample so far, or None if no row was offered."""
        if not self._parts:
            return None
        keys = np.concatenate([keys for keys, _ in self._parts])
        labels = [part.labels for _, part in self._parts if part.labels is not None]
        joined = Sample(
            np.concatenate([part.x for _, part in self._parts]), pa.concat_arrays(labels) if labels else None
        )
        lowest = np.argsort(keys)[: self._size]
        self._parts, self._buffered_rows = [(keys[lowest], joined.take(lowest))], len(lowest)
        if len(lowest) == self._size:
            self._max_key = keys[lowest[-1]]
        return self._parts[0][1]
