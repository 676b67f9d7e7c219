"""What a batch holds beside the features: pass-through and categorical columns, sparse features and lookups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...storage import Fit, RowStore
from ...storage.access.shapes import Shapes, passed_through
from ...storage.base.columns import is_vector
from ...storage.categories.column import original_name
from ...storage.categories.vocabulary import code_array
from ...storage.output.folder import OutputTable
from ...storage.table.sparse import SparseFit
from ..batches import SparseFeature
from ..tensors import column_array, column_values
from .lookups import Lookup, LookupSpec, add_keys, checked_lookups

Batch = dict[str, Any]


@dataclass
class BatchColumns:
    """Reads the entries of batches other than `"x"`.

    Attributes:
        names: The pass-through columns to yield.
        shapes: Those of them that are tensors.
        categorical: The categorical columns to yield.
    """

    names: list[str]
    sparse: list[SparseFit]
    dtype: torch.dtype
    shapes: Shapes = field(default_factory=dict)
    lookups: list[Lookup] = field(default_factory=list)
    categorical: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        table: OutputTable,
        fit: Fit,
        columns: Sequence[str] | None,
        lookups: Mapping[str, LookupSpec] | None,
        dtype: torch.dtype,
        packed: bool,
        has_x: bool,
    ) -> Self:
        """Check the options of `PackedDataset`. This reads none of the table's shards, and leaves `shapes` empty."""
        sparse, plain = {feature.name: feature for feature in fit.sparse}, passed_through(table, fit)
        known = [*plain, *sparse]
        columns = [columns] if isinstance(columns, str) else columns
        copies = set(map(original_name, fit.vocabularies))
        selected = [name for name in known if name not in copies] if columns is None else list(dict.fromkeys(columns))
        for name in set(selected) - set(known):
            raise ConfigError(f"there is no column {name!r}.{did_you_mean(name, known)} There are {listing(known)}.")
        if "x" in selected and has_x:
            raise ConfigError("the column 'x' has the name that batches give the features. Leave it out with columns=.")
        schema = pa.schema([field for field in table.entry.shard_schema if field.name in plain])
        joins = [Lookup(name, spec, schema, fit, packed) for name, spec in checked_lookups(lookups).items()]
        keys = {*selected, *["x"] * has_x}
        for lookup in joins:
            add_keys(keys, lookup)
        categorical = [name for name in selected if name in fit.vocabularies]
        names = [name for name in selected if name not in sparse and name not in categorical]
        return cls(names, [sparse[name] for name in selected if name in sparse], dtype, {}, joins, categorical)

    @property
    def stored(self) -> list[str]:
        """The shards' columns that it reads."""
        sparse = [field.name for feature in self.sparse for field in feature.fields(feature.name)]
        return list(
            dict.fromkeys([*self.names, *self.categorical, *sparse, *(lookup.stored for lookup in self.lookups)])
        )

    def batches(self, store: RowStore, rows: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Fetch the columns of all `rows` at once, and yield them `batch_size` at a time."""
        stored = self.stored
        fetched = store.take(stored, rows) if stored else pa.table({})
        arrays = {name: column_array(fetched[name], shape) for name, shape in self.shapes.items()}
        arrays |= {name: code_array(fetched[name]) for name in self.categorical if not is_vector(fetched[name].type)}
        others = fetched.drop_columns(list(arrays))
        ids = [fetched[lookup.stored] for lookup in self.lookups]
        del fetched
        for start in range(0, len(rows), batch_size):
            # A view would keep the whole fetch alive, and a worker would send all of it to the main process.
            batch: Batch = {
                name: torch.from_numpy(array[start : start + batch_size].copy()) for name, array in arrays.items()
            }
            if others.num_columns:
                batch |= self._irregular_columns(others.slice(start, batch_size))
            for lookup, column in zip(self.lookups, ids, strict=True):
                batch |= lookup(column.slice(start, batch_size))
            yield batch

    def _irregular_columns(self, rows: pa.Table) -> Batch:
        """The columns that are returned as Python lists, the lists of categories, and the sparse features."""
        batch: Batch = {name: column_values(rows[name], None) for name in self.names if name not in self.shapes}
        for name in filter(rows.column_names.__contains__, self.categorical):
            batch[name] = torch.from_numpy(code_array(rows[name]))
        for feature in self.sparse:
            batch[feature.name] = SparseFeature.from_rows(feature.decode(rows)).to(self.dtype)
        return batch
