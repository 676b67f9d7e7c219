import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from featpack.quantization import ConfigError, PackedShapeError, fit
from featpack.reader import Dequantizer, FeatureStore
from featpack.storage import (
    DuplicateIdError,
    FitMismatchError,
    FormatVersionError,
    ManifestError,
    RowIndexError,
    RowStore,
    ShardError,
    UnknownIdError,
)
from support.data import normal, same_bits
from support.jobs import mixed_table, pack

OPTIONS = {"id": "id", "label": "label", "raw": "a", "log_scale": ["emb[1]"], "num_shards": 3}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    pack(folder, mixed_table()[0], [200, 200, 200], bits=4, **OPTIONS)
    return folder / "out"


@pytest.fixture
def output(original, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture(scope="module")
def expected(original):
    codec = FeatureStore(original).codec
    return codec.reference_decode(codec.reference_encode(mixed_table()[1]))


def edit_manifest(output, change):
    manifest = json.loads((output / "manifest.json").read_text())
    change(manifest, manifest["tables"]["default"]["runs"][0]["shards"])
    (output / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "rows",
    [5, [599, 0, 200, 199, 0], [], slice(10, 500, 7), np.array([[1, 400], [2, 3]], np.uint16), np.arange(600) % 5 == 0],
    ids=lambda rows: type(rows).__name__,
)
def test_rows_by_position(original, expected, rows):
    store = FeatureStore(original)
    assert same_bits(store[rows], expected[rows])
    for decode in (store.dequantizer(), store.dequantizer().decode_in_torch):
        assert same_bits(decode(store.packed(rows)), expected[rows])


@pytest.mark.parametrize(
    "rows", [600, -1, [0, 2**40], [1.0], torch.tensor([True]), (0, 1), np.array([2**63], np.uint64)]
)
def test_a_wrong_row_is_an_index_error(original, rows):
    store = FeatureStore(original)
    for read in (store.__getitem__, store.packed):
        with pytest.raises(RowIndexError):
            read(rows)


def test_rows_by_integer_id(original, expected):
    store, ids = FeatureStore(original), mixed_table()[0]["id"].to_numpy()
    rows = np.random.default_rng(0).integers(0, 600, (4, 50))
    for asked in (torch.from_numpy(ids[rows]), ids[rows].astype(np.uint64), ids[rows].tolist()):
        assert same_bits(store.lookup(asked), expected[rows])
    assert store.lookup([]).shape == (0, 7)
    with pytest.raises(UnknownIdError, match="id 6, -5"):
        store.lookup([5, 6, -5])
    for wrong in (["5"], [5.5]):
        with pytest.raises(ConfigError):
            store.lookup(wrong)


@pytest.mark.parametrize(
    ("ids", "unknown"),
    [
        (pa.array(["007", "7", "", "é", "a\0", "a", None, "x" * 999]), "07"),
        (pa.array([2**64 - 1, 0, 2**63, 2**53 + 1, 2**53], pa.uint64()), -1),
        (pa.array([-1, None, 0, -(2**63)]), 2**64 - 1),
    ],
    ids=["string", "uint64", "int64"],
)
def test_ids_of_every_kind_are_told_apart(tmp_path, ids, unknown):
    pack(tmp_path, {"id": ids, "v": np.arange(len(ids), dtype=float)}, [2, len(ids) - 2], id="id", num_shards=2)
    store, present = FeatureStore(tmp_path / "out"), ids.drop_null().to_pylist()[::-1]
    assert store.lookup(present)[:, 0].tolist() == [ids.to_pylist().index(value) for value in present]
    for absent in (unknown, None):
        with pytest.raises(UnknownIdError):
            store.lookup([absent])


def test_a_duplicate_id_is_an_error_unless_the_latest_wins(tmp_path):
    pack(tmp_path, {"id": [7, 8, 7], "v": [0.0, 1, 2]}, id="id")
    store = FeatureStore(tmp_path / "out")
    with pytest.raises(DuplicateIdError, match="id 7 is a duplicate, in rows 0 and 2"):
        store.lookup([7])
    assert store.lookup([7, 8], duplicates="latest").tolist() == [[2], [1]]


def test_a_cut_index_is_built_again(output, expected):
    FeatureStore(output).lookup([5])
    (index,) = output.glob(".cache/*.ids")
    index.write_bytes(index.read_bytes()[:100])
    assert same_bits(FeatureStore(output).lookup([5]), expected[[599]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_and_fill(original, expected, dtype):
    mean = np.nanmean(mixed_table()[1][:, 1], dtype=np.float64)
    for fill, value in (("mean", mean), (-7, -7)):
        store = FeatureStore(original, dtype=dtype, fill=fill)
        assert torch.equal(store[:], torch.from_numpy(np.nan_to_num(expected, nan=value)).to(dtype))
        assert torch.equal(store.dequantizer()(store.packed(slice(None))), store[:])


def test_columns(original):
    store, table = FeatureStore(original), mixed_table()[0]
    assert store.column("id").tolist() == table["id"].to_pylist()
    assert list(store.column("label", [401, 0, 4])) == ["class2", "class0", "class1"]
    with pytest.raises(ConfigError, match="Did you mean 'label'"):
        store.column("lable")


def test_it_pickles_as_a_path_and_notices_a_replaced_output(tmp_path):
    pack(tmp_path, {"v": np.arange(100_000.0)})
    store = FeatureStore(tmp_path / "out")
    first, saved = store[[3, 99_999]], pickle.dumps(store)
    assert len(saved) < 1000
    assert torch.equal(pickle.loads(saved)[[3, 99_999]], first)
    pack(tmp_path, {"v": np.arange(100_000.0)[::-1]}, overwrite=True)
    with pytest.raises(ManifestError, match="replaced"):
        pickle.loads(saved)


def test_more_shards_than_open_files_without_beam(tmp_path):
    pack(tmp_path, {"id": np.arange(200), "v": np.arange(200.0)}, id="id", num_shards=100)
    script = (
        "import resource, sys; from featpack.reader import FeatureStore\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)); store = FeatureStore(sys.argv[1])\n"
        "print(store.lookup(range(200))[:, 0].tolist() == list(range(200)))\n"
        "print({'apache_beam', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "out"], text=True) == "True\nset()\n"
    store, rows = RowStore(tmp_path / "out", max_mapped=7), np.random.default_rng(0).integers(0, 200, 500)
    assert store.decode(rows)[:, 0].tolist() == store.take(["id"], rows)["id"].to_pylist() == rows.tolist()
    assert len(store._map.view.shards) <= 7


@pytest.mark.parametrize("when", ["before opening", "after opening"])
def test_a_cut_or_absent_shard_is_named(output, when):
    store, shards = FeatureStore(output), sorted(output.rglob("part-*.arrow"))
    shards[1].write_bytes(shards[1].read_bytes()[:-50])
    with pytest.raises(ShardError, match=shards[1].name):
        FeatureStore(output) if when == "before opening" else store[300]
    shards[0].unlink()
    with pytest.raises(ShardError, match="absent"):
        FeatureStore(output) if when == "before opening" else store[0]


def test_a_shard_of_the_same_size_cannot_take_another_ones_place(output, tmp_path):
    table, _ = mixed_table()
    pack(tmp_path, table.set_column(3, "b", pa.compute.negate(table["b"])), [200, 200, 200], bits=4, **OPTIONS)
    own, foreign = sorted(output.rglob("part-*.arrow")), sorted((tmp_path / "out").rglob("part-*.arrow"))
    shutil.copy(foreign[0], own[0])
    shutil.copy(own[1], own[2])
    with pytest.raises(ShardError, match="another fit"):
        FeatureStore(output)[0]
    with pytest.raises(ShardError, match="another shard"):
        FeatureStore(output)[599]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda manifest, _: manifest.update(format_version=3, tables=7), FormatVersionError, "version 3.*Upgrade"),
        (lambda _, shards: shards[0].update(path="../elsewhere.arrow"), ManifestError, "leaves the output folder"),
        (lambda _, shards: shards[0].update(path="/tmp/elsewhere.arrow"), ManifestError, "leaves the output folder"),
        (lambda manifest, _: manifest["tables"]["default"].update(fit="a/../../f"), ManifestError, "leaves"),
        (lambda _, shards: shards.pop(), ManifestError, "do not add up"),
        (lambda _, shards: (shards[0].update(rows=201), shards[1].update(rows=199)), ShardError, "201 rows"),
        (lambda manifest, _: manifest["tables"]["default"].update(bytes_per_row=99), ManifestError, "not the fit"),
        (lambda manifest, _: manifest["tables"]["default"].update(arrow_schema="AAAA"), ManifestError, "schema"),
        (lambda manifest, _: manifest.clear(), ManifestError, "not a featpack manifest"),
    ],
)
def test_a_wrong_manifest_is_named(output, change, error, message):
    edit_manifest(output, change)
    with pytest.raises(error, match=message):
        FeatureStore(output)[:]


def test_a_link_out_of_the_folder_is_followed_only_to_the_listed_shard(output, tmp_path, expected):
    shard = next(output.rglob("part-00000*.arrow"))
    shard.symlink_to(shard.rename(tmp_path / "moved.arrow"))
    assert same_bits(FeatureStore(output)[:3], expected[:3])


def test_an_unexpected_fit_id(original):
    assert len(FeatureStore(original, expect_fit_id=FeatureStore(original).fit_id)) == 600
    with pytest.raises(FitMismatchError, match="not the expected 0123"):
        FeatureStore(original, expect_fit_id="0123")


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 4)])
def test_the_dequantizer_takes_any_leading_dimensions_and_device(bits, shape):
    x = normal(24, 11)
    x[::5, 3] = np.nan
    codec = fit(x, bits=bits, raw=[7])
    packed = codec.encode(x)[: int(np.prod(shape))].reshape(*shape, codec.bytes_per_row)
    module, tensor = Dequantizer(codec), torch.from_numpy(packed)
    assert same_bits(module(tensor), codec.decode(packed))
    assert same_bits(module.decode_in_torch(tensor), codec.decode(packed))
    elsewhere = module(tensor.to("meta"))
    assert (elsewhere.device.type, elsewhere.shape) == ("meta", (*shape, 11))


@pytest.mark.parametrize(
    "packed", [torch.zeros(2, 4, dtype=torch.uint8), torch.zeros(2, 3), torch.tensor(1, dtype=torch.uint8)]
)
def test_the_dequantizer_refuses_a_wrong_width_or_dtype(packed):
    with pytest.raises(PackedShapeError):
        Dequantizer(fit(normal(9, 3)))(packed)


def test_damaged_string_offsets_are_an_error_and_no_crash(tmp_path):
    pack(tmp_path, {"id": ["a", "bb", "ccc"], "v": [0.0, 1, 2]}, id="id")
    (shard,) = (tmp_path / "out").rglob("part-*.arrow")
    shard.write_bytes(
        shard.read_bytes().replace(np.int32([0, 1, 3, 6]).tobytes(), np.int32([0, 2**30, 3, 6]).tobytes())
    )
    for read in (lambda store: store.lookup(["a"]), lambda store: store.column("id", [1])):
        with pytest.raises(ShardError, match="'id' is invalid"):
            read(FeatureStore(tmp_path / "out"))


def test_float_ids_with_a_gap_as_pandas_writes_them(tmp_path):
    pack(tmp_path, {"id": [7.0, np.nan, 9.0], "v": [0.0, 1, 2]}, id="id")
    assert FeatureStore(tmp_path / "out").lookup([9, 7]).tolist() == [[2], [0]]
