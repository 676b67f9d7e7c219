"""Files that the safetensors library wrote."""

import gzip
import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save, save_file
from safetensors.torch import save_file as save_tensors

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError, DataError
from featpack.storage import RowStore
from featpack.storage.filesystems import files
from support.data import normal
from support.inputs import example, frame, masked_crc, put, read, refusal
from support.jobs import command
from support.stores import make_bucket, pointing_at, s3_server

X = normal(64, 6)
IDS = np.arange(64) * 3


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_a_lone_tensor_is_the_matrix(tmp_path, dtype):
    x = np.abs(X * 20).astype(dtype)
    save_file({"weight": x}, tmp_path / "a.safetensors", metadata={"format": "pt"})
    got = read(tmp_path, parts=3, batch_rows=7)
    assert np.array_equal(got.matrix(), x) and got.notes == []
    assert got.table["x"].type.value_type.to_pandas_dtype() == x.dtype


def test_bfloat16_needs_no_option_and_further_axes_are_flattened(tmp_path):
    x = torch.from_numpy(X).reshape(64, 2, 3).bfloat16()
    x[3, 1, 1] = torch.nan
    save_tensors({"emb": x}, tmp_path / "a.safetensors")
    expected = x.float().reshape(64, 6).numpy()
    assert np.array_equal(read(tmp_path, parts=3, batch_rows=7).matrix(), expected, equal_nan=True)


def test_members_become_columns_as_in_an_npz_file(tmp_path):
    tensors = {"feat": X, "other": X[:5], "ids": IDS, "y": IDS % 2, "metadata": IDS}
    save_file(tensors, path := tmp_path / "a.safetensors")
    assert "Name the one with the features with --member" in refusal(path)
    assert "Did you mean 'feat'" in refusal(path, member="feet")
    got = read(path, member="feat", id="ids", label="y")
    assert np.array_equal(got.matrix(), X) and got.columns["ids"] == IDS.tolist()
    assert got.notes == ["The arrays metadata, other are not read. Name one with --id, --label or --keep."]
    assert "differ in their rows" in refusal(path, features=("feat", "other"))


def test_only_a_chosen_tensor_needs_a_known_type(tmp_path):
    x = torch.from_numpy(X)
    save_tensors({"small": x.to(torch.float8_e4m3fn), "emb": x, "step": torch.tensor(3)}, tmp_path / "a.safetensors")
    assert np.array_equal(read(tmp_path, member="emb").matrix(), X)
    assert "holds F8_E4M3" in refusal(tmp_path, member="small")


def test_shards_of_rows_are_read_in_order_and_none_is_left_out(tmp_path):
    for index, start in ((10, 40), (2, 0)):
        save_file({"emb": X[start : start + 40], "id": IDS[start : start + 40]}, tmp_path / f"a-{index}.safetensors")
    got = read(tmp_path, id="id", member="emb")
    assert np.array_equal(got.matrix(), X) and got.columns["id"] == IDS.tolist() and got.notes == []
    save_file({"embedding": X, "id": IDS}, tmp_path / "a-11.safetensors")
    assert "a-11.safetensors: --member: it has no array 'emb'" in refusal(tmp_path, id="id", member="emb")


def test_one_tensor_of_a_sharded_checkpoint(tmp_path, capsys):
    name, folder = "model.embed_tokens.weight", tmp_path / "model"
    put(folder / "model.safetensors.index.json", json.dumps({"weight_map": {name: "model-2-of-2.safetensors"}}))
    save_file({"lm_head.weight": X * 2}, folder / "model-1-of-2.safetensors")
    save_file({name: X}, folder / "model-2-of-2.safetensors")
    got = read(folder, member=name)
    assert np.array_equal(got.matrix(), X) and "model-1-of-2" in got.notes[-1]
    assert f"Did you mean {name!r}" in refusal(folder, member="model.embed_tokens")
    assert "are read as the rows of one matrix" in read(folder).notes[-1]
    run(Config(input=folder, output=tmp_path / "out", member=name, workers=1))
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_side_files_go_with_it_and_may_be_safetensors_or_npz(tmp_path):
    save_file({"emb": X}, tmp_path / "x.safetensors")
    save_file({"row_ids": IDS}, tmp_path / "ids.safetensors")
    np.savez(tmp_path / "y.npz", y=IDS % 2, z=IDS)
    sides = {"id_file": str(tmp_path / "ids.safetensors"), "label_file": str(tmp_path / "y.npz")}
    got = read(tmp_path / "x.safetensors", parts=3, id="id", label="y", **sides)
    assert (got.columns["id"], got.columns["y"]) == (IDS.tolist(), (IDS % 2).tolist())


@pytest.mark.parametrize("length", [0x0178, 0x9C78])
def test_it_is_known_by_its_header_even_if_that_starts_like_zlib(tmp_path, length):
    header = json.dumps({"x": {"dtype": "F32", "shape": [64, 6], "data_offsets": [0, X.nbytes]}}).encode()
    content = struct.pack("<Q", length) + header.ljust(length) + X.tobytes()
    assert deserialize(content)
    assert np.array_equal(read(put(tmp_path / "a.bin", content), dtype="uint8", width=1).matrix(), X)
    assert "not headerless" in refusal(tmp_path / "a.bin", input_format="binary", dtype="uint8", width=1)
    assert "Unpack" in refusal(put(tmp_path / "a.safetensors.gz", gzip.compress(content)))


def test_a_tfrecord_whose_checksum_starts_like_json_stays_one(tmp_path):
    length = next(n for n in range(100, 2**21) if masked_crc(struct.pack("<Q", n)).startswith((b'{"', b"{}")))
    overhead = len(example({"a": 1.5, "pad": b"x" * length})) - length
    content = frame(example({"a": 1.5, "pad": b"x" * (length - overhead)}))
    assert content[8:9] == b"{"
    assert read(put(tmp_path / "records", content)).columns["a"] == [1.5]


def test_a_file_that_is_cut_short_or_has_more(tmp_path):
    content = save({"x": X})
    assert "is cut short" in refusal(put(tmp_path / "a.safetensors", content[:-1]))
    assert "is cut short" in refusal(put(tmp_path / "a.safetensors", content[:20]))
    assert "is not such a file" in refusal(put(tmp_path / "a.safetensors", b"<html>Not found</html>"))
    assert "has more after" in refusal(put(tmp_path / "a.safetensors", content + b"\0"))
    assert "holds no tensor" in refusal(put(tmp_path / "a.safetensors", save({})))


@given(st.integers(0, 130), st.sampled_from(b'0123456789-."{}[], F'))
def test_a_header_that_the_library_refuses_is_refused(tmp_path_factory, at, byte):
    content = bytearray(save({"x": X, "ids": IDS}))
    content[at] = byte
    path = put(tmp_path_factory.mktemp("damaged") / "a.safetensors", bytes(content))
    try:
        tensors = dict(deserialize(bytes(content)))
    except SafetensorError:
        tensors = None
    try:
        got = read(path, features=("*",))
    except (ConfigError, DataError):
        assert tensors is None or len({tensor["shape"][0] for tensor in tensors.values()}) > 1
    else:
        assert tensors is not None and set(got.columns) == set(tensors)


def packed_bytes(path, output):
    run(Config(input=path, output=output, bits=4, workers=2, id="id"))
    store = RowStore(output)
    return store.fit.fit_id, store.packed(slice(None)).tobytes(), store.take(["id"])


def test_the_same_rows_give_the_same_bytes_as_npz(tmp_path):
    x = torch.from_numpy(X).bfloat16()
    save_tensors({"emb": x, "id": torch.from_numpy(IDS)}, tmp_path / "a.safetensors")
    np.savez(tmp_path / "a.npz", emb=x.float().numpy(), id=IDS)
    assert packed_bytes(tmp_path / "a.safetensors", tmp_path / "a") == packed_bytes(tmp_path / "a.npz", tmp_path / "b")


@pytest.mark.runners
def test_on_an_object_store(tmp_path):
    local = put(tmp_path / "a.safetensors", save({"emb": X, "id": IDS}))
    with s3_server() as port, pointing_at(port):
        make_bucket("s3", "bucket")
        files.write_bytes("s3://bucket/in/a.safetensors", local.read_bytes())
        assert packed_bytes("s3://bucket/in", tmp_path / "a") == packed_bytes(local, tmp_path / "b")
