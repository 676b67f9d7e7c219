import uuid

import numpy as np
import pyarrow as pa
import pytest

from featpack.quantization import ConfigError
from featpack.storage import Output, UnknownIdError
from featpack.storage.access.edges import edge_rows
from support.jobs import pack
from support.training import pack_tables

IDS = [uuid.UUID(int=0), uuid.UUID("550e8400-e29b-41d4-a716-446655440000"), uuid.UUID(bytes=b"sixteen letters.")]
COLUMNS = {
    "uuid": pa.array([value.bytes for value in IDS], pa.uuid()),
    "bytes": pa.array([value.bytes for value in IDS], pa.binary(16)),
    "text": pa.array(list(map(str, IDS))),
}


def packed(folder, kind, **options):
    return pack(folder, {"id": COLUMNS[kind], "v": [0.0, 1, 2]}, id="id", **options)


@pytest.mark.parametrize(
    ("kind", "shards"), [("uuid", "arrow"), ("uuid", "parquet"), ("bytes", "arrow"), ("text", "arrow")]
)
def test_a_uuid_is_found_by_its_text_or_its_object(tmp_path, kind, shards):
    store = packed(tmp_path, kind, format=shards)
    for ids in IDS, np.array(COLUMNS["text"], str), COLUMNS["text"], pa.chunked_array([COLUMNS["uuid"]]):
        assert store.rows_of(ids).tolist() == [0, 1, 2]
    assert store.rows_of(IDS[1]) == store.rows_of(str(IDS[1])) == 1
    assert store.rows_of([None, IDS[2], uuid.UUID(int=5)], allow_unknown=True).tolist() == [-1, 2, -1]
    with pytest.raises(UnknownIdError, match="00000000-0000-0000-0000-000000000005"):
        store.rows_of([uuid.UUID(int=5)])
    with pytest.raises(ConfigError, match="all strings or all UUIDs"):
        store.rows_of([IDS[0], 7])


def test_stored_bytes_match_text_in_either_case_with_or_without_hyphens(tmp_path):
    store = packed(tmp_path, "uuid")
    wanted = ["", str(IDS[1]).upper(), None, IDS[2].hex, str(IDS[1])[:-1], "sixteen letters."]
    assert store.rows_of(wanted, allow_unknown=True).tolist() == [-1, 1, -1, 2, -1, 2]
    assert store.rows_of([IDS[1].bytes]) == 1
    with pytest.raises(UnknownIdError, match="'no uuid'"):
        store.rows_of(["no uuid"])


@pytest.mark.parametrize(("nodes", "ends"), [("uuid", "uuid"), ("uuid", "text"), ("text", "uuid")])
def test_edges_find_nodes_with_uuids(tmp_path, nodes, ends):
    tables = {
        "nodes": ({"id": COLUMNS[nodes], "v": [0.0, 1, 2]}, {"id": "id"}),
        "edges": ({"a": COLUMNS[ends], "b": COLUMNS[ends].take([2, 0, 1])}, {"src": "a", "dst": "b"}),
    }
    assert edge_rows(Output(pack_tables(tmp_path, tables)), "edges").tolist() == [[0, 1, 2], [2, 0, 1]]
