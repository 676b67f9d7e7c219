"""A packed table's rows as Arrow batches of floats, under the names that its columns had in the input."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ...quantization.base.layout import Column
from ...quantization.errors import ConfigError, did_you_mean, listing
from ...quantization.inputs.model_inputs import column_shape
from ..base.batches import packed_matrix, record_batch
from ..output.folder import OutputTable
from ..output.gigl import has_gigl_layout
from ..table.fit import Fit
from ..table.packing import batch_rows
from .shapes import passed_through

_SPARSE_TYPE = pa.struct({"indices": pa.large_list(pa.int64()), "values": pa.large_list(pa.float32())})


def kept_columns(table: OutputTable, fit: Fit) -> list[str]:
    """The input columns that the shards hold unchanged or as codes. GiGL's layout has its raw features there too."""
    names = passed_through(table, fit)
    if not has_gigl_layout(fit.codec.scheme, table.entry.format):
        return names
    is_raw = fit.layout.select("--raw", fit.fit_options.raw)
    return [name for name in names if name not in fit.layout.spans or not is_raw[fit.layout.spans[name]].any()]


class RowDecoder:
    """Decodes the batches of a table's shards: the kept columns, then the dense features, then the sparse ones.

    A categorical column has its values, with null for an unknown one.
    A feature that was also kept appears twice, and the exact one is named `<name>.original`. `columns` selects from
    those names. A missing value is NaN, or null with `nulls`. Raises `ConfigError` for an unknown column.
    """

    def __init__(
        self, table: OutputTable, fit: Fit, columns: Sequence[str] | None = None, *, nulls: bool = False
    ) -> None:
        self._fit, self._packed_column, self._nulls = fit, table.entry.packed_column, nulls
        self._dense = {column.name: column for column in fit.layout.columns}
        self._sparse = {feature.name: feature for feature in fit.sparse}
        self.kept = _names_beside(kept_columns(table, fit), [*self._dense, *self._sparse])
        """The shard column behind each kept column."""
        stored = table.entry.shard_schema
        types = {name: stored.field(original).type for name, original in self.kept.items()}
        for name, vocabulary in fit.vocabularies.items():
            types[name] = pa.list_(vocabulary.value_type) if vocabulary.column.is_list else vocabulary.value_type
        types |= {name: _dense_type(column) for name, column in self._dense.items()}
        types |= dict.fromkeys(self._sparse, _SPARSE_TYPE)
        for name in (name for name in columns or () if name not in types):
            raise ConfigError(f"there is no column {name!r}.{did_you_mean(name, types)} There are {listing(types)}.")
        self.schema = pa.schema([(name, types[name]) for name in (types if columns is None else columns)])
        self._names = self.schema.names
        self._has_dense = any(name in self._dense for name in self._names)

    @property
    def stored_columns(self) -> list[str]:
        """The shard columns that `decode` needs."""
        needed = [self._packed_column] if self._has_dense else []
        for name in self._names:
            if name in self._sparse:
                needed += [field.name for field in self._sparse[name].fields(name)]
            elif name in self.kept:
                needed.append(self.kept[name])
        return list(dict.fromkeys(needed))

    def decode(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The same rows with the columns of `schema`, in batches of at most 64 MiB of dense features."""
        step = batch_rows(self._fit.layout.width)
        for batch in batches:
            for start in range(0, len(batch), step):
                yield self._decoded(batch.slice(start, step))

    def _decoded(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        x = self._fit.codec.decode(packed_matrix(batch, self._packed_column)) if self._has_dense else np.zeros((0, 0))
        arrays = []
        for name in self._names:
            if name in self._dense:
                arrays.append(_dense_array(x[:, self._fit.layout.spans[name]], self._dense[name], self._nulls))
            elif name in self._sparse:
                rows = self._sparse[name].decode(batch)
                lists = [pa.LargeListArray.from_arrays(rows.offsets, part) for part in (rows.indices, rows.values)]
                arrays.append(pa.StructArray.from_arrays(lists, fields=list(_SPARSE_TYPE)))
            elif name in self._fit.vocabularies:
                arrays.append(self._fit.vocabularies[name].decode(batch.column(name)))
            else:
                arrays.append(batch.column(self.kept[name]))
        return record_batch(arrays, self.schema, len(batch))


def _names_beside(kept: list[str], features: list[str]) -> dict[str, str]:
    """Each kept column by a name that no feature has."""
    taken, is_feature, renamed = {*kept, *features}, set(features).__contains__, {}
    for name in kept:
        new = name
        while is_feature(name) and new in taken:
            new += ".original"
        taken.add(new)
        renamed[new] = name
    return renamed


def _dense_type(column: Column) -> pa.DataType:
    kind = pa.float32()
    for size in reversed(column_shape(column)):
        kind = pa.list_(kind, size)
    return kind


def _dense_array(x: np.ndarray, column: Column, nulls: bool) -> pa.Array:
    """From float32 `[rows, column.width]`. With `nulls`, a vector whose values are all missing is itself null."""
    x = np.ascontiguousarray(x)
    missing = np.isnan(x) if nulls else None
    if missing is not None and not missing.any():
        missing = None
    values = pa.array(x.reshape(-1), mask=None if missing is None else missing.reshape(-1))
    if not column.vector:
        return values
    mask = None if missing is None else pa.array(missing.all(axis=1))
    first, *inner = column_shape(column)
    for size in reversed(inner):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return pa.FixedSizeListArray.from_arrays(values, first, mask=mask)
