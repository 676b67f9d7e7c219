"""Writers of input files that share no code with featpack's readers, and a way to read a whole input."""

import json
import shlex
import struct
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from featpack.quantization import ConfigError, DataError
from featpack.storage.sources import InputOptions, Roles, load_source, open_source

SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


@cache
def example_class(syntax="proto3"):
    """`tf.train.Example` in the protobuf runtime, from the fields that TensorFlow declares."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax=syntax)
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"Bytes": field.TYPE_BYTES, "Float": field.TYPE_FLOAT, "Int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(kinds.items(), 1):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
        feature.field.add(name=f"{name.lower()}_list", number=number, type_name=f".{name}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, type_name=".Features.FeatureEntry", label=field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def example(row):
    """A serialized Example. None is a key with no list set."""
    message = example_class()()
    for key, value in row.items():
        feature, values = message.features.feature[key], value if isinstance(value, list) else [value]
        if value is None:
            continue
        if not values or isinstance(values[0], float):
            feature.float_list.value.extend(values)
        elif isinstance(values[0], int):
            feature.int64_list.value.extend(values)
        else:
            feature.bytes_list.value.extend(v.encode() if isinstance(v, str) else v for v in values)
    return message.SerializeToString()


def parsed(payload):
    """What protobuf makes of an Example: each key's list, or None."""
    features = example_class().FromString(payload).features.feature
    kinds = {key: feature.WhichOneof("kind") for key, feature in features.items()}
    return {key: kind and list(getattr(features[key], kind).value) for key, kind in kinds.items()}


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def tfrecord(rows):
    return b"".join(frame(example(row)) for row in rows)


def payloads(content):
    at = 0
    while at < len(content):
        (length,) = struct.unpack_from("<Q", content, at)
        payload = content[at + 12 : at + 12 + length]
        assert content[at : at + length + 16] == frame(payload)
        yield payload
        at += length + 16


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


class Read(NamedTuple):
    table: pa.Table
    problems: list[str]
    notes: list[str]
    pieces: int
    empty_rows: int
    unread_vectors: dict[str, str]

    @property
    def columns(self):
        return self.table.to_pydict()

    def matrix(self, name="x"):
        return np.array(self.table[name].to_pylist())


def through_a_plan(source, pieces):
    """The source and its pieces as a worker gets them."""
    loaded = load_source(source.kind, json.loads(json.dumps(source.to_plain())), source.options)
    by_path = {fragment.path: fragment for fragment in loaded.fragments}
    return loaded, [replace(piece, fragment=by_path[piece.fragment.path]) for piece in pieces]


def read(paths, *, parts=1, batch_rows=50, only=None, **given):
    """Every row of an input, with each piece cut into `parts`. Keywords are roles and input options."""
    roles = Roles(**{key: given.pop(key) for key in list(given) if key in Roles.__dataclass_fields__})
    source = open_source([str(path) for path in (paths if isinstance(paths, list) else [paths])], InputOptions(**given))
    survey = source.survey(roles)
    source, pieces = through_a_plan(source, survey.pieces)
    schema = survey.schema if only is None else pa.schema([survey.schema.field(name) for name in only])
    batches, problems, empty_rows = [], [], 0
    pieces = [part for piece in pieces for part in source.cut(piece, parts)]
    for piece in pieces:
        row = 0
        for batch in source.read(piece, schema, batch_rows):
            assert batch.data.schema.equals(schema)
            assert len(batch.data) <= batch_rows
            batch.data.validate(full=True)
            for bad in sorted(batch.problems, key=lambda bad: bad.row):
                problems.append(f"{source.row_location(piece, row + bad.row)}, {bad.column}: {bad.problem}")
            batches.append(batch.data)
            row += len(batch.data)
            empty_rows += batch.empty_rows
        assert piece.rows in (None, row)
    table = pa.Table.from_batches(batches, schema)
    return Read(table, problems, survey.notes, len(pieces), empty_rows, survey.unread_vectors)


def refusal(paths, **given):
    """The message with which an input is refused."""
    with pytest.raises((ConfigError, DataError)) as raised:
        read(paths, **given)
    return str(raised.value)


def advised(message):
    """The flags that end a message, as keywords of `read`."""
    given = {}
    for flag in message[message.index(" --") :].removesuffix(".").split(" --")[1:]:
        name, *values = shlex.split(flag)
        given[name.replace("-", "_")] = values[0] if values else True
    return given | ({"features": tuple(given["features"].split(","))} if "features" in given else {})
