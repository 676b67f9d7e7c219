"""The `lookups` option: rows of other stores, fetched by the ids in a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...storage import Fit
from ...storage.access.id_keys import as_ids, is_string
from ...storage.access.rowstore import Duplicates
from ...storage.base.columns import is_vector, item_type, plain_array
from ...storage.categories.values import VALUE_TYPES, as_kind, kind_of
from ...storage.errors import UnknownIdError
from ..store import FeatureStore, Missing
from ..tensors import whole_number
from .categories import ColumnValues

LookupSpec = tuple[FeatureStore, str] | tuple[FeatureStore, str, Mapping[str, Any]]


@dataclass
class LookupOptions:
    """The third item of a lookup. `PackedDataset` describes them."""

    packed: bool
    missing: Missing = "error"
    duplicates: Duplicates = "error"
    padding_id: Any = None
    ragged: bool = False
    length: int | None = None
    keep: Literal["first", "last"] = "first"
    columns: Any = ()


class Lookup:
    """One entry of `lookups`. Making it builds the store's id index, so that workers find that ready.

    `schema` is that of the shards. Without `has_codes` it is a request's, where a categorical column has its values.

    Attributes:
        column: The column of ids.
        stored: The shards' column that holds them, or their codes if it is categorical.
        keys: The entries that it adds to a batch.
    """

    def __init__(
        self, name: str, spec: LookupSpec, schema: pa.Schema, fit: Fit, packed: bool, *, has_codes: bool = True
    ) -> None:
        self._name = name
        self._store, self.column, self._options = lookup_parts(name, spec, packed)
        try:
            self._check_column(schema, fit, has_codes)
            self._check_options()
            self._prepare()
        except ConfigError as error:
            raise ConfigError(f"the lookup {name!r}: {error}") from None
        options = self._options
        self._has_mask = self._is_list or options.missing != "error" or options.padding_id is not None
        suffixes = [*options.columns, *["mask"] * self._has_mask, *["offsets"] * options.ragged]
        self.keys = [name, *(f"{name}_{suffix}" for suffix in suffixes)]

    def _check_column(self, schema: pa.Schema, fit: Fit, has_codes: bool) -> None:
        if self.column not in schema.names:
            raise ConfigError(
                f"there is no pass-through column {self.column!r}.{did_you_mean(self.column, schema.names)} "
                f"There are {listing(schema.names)}."
            )
        self._values, rows = ColumnValues(self.column, schema, fit if has_codes else None), self._store._rows
        self.stored, kind = self._values.stored, self._values.type
        item, stored = item_type(kind), rows.schema.field(rows.id_column).type
        # A categorical column of a CSV file is text, even if the same ids are integers as another table's `--id`.
        self._parsed_as = None
        if self.column in fit.vocabularies and is_string(item) and pa.types.is_integer(stored):
            self._parsed_as = kind_of(stored)
            item = VALUE_TYPES[self._parsed_as or "integer"]
        is_number = pa.types.is_integer(item) or item == pa.float64()  # pandas stores integers with a null as floats.
        if not (is_string(item) if is_string(stored) else is_number):
            raise ConfigError(f"the store's ids are {stored}, and the column {self.column!r} holds {kind}.")
        self._is_list, self._item_type = is_vector(kind), item

    def _check_options(self) -> None:
        options = self._options
        if options.length is not None:
            options.length = whole_number("length", options.length, 1)
        if options.keep not in ("first", "last"):
            raise ConfigError(f"keep must be 'first' or 'last', not {options.keep!r}")
        if not self._is_list and (options.ragged or options.length):
            raise ConfigError(f"ragged and length are for lists of ids, and {self.column!r} holds one id in each row.")
        if options.packed and options.missing not in ("error", "zeros"):
            raise ConfigError(
                f"packed rows cannot hold missing={options.missing!r}. Use 'zeros' and apply the mask after decoding, "
                "or add 'packed': False."
            )

    def _prepare(self) -> None:
        """Try each option on the store, so that a wrong one fails now and not in a worker."""
        store, options = self._store, self._options
        no_ids = [] if options.missing == "error" else [None]
        missing_rows = store.lookup(no_ids, missing=options.missing, duplicates=options.duplicates)
        self._missing_row = missing_rows if no_ids and not options.packed else None
        for column in options.columns:
            if not isinstance(store.batch_column(str(column), []), torch.Tensor):
                raise ConfigError(f"the store's column {column!r} does not fit a tensor, so it cannot be joined.")
        self._padding = None
        if options.padding_id is not None:
            padding, shape = as_ids(options.padding_id)
            try:
                self._padding = plain_array(padding).cast(self._item_type)
            except pa.ArrowException:
                shape = (0,)
            if shape or is_string(padding.type) != is_string(self._item_type):
                raise ConfigError(
                    f"padding_id must be one id of the type {self._item_type}, not {options.padding_id!r}"
                )

    def __call__(self, column: pa.ChunkedArray) -> dict[str, torch.Tensor]:
        """The batch's entries for its values of `stored`."""
        options, column = self._options, self._values.exact(column, f"the lookup {self._name!r}")
        ids, lengths = self._flatten(column) if self._is_list else (column, None)
        if self._parsed_as:
            ids, _ = as_kind(plain_array(ids), self.column, self._parsed_as)  # Other text is no id, and becomes null.
        rows, is_padding = self._find(ids)
        offsets = []
        if lengths is not None and options.ragged:
            bounds = np.concatenate([[0], np.cumsum(lengths)])
            offsets.append(torch.from_numpy(np.concatenate([[0], np.cumsum(~is_padding)])[bounds]))
            rows, is_padding = rows[~is_padding], is_padding[~is_padding]
        elif lengths is not None:
            is_filled = np.arange(options.length or lengths.max(initial=0)) < lengths[:, None]
            rows, is_padding = _padded(rows, is_filled, -1), _padded(is_padding, is_filled, True)
        is_found = rows >= 0
        values = _read_found(self._store.packed if options.packed else self._store.__getitem__, rows)
        if self._missing_row is not None and (is_unknown := ~is_found & ~is_padding).any():
            values[torch.from_numpy(is_unknown)] = self._missing_row
        columns = [_read_found(partial(self._store.batch_column, name), rows) for name in options.columns]
        mask = [torch.from_numpy(is_found)] * self._has_mask
        return dict(zip(self.keys, [values, *columns, *mask, *offsets], strict=True))

    def _flatten(self, column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
        """The lists' ids end to end, and how many each has, both cut to `length`. A null list is empty."""
        lists, limit = plain_array(column), self._options.length
        ids, lengths = lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
        if limit is None or lengths.max(initial=0) <= limit:
            return ids, lengths
        kept = np.minimum(lengths, limit)
        dropped = np.cumsum(lengths - kept)
        dropped_before = dropped if self._options.keep == "last" else dropped - (lengths - kept)
        return as_ids(ids)[0].take(np.arange(kept.sum()) + np.repeat(dropped_before, kept)), kept

    def _find(self, ids: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's row, or -1, and whether it is the padding id."""
        store, options = self._store._rows, self._options
        rows = store.rows_of(ids, duplicates=options.duplicates, allow_unknown=True)
        is_padding = np.zeros(len(rows), bool)
        if self._padding is not None:
            is_padding = np.asarray(pc.equal(plain_array(ids), self._padding[0]).fill_null(False))
            rows[is_padding] = -1
        if options.missing == "error" and (is_unknown := (rows < 0) & ~is_padding).any():
            unknown = dict.fromkeys(value for value, flag in zip(ids.to_pylist(), is_unknown, strict=True) if flag)
            raise UnknownIdError(
                f"the lookup {self._name!r}: no row of {store.table.output.folder} has {store.id_column} "
                f"{listing(map(repr, unknown), 5)}, from the column {self.column!r}. To allow unknown and null ids, "
                f"pass (store, {self.column!r}, {{'missing': 'zeros'}}), or name a 'padding_id' there."
            )
        return rows, is_padding


def add_keys(keys: set[str], lookup: Lookup) -> None:
    """Add a lookup's entries to those of a batch. Raises `ConfigError` if one is taken."""
    for key in lookup.keys:
        if key in keys:
            raise ConfigError(
                f"a batch would have two entries {key!r}. Rename the lookup, or leave a column out with columns=."
            )
        keys.add(key)


def checked_lookups(lookups: Any) -> dict[str, LookupSpec]:
    """The option `lookups` as a dict. Raises `ConfigError` if it is neither that nor None."""
    if not isinstance(lookups, Mapping | None):
        raise ConfigError(f"lookups must be a dict such as {{'user': (store, 'user_id')}}, not {lookups!r}")
    return dict(lookups or {})


def lookup_parts(name: str, spec: Any, packed: bool) -> tuple[FeatureStore, str, LookupOptions]:
    """A lookup's store, column and options. Raises `ConfigError` if it has another form."""
    try:
        return _parse(spec, packed)
    except ConfigError as error:
        raise ConfigError(f"the lookup {name!r}: {error}") from None


def _parse(spec: Any, packed: bool) -> tuple[FeatureStore, str, LookupOptions]:
    match spec:
        case (FeatureStore() as store, str() as column):
            return store, column, LookupOptions(packed)
        case (FeatureStore() as store, str() as column, Mapping() as given):
            known = [field.name for field in fields(LookupOptions)]
            for key in given.keys() - known:
                hint = did_you_mean(str(key), known)
                raise ConfigError(f"there is no option {key!r}.{hint} There are {listing(known)}.")
            options = LookupOptions(**{"packed": packed, **given})
            options.columns = list(options.columns) if isinstance(options.columns, list | tuple) else [options.columns]
            options.ragged = bool(options.ragged)
            return store, column, options
    raise ConfigError(f"it must be (FeatureStore, column) or (FeatureStore, column, dict of options), not {spec!r}")


def _padded(values: np.ndarray, is_filled: np.ndarray, filler: int) -> np.ndarray:
    padded = np.full(is_filled.shape, filler, values.dtype)
    padded[is_filled] = values
    return padded


def _read_found(read: Callable[[np.ndarray], Any], rows: np.ndarray) -> torch.Tensor:
    """`read` of each of `rows`, in their shape, with zeros for -1."""
    flat = rows.reshape(-1)
    absent = np.flatnonzero(flat < 0)
    values: torch.Tensor
    if len(absent) == len(flat):
        empty = read(flat[:0])
        values = empty.new_zeros((len(flat), *empty.shape[1:]))
    elif len(absent):
        values = read(np.where(flat < 0, flat.max(), flat))  # Cheaper than spreading the others out afterwards.
        as_bytes = values.view(len(flat), values[0].numel()).view(torch.uint8)  # torch cannot fill every type.
        as_bytes.index_fill_(0, torch.from_numpy(absent).to(values.device), 0)
    else:
        values = read(flat)
    return values.view(*rows.shape, *values.shape[1:])
