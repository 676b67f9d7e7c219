"""`PackedDataset.split`: a row's part depends only on the hash of its id, so it outlasts any change to the table."""

import json
import math
import numbers
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...quantization.kernels.jit import kernel
from ...storage import Fit
from ...storage.access.id_keys import is_string, keys_of
from ...storage.access.shapes import passed_through
from ...storage.base.columns import plain_array, plain_type
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from ..order import mix
from .categories import ColumnValues
from .scan import RowFilter, chunk_ranges


class Split(RowFilter):
    """Hashes each row's id, or its value in the column `by`, into `[0, 1)`, and cuts that at the fractions.

    Users rely on a row's part being the same in every release, so neither this hash nor `keys_of` may change.

    Args:
        depth: How many splits came before. It salts the hash, or a split of a part would reuse the first one's cut.
    """

    def __init__(
        self,
        table: OutputTable,
        fractions: Sequence[float],
        seed: int,
        depth: int,
        by: str | None,
        fit: Fit,
    ) -> None:
        super().__init__(table)
        are_positive = all(isinstance(part, numbers.Real) and 0 < float(part) <= 1 for part in fractions)
        if not are_positive or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            given = ", ".join(map(repr, fractions))
            raise ConfigError(f"the fractions must be above 0 and add up to 1, as in split(0.8, 0.2), not ({given})")
        self._values, self._fit_id = _hashed_column(table, by, fit), fit.fit_id
        self._column = self._values.stored
        self._cuts = np.cumsum([0, *fractions[:-1]], dtype=np.float64)
        self._salt = xxhash.xxh3_64_intdigest(f"split {seed} {depth}".encode()) >> 1
        self.parts, self.columns = len(fractions), [self._column]
        self.purpose, self.needs_values = "split", [self._values] * (self._values.vocabulary is not None)

    def key(self, shard: Shard) -> str:
        fit_ids = [] if self._values.vocabulary is None else [self._fit_id]
        return json.dumps(["split", self._column, self._salt, self._cuts.tolist(), *fit_ids])

    def known_chunks(self, shard: Shard) -> Iterator[pa.Table] | None:
        if shard.first_id is None or self._column != self.table.entry.id:
            return None
        first = np.uint64(shard.first_id % 2**64)  # A key is the id's 64 bits, signed or not.
        ids = (first + np.arange(rows.start, rows.stop, dtype=np.uint64) for rows in chunk_ranges(shard))
        return (pa.table({self._column: chunk}) for chunk in ids)

    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        values = plain_array(self._values.known(chunk.column(0)))
        keys = keys_of(values, values.type)
        masks: np.ndarray = _part_masks(np.where(keys.valid, keys.keys, 0), self._salt, self._cuts)
        return masks


def _hashed_column(table: OutputTable, by: str | None, fit: Fit) -> ColumnValues:
    schema, known = table.entry.shard_schema, passed_through(table, fit)
    if by is None:
        if table.entry.id is None:
            raise ConfigError(
                f"{table.output.folder} was packed without --id, so there are no ids to split by. Name another column "
                "with by=, or choose row numbers with rows=."
            )
        return ColumnValues(table.entry.id, schema, fit)
    if by not in known:
        hint = did_you_mean(str(by), known)
        raise ConfigError(f"there is no column {by!r} to split by.{hint} There are {listing(known)}.")
    values = ColumnValues(by, schema, fit)
    kind = plain_type(values.type)
    if not (pa.types.is_integer(kind) or is_string(kind)):
        raise ConfigError(f"split needs a column of integers or strings, and {by!r} holds {kind}.")
    return values


@kernel
def _part_masks(keys: np.ndarray, salt: int, cuts: np.ndarray) -> np.ndarray:
    """Booleans `[parts, keys]`. `cuts` holds where each part starts."""
    masks = np.zeros((len(cuts), len(keys)), np.bool_)
    for i, key in enumerate(keys):
        uniform = (mix(mix(np.uint64(key)) ^ np.uint64(salt)) >> np.uint64(11)) / 2.0**53
        part = -1
        for cut in cuts:
            part += cut <= uniform
        masks[part, i] = True
    return masks
