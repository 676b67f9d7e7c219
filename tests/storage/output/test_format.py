"""The stored format: what earlier releases wrote, and a decoder written from docs/format.md alone."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from featpack.pipeline import Config, run, run_fit
from featpack.reader import FeatureStore
from featpack.storage import Output, RowStore, load_fit
from featpack.storage.tools.describe import describe
from featpack.storage.tools.verify import verify
from support.data import ROOT, same_bits
from support.jobs import mixed_table, pack

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"
TABLES = ["clip", "means", "int4", "q4_0", "trellis", "gigl"]


def read_codes(data, widths, order):
    bits, ends = np.unpackbits(data, axis=1, bitorder="big" if order == "high" else "little"), np.cumsum(widths)
    weights = [2 ** np.arange(width)[:: -1 if order == "high" else 1] for width in widths]
    return np.column_stack(
        [bits[:, end - len(weight) : end] @ weight for end, weight in zip(ends, weights, strict=True)]
    )


def strangers_decoder(folder, name):
    table = json.loads((folder / "manifest.json").read_text())["tables"][name]
    arrays = np.load((folder / table["fit"]).with_suffix(".npz"))
    codec = json.loads(
        (folder / table["fit"]).read_text(), object_hook=lambda node: arrays.get(node.get("$array", ""), node)
    )["codec"]
    packed = []
    for shard in (shard for done in table["runs"] for shard in done["shards"]):
        path = folder / shard["path"]
        assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == shard["checksum"]
        rows = pq.read_table(path) if table["format"] == "parquet" else pa.ipc.open_file(path).read_all()
        packed += map(list, rows[table["packed_column"]].to_pylist())
    rest, x = np.array(packed, np.uint8), np.empty((table["rows"], codec["width"]), np.float32)
    for segment in codec["segments"]:
        columns = segment["columns"]
        if segment["form"] == "raw":
            size = 4 * len(columns)
            x[:, columns] = rest[:, :size].copy().view("<f4")
        elif segment["form"] in ("mask", "padding"):
            size = segment["slots"].max() // 8 + 1
            value = np.nan if segment["form"] == "mask" else 0
            x[:, columns] = np.where(np.unpackbits(rest, axis=1)[:, segment["slots"]], value, x[:, columns])
        else:
            widths = np.broadcast_to(segment["bits"], len(columns))
            size, codes = -(-widths.sum() // 8), read_codes(rest, widths, segment["order"])
            if segment["form"] == "table":
                x[:, columns] = segment["values"][np.cumsum(2**widths) - 2**widths + codes]
            else:
                codes -= segment["signed"] * (codes >= 2 ** (widths - 1)) * 2**widths
                x[:, columns] = (codes.astype(np.float32) - segment["zero"]) * segment["step"] + segment["offset"]
        rest = rest[:, size:]
    assert rest.size == 0
    return x


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 2, "raw": "a", "log_scale": ["emb[0]"], "columns": {"emb[3]": {"bits": 8}}},
        {"scheme": "means", "bytes_per_row": 4, "format": "parquet"},
        {"scheme": "int4", "fill": 0},
        {"scheme": "means", "goal": "model", "bits": 3},
    ],
    ids=["clip", "means", "int4", "goal"],
)
def test_the_page_is_enough_to_decode_a_new_output(tmp_path, options):
    store = pack(tmp_path, mixed_table()[0], num_shards=2, **options)
    assert same_bits(strangers_decoder(tmp_path / "out", "default"), store.decode(slice(None)))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIXTURE / "output", tmp_path / "old")


@pytest.mark.parametrize("table", TABLES)
def test_version_1_decodes_and_encodes_as_it_did(old, table):
    expected, source = np.load(FIXTURE / "expected.npz"), pq.read_table(FIXTURE / "input.parquet")
    store = FeatureStore(old, table)
    for decoded in (
        store[:],
        store.lookup(source["id"].to_pylist()),
        store.dequantizer().decode_in_torch(store.packed(slice(None))),
    ):
        np.testing.assert_allclose(decoded, expected[table], rtol=0, atol=1e-5 if table == "trellis" else 0)
    np.testing.assert_array_equal(load_fit(old, table).encode(source), store.packed(slice(None)))


def test_version_1_opens_whole(old, tmp_path):
    assert verify(Output(old)) == []
    described = describe(Output(old))["tables"]
    assert (list(described), list(described["clip"]["class_means"])) == ([*TABLES, "edges"], ["even", "odd"])
    sparse, expected = RowStore(old, "clip").sparse("words"), np.load(FIXTURE / "expected.npz")
    assert same_bits(sparse.values, expected["sparse_values"])
    np.testing.assert_array_equal(sparse.indices, expected["sparse_indices"])
    refitted = run_fit(Config(tables={"means": {"statistics": old}}, output=tmp_path / "refit"))
    assert refitted.tables["means"].bytes_per_row == described["means"]["bytes_per_row"]
    more = shutil.copy(FIXTURE / "input.parquet", tmp_path / "more.parquet")
    run(Config(tables={"clip": {"input": more}}, output=old, append=True))
    assert same_bits(RowStore(old, "clip").decode(slice(None)), np.tile(expected["clip"], (2, 1)))


def test_version_2_decodes_and_encodes_as_it_did(tmp_path):
    fixture = FIXTURE.with_name("format-2")
    folder = shutil.copytree(fixture / "output", tmp_path / "out")
    expected, source = np.load(fixture / "expected.npz"), pq.read_table(fixture / "input.parquet")
    store, fit = FeatureStore(folder), load_fit(folder)
    assert verify(Output(folder), source=[str(fixture / "input.parquet")]) == []
    assert Output(folder).manifest.format_version == 2 and store.shapes["history"] == (3, 2)
    assert same_bits(store[:].numpy(), expected["x"]) and same_bits(strangers_decoder(folder, "default"), expected["x"])
    np.testing.assert_array_equal(fit.encode(source), store.packed(slice(None)))
    for name, codes in fit.codes(source).items():
        assert codes.tolist() == store.batch_column(name).tolist() == expected[name].tolist()
    assert list(store.vocabulary("country")) == [None, None, "jp", "日本"]
    assert run_fit(Config(statistics=folder, output=tmp_path / "refit")).tables["default"].fit_id == fit.fit_id


def test_version_2_keeps_its_removed_rows_and_dropped_runs(tmp_path):
    fixture = shutil.copytree(FIXTURE.with_name("format-2-edited"), tmp_path / "fixture")
    folder, expected = fixture / "output", np.load(fixture / "expected.npz")
    entry = Output(folder).table().entry
    assert RowStore(folder).take(["id"])["id"].to_pylist() == expected["id"].tolist() == [0, 3, 8, 9, 1, 10]
    assert same_bits(strangers_decoder(folder, "default"), expected["x"])
    assert [(run.name, run.rows) for run in entry.history()] == [("first", 2), ("second", 0), ("third", 2), ("fix", 2)]
    assert verify(Output(folder), source=[str(fixture / "*.parquet")]) == []
    run(Config(input=fixture / "second.parquet", output=folder, append=True, run_name="second", restore_deleted=True))
    assert RowStore(folder).take(["id"])["id"].to_pylist() == [0, 3, 4, 5, 6, 7, 8, 9, 1, 10]


def test_the_page_is_enough_to_read_a_vocabulary():
    folder = FIXTURE.with_name("format-2") / "output"
    path = folder / json.loads((folder / "manifest.json").read_text())["tables"]["default"]["fit"]
    arrays = np.load(path.with_suffix(".npz"))
    fit = json.loads(path.read_text(), object_hook=lambda node: arrays.get(node.get("$array", ""), node))
    country, shop, _ = (column["values"] for column in fit["categories"])
    assert [part.tobytes().decode() for part in np.split(country["bytes"], country["offsets"][1:-1])] == ["jp", "日本"]
    assert shop["numbers"].tolist() == [-5, 7, 9]


def test_summaries_open_in_a_process_that_has_run_no_job():
    code = (
        "import sys; from featpack.storage import Output; output = Output(sys.argv[1]);"
        "print(*output.summaries(output.table('clip').entry.summaries).parts)"
    )
    assert b"damage" in subprocess.check_output([sys.executable, "-c", code, FIXTURE / "output"])
