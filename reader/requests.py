"""Serving requests as the batches that a model was trained on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from ..quantization.errors import ConfigError, DataError, listing
from ..quantization.inputs import ModelInputs
from ..storage import Fit
from ..storage.base.columns import is_vector, item_type
from ..storage.table.requests import request_ids
from .loading.lookups import Lookup, LookupSpec, add_keys, checked_lookups, lookup_parts

Batch = dict[str, torch.Tensor]


class _IdColumn(NamedTuple):
    name: str
    is_list: bool
    """Whether it is known to hold lists. If not, the request tells."""
    store_type: pa.DataType


class RequestEncoder:
    """Turns raw rows into the tensors that a `PackedDataset` of their table gives: `x`, codes and lookups.

    It needs the table's fit, and none of its rows. Pass-through columns and sparse features are left out.

    Args:
        fit: The table's fit, from `load_fit`.
        lookups: As for `PackedDataset`.
        inputs: A result of `fit.inputs`, to decode `x` with. Without it, `x` and the lookups stay packed, as under a
            dataset's `packed=True`.

    Raises:
        ConfigError: A lookup is invalid.
    """

    def __init__(
        self, fit: Fit, lookups: Mapping[str, LookupSpec] | None = None, *, inputs: ModelInputs | None = None
    ) -> None:
        if inputs is not None and inputs.codec.fit_id != fit.codec.fit_id:
            raise ConfigError("`inputs` decode the rows of another fit. Get them from this one's `inputs`.")
        self._fit, self._inputs, self._specs = fit, inputs, checked_lookups(lookups)
        self._lookups: dict[tuple[str, pa.DataType], Lookup] = {}
        self._id_columns: dict[str, _IdColumn] = {}
        keys = {*fit.vocabularies, *["x"] * bool(fit.layout.width)}
        for name, spec in self._specs.items():
            store, column, options = lookup_parts(name, spec, inputs is None)
            vocabulary, kind = fit.vocabularies.get(column), store._rows.schema.field(store._rows.id_column).type
            holds_lists = vocabulary.column.is_list if vocabulary else column in fit.list_columns
            is_list = bool(options.ragged or options.length or holds_lists)
            self._id_columns[name] = _IdColumn(column, is_list, kind)
            add_keys(keys, self._lookup(name, pa.list_(kind) if is_list else kind))  # This builds the id index too.

    def _lookup(self, name: str, kind: pa.DataType) -> Lookup:
        if (name, kind) not in self._lookups:
            schema = pa.schema({self._id_columns[name].name: kind})
            self._lookups[name, kind] = Lookup(
                name, self._specs[name], schema, self._fit, self._inputs is None, has_codes=False
            )
        return self._lookups[name, kind]

    def __call__(self, request: Any) -> Batch:
        """Encode some rows.

        Args:
            request: One row as a dict, a list of those, a dict of columns, a data frame or an Arrow table.

        Returns:
            A CPU tensor by name, with a row for each of the request's.

        Raises:
            DataError: A column is absent, or has an unusable value.
            UnknownIdError: A lookup's store lacks an id, and its `missing` is "error".
        """
        batch, rows = Batch(), dict[str, int]()
        if self._fit.layout.width and (self._inputs is None or self._inputs.width):
            packed = self._fit.encode(request)
            batch["x"] = torch.from_numpy(packed if self._inputs is None else self._inputs.decode(packed))
        batch |= {name: torch.from_numpy(codes) for name, codes in self._fit.codes(request).items()}
        rows |= {name: len(values) for name, values in batch.items()}
        for name, (column, is_list, kind) in self._id_columns.items():
            ids = request_ids(request, column, is_list)
            if pa.types.is_null(item_type(ids.type)):  # Nulls and empty lists do not show their type.
                ids = ids.cast(pa.list_(kind) if is_list or is_vector(ids.type) else kind)
            rows[column] = len(ids)
            batch |= self._lookup(name, ids.type)(pa.chunked_array([ids]))
        if len(set(rows.values())) > 1:
            counts = listing(f"{name!r} has {count}" for name, count in rows.items())
            raise DataError(f"the columns differ in their number of rows: {counts}.")
        return batch
