import gzip
import json

import numpy as np
import pytest
import torch

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError, DataError
from featpack.reader import FeatureStore
from featpack.reader.gigl_folder import GiglDataset
from input_support import parsed, payloads, put, tfrecord
from support import normal, vectors, write_shards

KEY = "node_packed_features"


def gigl_folder(folder, indices, rows, shapes):
    """As GiGL's preprocessor leaves it: 2-bit codes over [0, 3], and a logical schema in alphabetical order."""
    metadata = {
        "packed_feature_key": KEY,
        "quantized_feature_indices": indices,
        "bits": 2,
        "clip_min": 0,
        "clip_max": 3,
    }
    put(folder / "tft/feature_quantization_metadata.json", json.dumps(metadata))
    features = [f'feature {{name: "{name}" type: FLOAT shape {{{shapes[name]}}}}}' for name in sorted(shapes)]
    put(folder / "tft/transformed_metadata/schema.pbtxt", " ".join([*features, 'feature {name: "id" type: INT}']))
    for index, row in enumerate(rows):
        put(folder / f"features/-0000{index}-of-00002.tfrecord.gz", gzip.compress(tfrecord([row])))
    return folder


def test_features_come_back_in_logical_order(tmp_path):
    rows = [{"id": 5, KEY: b"\x70", "vec": [0.5, 1.5], "a": 9.0}, {"id": 6, KEY: b"\xa0", "vec": [4.0, 5.0], "a": 8.0}]
    folder = gigl_folder(tmp_path, [4, 0], rows, {"z": "", "vec": "dim {size: 2}", "a": "", "m": ""})
    data = GiglDataset(folder, ["z", "vec", "a", "m"])
    assert data.feature_names == ["z", "vec[0]", "vec[1]", "a", "m"]
    batches = [{key: value.tolist() for key, value in batch.items()} for batch in data]
    assert batches == [{"x": [[3, 0.5, 1.5, 9, 1]], "id": [5]}, {"x": [[2, 4, 5, 8, 2]], "id": [6]}]
    for keys in (None, ["a", "vec", "z", "m"], ["vec", "z", "a", "m"]):
        with pytest.raises(ConfigError, match="feature_keys"):
            GiglDataset(folder, keys)


def test_no_keys_are_needed_if_all_is_quantized_and_a_wrong_size_is_an_error(tmp_path):
    folder = gigl_folder(tmp_path, [1, 0], [{"id": 5, KEY: b"\x70"}, {"id": 6, KEY: b"ab"}], {"a": "", "b": ""})
    batches = iter(GiglDataset(folder))
    assert next(batches)["x"].tolist() == [[3, 1]]
    with pytest.raises(DataError, match=r"00001-of-00002.*row 0.*1 bytes"):
        next(batches)


@pytest.mark.parametrize(("roles", "bits"), [({"id": "u", "label": "v"}, 4), ({"src": "u", "dst": "v"}, 1)])
def test_featpack_writes_gigls_layout(tmp_path, roles, bits):
    x, out = normal(50, 4), tmp_path / "out"
    source = write_shards(tmp_path / "in", {"u": range(50), "v": [1] * 50, "r": x[:, 0], "e": vectors(x[:, 1:].copy())})
    run(Config(input=source, output=out, scheme="gigl", bits=bits, raw="r", format="tfrecord", num_shards=2, **roles))
    key = KEY if "id" in roles else "edge_packed_features"
    record = parsed(next(payloads(min(out.rglob("*-of-*.tfrecord")).read_bytes())))
    assert record.keys() == {"u", "v", "r", key} and record["r"] == [x[0, 0]]
    assert len(record[key][0]) == (3 * bits + 7) // 8
    entry = json.loads(next(out.rglob("preprocessed_metadata_entry.json")).read_text())
    info = entry.get("main_edge_info", entry)
    assert entry["node_id_key" if "id" in roles else "src_node_id_key"] == "u"
    assert (info["feature_keys"], info["feature_dim"]) == (["r", "e"], 4)
    assert info["quantized_feature_metadata"]["quantized_feature_indices"] == [1, 2, 3]
    decoded = torch.cat([batch["x"] for batch in GiglDataset(info["tfrecord_uri_prefix"], schema=info["schema_uri"])])
    assert torch.equal(decoded, FeatureStore(out)[:]) and np.array_equal(decoded[:, 0], x[:, 0])
    assert sum(len(batch["u"]) for batch in GiglDataset(out)) == 50
