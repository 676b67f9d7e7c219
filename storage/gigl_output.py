"""What GiGL needs, beside the records, to load a table that featpack packed."""

import json
from typing import Any

from .fit import Fit
from .manifest import Table

SCHEMA_FILE = "schema.pbtxt"
ENTRY_FILE = "preprocessed_metadata_entry.json"


def packed_column(edges: bool) -> str:
    """The key under which GiGL's loader looks for the packed row."""
    return "edge_packed_features" if edges else "node_packed_features"


def companions(fit: Fit, entry: Table, folder: str) -> dict[str, str]:
    """The text of each file that lies in `folder` with the table's shards, by name."""
    return {
        SCHEMA_FILE: _logical_schema(fit, entry),
        ENTRY_FILE: json.dumps(_preprocessed_metadata(fit, entry, folder), indent=1) + "\n",
    }


def _logical_schema(fit: Fit, entry: Table) -> str:
    """The columns as they were before packing. GiGL's loader adds the packed key itself."""
    from google.protobuf import text_format
    from tensorflow_metadata.proto.v0 import schema_pb2

    from .tfrecord import BYTES, FLOAT, INT, stored_kind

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


def _preprocessed_metadata(fit: Fit, entry: Table, folder: str) -> dict[str, Any]:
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
