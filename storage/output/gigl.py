"""GiGL's layout of a table: the columns of its records, the files beside them, and what its loader refuses.

A record holds the codes under GiGL's key, and each raw feature as a column of floats. featpack's packed row ends with
those floats, so `read_shard` joins them again.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError, listing
from ..base.batches import packed_array, packed_matrix, record_batch
from ..base.columns import is_bytes, is_text, is_vector, item_type, plain_array, plain_type
from ..table.fit import Fit
from ..table.packing import ShardColumns
from ..table.roles import TableSpec
from .manifest import TableEntry
from .shards import ShardFormat

Sample = Callable[[pa.Field], Iterable[pa.Array]]

SCHEMA_FILE = "schema.pbtxt"
ENTRY_FILE = "preprocessed_metadata_entry.json"
_METADATA_KEY = b"featpack.gigl"


def has_gigl_layout(scheme: str, shard_format: str) -> bool:
    """Whether a table under this scheme and shard format is laid out for GiGL's loader."""
    return scheme == "gigl" and shard_format.startswith("tfrecord")


def shard_columns(spec: TableSpec, fit: Fit, shard_format: str) -> ShardColumns:
    """The columns of a table's shards, in GiGL's layout where that applies."""
    return GiglColumns(spec, fit) if has_gigl_layout(fit.codec.scheme, shard_format) else ShardColumns(spec, fit)


class GiglColumns(ShardColumns):
    """Shard columns in GiGL's layout. Raises `ConfigError` if the layout cannot express the table."""

    def __init__(self, spec: TableSpec, fit: Fit) -> None:
        key = "edge_packed_features" if spec.edges else "node_packed_features"
        is_raw = fit.layout.select("--raw", fit.fit_options.raw)
        self._raw = [column for column in fit.layout.columns if is_raw[fit.layout.spans[column.name]].any()]
        self._code_bytes = fit.codec.bytes_per_row - 4 * int(is_raw.sum())
        whole_columns = is_raw.sum() == sum(column.width for column in self._raw)
        if not whole_columns or {key, *(column.name for column in self._raw)} & set(spec.passed):
            raise ConfigError(
                f"in GiGL's layout --raw takes whole columns that are not also kept, and no column may be named {key}."
            )
        super().__init__(spec, fit, key)
        self.written_schema = _record_schema(self.schema, key, self._code_bytes)

    def _dense_fields(self) -> list[pa.Field]:
        raw = [pa.field(c.name, pa.list_(pa.float32(), c.width) if c.vector else pa.float32()) for c in self._raw]
        layout = json.dumps({"code_bytes": self._code_bytes, "raw_columns": [column.name for column in self._raw]})
        return [*raw, *(field.with_metadata({_METADATA_KEY: layout}) for field in super()._dense_fields())]

    def _dense_arrays(self, packed: np.ndarray) -> list[pa.Array]:
        arrays, start = [], self._code_bytes
        for column in self._raw:
            values = pa.array(packed[:, start : start + 4 * column.width].copy().view("<f4").reshape(-1))
            arrays.append(pa.FixedSizeListArray.from_arrays(values, column.width) if column.vector else values)
            start += 4 * column.width
        return [*arrays, *super()._dense_arrays(np.ascontiguousarray(packed[:, : self._code_bytes]))]


def _record_schema(schema: pa.Schema, packed_column: str, code_bytes: int) -> pa.Schema:
    fields = [field for field in schema if field.name != packed_column]
    return pa.schema([*fields, pa.field(packed_column, pa.binary(code_bytes))] if code_bytes else fields)


def read_shard(
    kind: ShardFormat, file: pa.NativeFile, entry: TableEntry, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """As `kind.read` with the table's schema, but with whole packed rows even from records in GiGL's layout."""
    schema, key = entry.shard_schema, entry.packed_column
    metadata = schema.field(key).metadata if key in schema.names else None
    layout = json.loads((metadata or {}).get(_METADATA_KEY, "{}"))
    if not (layout.get("raw_columns") and has_gigl_layout("gigl", kind.name)):  # A cached copy has whole rows.
        yield from kind.read(file, schema, columns)
        return
    stored = _record_schema(schema, key, layout["code_bytes"])
    needed = {*columns, *(layout["raw_columns"] if key in columns else ())}
    wanted = pa.schema([schema.field(name) for name in columns])
    for batch in kind.read(file, stored, [name for name in stored.names if name in needed]):
        arrays = [_whole_rows(batch, key, layout["raw_columns"]) if name == key else batch[name] for name in columns]
        yield record_batch(arrays, wanted, len(batch))


def _whole_rows(batch: pa.RecordBatch, packed_column: str, raw_columns: list[str]) -> pa.Array:
    parts = [packed_matrix(batch, packed_column)]
    for column in (plain_array(batch.column(name)) for name in raw_columns):
        values = (column.flatten() if is_vector(column.type) else column).to_numpy(zero_copy_only=False)
        parts.append(values.reshape(len(batch), -1).view(np.uint8))
    return packed_array(np.concatenate(parts, axis=1))


def companions(fit: Fit, entry: TableEntry, folder: str) -> dict[str, str]:
    """The text of each file that lies in `folder` with the table's shards, by name."""
    return {
        SCHEMA_FILE: _logical_schema(fit, entry),
        ENTRY_FILE: json.dumps(_preprocessed_metadata(fit, entry, folder), indent=1) + "\n",
    }


def _logical_schema(fit: Fit, entry: TableEntry) -> str:
    """The columns as they were before packing. GiGL's loader adds the packed key itself."""
    from google.protobuf import text_format
    from tensorflow_metadata.proto.v0 import schema_pb2

    from ..tfrecord import BYTES, FLOAT, INT, stored_kind

    types = {BYTES: schema_pb2.BYTES, FLOAT: schema_pb2.FLOAT, INT: schema_pb2.INT}
    required = {entry.id, entry.label, *((entry.edges.src, entry.edges.dst) if entry.edges else ())}
    schema = schema_pb2.Schema()

    def add(name: str, kind: int, shape: list[int] | None) -> None:
        feature = schema.feature.add(name=name, type=types[kind])
        if shape is not None:
            feature.presence.min_fraction = 1.0
            feature.shape.SetInParent()
            for size in shape:
                feature.shape.dim.add(size=size)

    for column in fit.layout.columns:
        add(column.name, FLOAT, [column.width] * column.vector)
    for field in entry.shard_schema:
        if field.name != entry.packed_column and field.name not in fit.layout.spans:
            shape = [field.type.list_size] if hasattr(field.type, "list_size") else None
            fixed = shape if field.type.num_fields else []
            add(field.name, stored_kind(field.type) or BYTES, fixed if field.name in required else None)
    return text_format.MessageToString(schema)


def _preprocessed_metadata(fit: Fit, entry: TableEntry, folder: str) -> dict[str, Any]:
    """A `NodeMetadataOutput` or `EdgeMetadataOutput` of GiGL's `PreprocessedMetadata`, in protobuf's JSON form."""
    info: dict[str, Any] = {
        "feature_keys": list(fit.layout.spans),
        "label_keys": [entry.label] if entry.label else [],
        "tfrecord_uri_prefix": f"{folder}/",
        "schema_uri": f"{folder}/{SCHEMA_FILE}",
        "feature_dim": fit.layout.width,
    }
    if state := dict(fit.codec.params):
        single = state["bits"] == 1
        if single:
            del state["bits"]
        info["quantized_feature_metadata"] = {
            "packed_feature_key": entry.packed_column,
            "quantized_feature_indices": fit.codec.segments[0].columns.tolist(),
            "single_bit_state" if single else "multi_bit_state": state,
        }
    if entry.edges:
        return {"src_node_id_key": entry.edges.src, "dst_node_id_key": entry.edges.dst, "main_edge_info": info}
    return {"node_id_key": entry.id or "", **info}


def loader_warnings(spec: TableSpec, shard_format: str, sample: Sample) -> list[str]:
    """What would keep GiGL's loader from reading the table. None is an error, since featpack's readers are unaffected.

    `sample` gives a column's first values, so a missing one further on goes unnoticed.
    """
    warnings = []
    if shard_format == "tfrecord-zlib":
        warnings.append("will find no rows, since it skips .deflate files. Use --format tfrecord-gzip or tfrecord.")
    ids = {"--src": spec.edges.src, "--dst": spec.edges.dst} if spec.edges else {"--id": spec.id}
    for option, name in ids.items():
        if name is None:
            warnings.append("will fail on nodes with no id. Name a column of integers, numbered from 0, with --id.")
        elif problem := _id_problem(spec.input_schema.field(name), sample):
            warnings.append(f"will fail on {option} {name}, which {problem}. Give every row an integer, from 0 up.")
    is_coded = any(column.name == spec.label for column in spec.categorical)
    if spec.label and spec.edges:
        warnings.append(
            f"will fail on a label of edges. Leave out --label {spec.label}; the column stays in the records."
        )
    elif spec.label and not is_coded and (warning := _label_warning(spec.input_schema.field(spec.label), sample)):
        warnings.append(warning)
    if categorical := [column.name for column in spec.categorical if not column.is_label]:
        warnings.append(f"will leave out the categorical columns ({listing(categorical)}).")
    if spec.sparse:
        warnings.append(f"will leave out the sparse features ({listing(spec.sparse)}). Store them as dense vectors.")
    return [f"GiGL's loader {warning}" for warning in warnings]


def _id_problem(field: pa.Field, sample: Sample) -> str | None:
    if not pa.types.is_integer(kind := plain_type(field.type)):
        return f"holds {kind}"
    return "has missing values" if any(plain_array(values).null_count for values in sample(field)) else None


def _label_warning(field: pa.Field, sample: Sample) -> str | None:
    """GiGL parses a label as a required feature of fixed length, and casts it to float32."""
    kind, item, fails = plain_type(field.type), item_type(field.type), f"will fail on --label {field.name}, which"
    if is_text(item) or is_bytes(item):
        return f"{fails} holds {field.type}. Number the classes, or leave out --label."
    if is_vector(kind) and not pa.types.is_fixed_size_list(kind):
        return f"{fails} holds lists of no fixed length. Store it as a fixed-size list, or leave out --label."
    for values in map(plain_array, sample(field)):
        if values.null_count:
            return f"{fails} has missing values. Fill them with a number such as -1, or leave out --label."
        if pa.types.is_integer(item):
            numbers = plain_array(values.flatten() if is_vector(kind) else values).drop_null().to_numpy()
            if len(rounded := numbers[numbers.astype(np.float32).astype(np.float64) != numbers]):
                change = f"will round --label {field.name} to float32, which changes {rounded[0]}"
                return f"{change}. Number the classes from 0."
    return None
