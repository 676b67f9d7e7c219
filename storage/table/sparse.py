"""Sparse features: exact indices, and values under one pooled codec. They are never made dense."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.base.layout import Column, Layout
from ...quantization.base.options import ColumnOptions, FitOptions
from ...quantization.base.serialization import Plain
from ...quantization.codec import Codec
from ...quantization.errors import BadValueError, ConfigError, did_you_mean
from ...quantization.fitting import fit_statistics
from ...quantization.quality.damage import Damage, DamageMeter
from ...quantization.quality.profile import Profile
from ...quantization.statistics.cast import CastColumn, CastLoss
from ...quantization.statistics.features import FeatureCollector, FeatureStats
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import RowCounts, Statistics
from ..base.columns import is_numeric, is_vector, item_type, plain_array, plain_type
from .features import to_floats

MAX_INDEX = 2**31 - 1
_VALUES = Layout((Column("values"),))


class SparseRows(NamedTuple):
    """Compressed rows: row `i` has the entries `offsets[i]:offsets[i + 1]`. `size` is the dimension."""

    offsets: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    size: int


class SparseBatch(NamedTuple):
    """A batch's entries, and what their conversion to float32 lost."""

    entries: SparseRows
    casts: list[CastColumn]


def source_columns(name: str, schema: pa.Schema) -> list[str]:
    """The input columns of a sparse feature: one struct or map, or a list of indices and one of values."""
    if name in schema.names:
        kind = plain_type(schema.field(name).type)
        if pa.types.is_map(kind):
            return _checked(name, [name], pa.list_(kind.key_type), pa.list_(kind.item_type))
        if pa.types.is_struct(kind) and {"indices", "values"} <= set(kind.names):
            return _checked(name, [name], kind.field("indices").type, kind.field("values").type)
    for joint in "._":
        pair = [f"{name}{joint}indices", f"{name}{joint}values"]
        if set(pair) <= set(schema.names):
            return _checked(name, pair, *(schema.field(column).type for column in pair))
    raise ConfigError(
        f"--sparse: {name!r} must be a Spark vector, a struct of `indices` and `values`, a map, or the two list "
        f"columns {name}_indices and {name}_values.{'' if name in schema.names else did_you_mean(name, schema.names)}"
    )


def _checked(name: str, columns: list[str], indices: pa.DataType, values: pa.DataType) -> list[str]:
    if not (
        is_vector(indices) and pa.types.is_integer(item_type(indices)) and is_vector(values) and is_numeric(values)
    ):
        raise ConfigError(f"--sparse: {name!r} needs lists of integers and of numbers, not {indices} and {values}.")
    return columns


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def read_sparse(batch: pa.RecordBatch, name: str, size: int | None = None) -> tuple[SparseBatch, list[BadValueError]]:
    """A batch's entries and its unusable rows. A null row has no entries. `size` is the fit's dimension, if known."""
    arrays = [plain_array(batch.column(column)) for column in source_columns(name, batch.schema)]
    if pa.types.is_map(arrays[0].type):
        entries = arrays[0].cast(pa.list_(pa.struct([arrays[0].type.key_field, arrays[0].type.item_field])))
        offsets = np.r_[0, np.cumsum(_lengths(entries))]
        arrays = [pa.LargeListArray.from_arrays(offsets, part) for part in entries.flatten().flatten()]
    names = arrays[0].type.names if len(arrays) == 1 else ["indices", "values"]
    fields = dict(zip(names, arrays[0].flatten() if len(arrays) == 1 else arrays, strict=True))
    lengths, index_lengths = _lengths(fields["values"]), _lengths(fields["indices"])
    offsets, owner = np.r_[0, np.cumsum(lengths)], np.repeat(np.arange(len(batch)), lengths)
    # Spark marks a dense row with type 1, and gives it neither indices nor a size.
    dense = fields["type"].fill_null(0).to_numpy() == 1 if "type" in fields else np.zeros(len(batch), bool)
    listed = ~dense & (lengths == index_lengths)
    indices = np.arange(len(owner)) - offsets[owner]
    indices[listed[owner]] = fields["indices"].filter(listed).flatten().cast(pa.int64(), safe=False).fill_null(-1)
    values, exact, _ = to_floats(fields["values"].flatten())
    stated = fields["size"].fill_null(0).to_numpy().astype(np.int64) if "size" in fields else np.zeros_like(lengths)
    limits = np.minimum(np.where(stated > 0, stated, MAX_INDEX + 1), MAX_INDEX + 1 if size is None else size)
    problems = {
        row: f"it has {index_lengths[row]} indices and {lengths[row]} values."
        for row in np.flatnonzero(~listed & ~dense)
    }
    for entry in np.flatnonzero((indices < 0) | (indices >= limits[owner])):
        advice = " Set the dimension with sparse_size when fitting." if size is not None else ""
        problems.setdefault(
            owner[entry],
            f"the index {indices[entry]} is not below the dimension {limits[owner[entry]]:,} and from 0 up.{advice}",
        )
    for entry in np.flatnonzero(~np.isfinite(values)):
        problems.setdefault(
            owner[entry], f"the value at index {indices[entry]} is missing or beyond float32. Leave the entry out."
        )
    rows = SparseRows(offsets, indices, values, int(max(stated.max(initial=0), indices.max(initial=-1) + 1)))
    casts = [CastColumn(0, *(part[:, None] for part in exact))] if exact else []
    return SparseBatch(rows, casts), [BadValueError(int(row), name, problem) for row, problem in problems.items()]


@dataclass(eq=False)
class SparseStats(Summary):
    """The statistics of a sparse feature's stored values, and its largest size."""

    kind = "sparse"
    values: FeatureStats
    size: int
    cast_loss: CastLoss

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "SparseStats":
        cast_loss = cast(CastLoss, Summary.load(plain["cast_loss"])) if "cast_loss" in plain else CastLoss.of((), 1)
        return cls(FeatureStats.from_plain(plain["values"]), plain["size"], cast_loss)

    def merge(self, other: "SparseStats") -> "SparseStats":
        size = max(self.size, other.size)
        return SparseStats(self.values.merge(other.values), size, self.cast_loss.merge(other.cast_loss))

    def as_table(self, damage: Summary | None = None) -> Statistics:
        """The statistics of a table with a row for each entry, and its value as the one feature."""
        rows = RowCounts(max(int(self.values.count[0]), 1), np.zeros(0, np.int64))
        parts = {"rows": rows, "features_0": self.values, "cast": self.cast_loss}
        return Statistics(parts | ({"damage": damage} if damage else {}))


def sparse_stats(statistics: Statistics, index: int) -> SparseStats:
    """The part of a table's statistics that describes its sparse feature number `index`."""
    return cast(SparseStats, statistics.parts[f"sparse_{index}"])


class SparseCollector:
    """Collects `SparseStats` batch by batch."""

    def __init__(self) -> None:
        self._values, self._size, self._cast_loss = FeatureCollector(0, 1), 0, CastLoss.of((), 1)

    def add(self, batch: SparseBatch) -> None:
        """Add a batch's entries."""
        self._values.add(batch.entries.values[:, None])
        self._size = max(self._size, batch.entries.size)
        self._cast_loss = self._cast_loss.merge(CastLoss.of(batch.casts, 1))

    def result(self) -> SparseStats:
        """The statistics of all entries added."""
        return SparseStats(self._values.result(), self._size, self._cast_loss)


class SparseMeter:
    """Measures what packing costs a sparse feature's values."""

    def __init__(self, feature: "SparseFit") -> None:
        self._codec, self._meter = feature.codec, DamageMeter(_VALUES, feature.codec)

    def add(self, batch: SparseBatch) -> None:
        """Encode a batch's values and add their error."""
        values = batch.entries.values[:, None]
        self._meter.add(values, self._codec.encode(values), casts=batch.casts)

    def result(self) -> Damage:
        """The error over all values added."""
        return self._meter.result()


def dense_fit_options(options: FitOptions, sparse: Sequence[str]) -> FitOptions:
    """A table's options without what they say of its `sparse` features."""
    return options.model_copy(update={"log_scale": [name for name in options.log_scale if name not in sparse]})


def sparse_bits(table_bits: int | None) -> int:
    """The width of sparse values in a table with these `bits`."""
    return table_bits if table_bits and table_bits in (1, 2, 4) else 8


def _value_options(name: str, options: FitOptions) -> tuple[int, FitOptions]:
    """The width and the fit options of a sparse feature's values, from those of its table."""
    bits = sparse_bits(options.bits)
    if options.goal == "model":
        return bits, FitOptions(goal="model", columns={"values": ColumnOptions(bits=bits)})
    return bits, FitOptions(bits=bits, log_scale=["values"] if name in options.log_scale else [])


@dataclass(eq=False)
class SparseFit(Plain):
    """A shard has the columns `<name>.indices` and `<name>.codes`: each row's codes, first in the highest bits."""

    name: str
    size: int
    bits: int
    codec: Codec
    """For a single column, whose one byte has the code in its highest `bits`."""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "SparseFit":
        return cls(**{**plain, "codec": Codec.from_plain(plain["codec"])})

    @classmethod
    def fitted(cls, name: str, stats: SparseStats, options: FitOptions, size: int | None = None) -> "SparseFit":
        """Fit one set of levels to all stored values, under a table's options. `size` defaults to the largest seen."""
        bits, options = _value_options(name, options)
        return cls(name, size or stats.size, bits, fit_statistics(stats.as_table(), _VALUES, options))

    def profile(self, stats: SparseStats, options: FitOptions) -> Profile:
        """The profile of the values that this was `fitted` on."""
        return Profile.of(self.codec, _VALUES, _value_options(self.name, options)[1], stats.as_table())

    @staticmethod
    def fields(name: str) -> list[pa.Field]:
        """The two shard columns of the sparse feature `name`: its indices and its codes."""
        return [pa.field(f"{name}.indices", pa.list_(pa.int32())), pa.field(f"{name}.codes", pa.binary())]

    def _places(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each row's bytes start, and each entry's byte and its distance from that byte's top."""
        lengths = np.diff(offsets)
        starts = np.r_[0, np.cumsum((lengths * self.bits + 7) // 8)]
        bit = np.repeat(8 * starts[:-1] - self.bits * offsets[:-1], lengths) + self.bits * np.arange(offsets[-1])
        return starts, bit >> 3, (bit & 7).astype(np.uint8)

    def encode(self, rows: SparseRows) -> list[pa.Array]:
        """The two shard columns."""
        starts, byte, shift = self._places(rows.offsets)
        codes = self.codec.encode(rows.values[:, None])[:, 0]
        data = np.bincount(byte, codes >> shift, minlength=starts[-1]).astype(np.uint8)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
        return [
            pa.ListArray.from_arrays(pa.array(rows.offsets, pa.int32()), pa.array(rows.indices, pa.int32())),
            pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers).cast(pa.binary()),
        ]

    def decode(self, columns: pa.RecordBatch | pa.Table) -> SparseRows:
        """From rows of a shard that include the two columns."""
        indices, codes = (plain_array(columns.column(field.name)) for field in self.fields(self.name))
        offsets = np.r_[0, np.cumsum(_lengths(indices))]
        starts, byte, shift = self._places(offsets)
        codes = codes.cast(pa.large_binary())
        bounds = np.frombuffer(codes.buffers()[1], np.int64, len(codes) + 1, 8 * codes.offset)
        if not np.array_equal(bounds - bounds[0], starts):
            raise BadValueError(int((bounds - bounds[0] != starts).argmax()) - 1, self.name, "the codes are damaged.")
        data = np.frombuffer(codes.buffers()[2] or b"", np.uint8)[bounds[0] :]
        values = self.codec.decode((data[byte] << shift)[:, None])[:, 0]
        return SparseRows(offsets, indices.flatten().to_numpy().astype(np.int64), values, self.size)
