import json
import subprocess
import sys
from collections import namedtuple

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from featpack.quantization import ConfigError, DataError, GateError, fit
from featpack.storage import Output, RowStore, load_fit, pack
from featpack.storage.direct import staging
from featpack.storage.tools.verify import verify
from support import jobs
from support.data import normal
from support.jobs import mixed_table
from support.operations import assert_holds, day, featpack, save, snapshot

OPTIONS = {"id": "id", "label": "label", "bits": 4}
TABLE, X = mixed_table()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return jobs.pack(tmp_path_factory.mktemp("job"), TABLE, **OPTIONS)


def assert_same(output, job):
    store = RowStore(output)
    assert verify(Output(output)) == []
    assert (store.fit.fit_id, store.fit.feature_names) == (job.fit.fit_id, job.fit.feature_names)
    assert store.take(job.schema.names).to_pylist() == job.take(job.schema.names).to_pylist()
    assert sorted(store.schema.names) == sorted(job.schema.names)
    ours, theirs = store.table.statistics(), job.table.statistics()
    assert ours.rows == theirs.rows
    np.testing.assert_allclose(ours.features.exact_mean, theirs.features.exact_mean, atol=1e-6)
    if theirs.classes:
        assert dict(zip(ours.classes.labels, ours.classes.counts.tolist(), strict=True)) == dict(
            zip(theirs.classes.labels, theirs.classes.counts.tolist(), strict=True)
        )
    assert not list(output.glob("jobs/*/staged"))


def columns(table):
    values = {name: table[name].to_numpy() for name in ("id", "label", "a", "b")}
    return values | {"emb": torch.tensor(table["emb"].to_pylist())}


def shuffled_back():
    """Its rows are in the table's order only if its index mapping is applied."""
    return datasets.Dataset(TABLE.take(np.arange(len(TABLE))[::-1])).select(range(len(TABLE) - 1, -1, -1))


Row = namedtuple("Row", TABLE.column_names)
FORMS = {
    "arrow": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "pandas": TABLE.to_pandas,
    "pandas with the id as index": lambda: TABLE.to_pandas().set_index("id"),
    "pandas with a stray index": lambda: TABLE.to_pandas().set_axis(np.linspace(9, 0, len(TABLE))),
    "polars": lambda: pl.from_arrow(TABLE),
    "data set": shuffled_back,
    "iterable data set": lambda: shuffled_back().to_iterable_dataset(),
    "dict of arrays": lambda: columns(TABLE),
    "dict of lists": TABLE.to_pydict,
    "list of dicts": TABLE.to_pylist,
    "list of batches": lambda: TABLE.to_batches(70),
    "iterator of dicts": lambda: iter(TABLE.to_pylist()),
    "iterator of named tuples": lambda: (Row(**row) for row in TABLE.to_pylist()),
    "iterator of dict batches": lambda: map(columns, (TABLE.slice(at, 64) for at in range(0, len(TABLE), 64))),
    "iterator of frames": lambda: (batch.to_pandas() for batch in TABLE.to_batches(250)),
    "arrow stream": lambda: TABLE.to_reader(100),
    "duckdb": lambda: duckdb.connect().from_arrow(TABLE),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reuse", [False, True])
def test_every_form_gives_the_jobs_fit_and_bytes(tmp_path, job, form, reuse):
    options = {"fit": job.table.output.folder} if reuse else {}
    manifest = pack(FORMS[form](), tmp_path, num_shards=3, **OPTIONS, **options)
    assert manifest.rows == len(TABLE) and len(manifest.tables["default"].shards) == 3
    assert_same(tmp_path, job)


MATRIX = normal(300, 6, seed=1)
ROUNDED = torch.tensor(MATRIX).bfloat16()
MATRICES = {
    "numpy": (MATRIX, MATRIX),
    "fortran, big-endian": (np.asfortranarray(MATRIX.astype(">f4")), MATRIX),
    "tensor": (torch.tensor(MATRIX), MATRIX),
    "parameter": (torch.nn.Parameter(torch.tensor(MATRIX)), MATRIX),
    "bfloat16": (torch.nn.Parameter(ROUNDED), ROUNDED.float().numpy()),
    "masked": (np.ma.masked_greater(MATRIX, 2), np.where(MATRIX > 2, np.nan, MATRIX)),
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_is_packed_as_fit_encodes_it(tmp_path, name):
    given, floats = MATRICES[name]
    expected = fit(floats, bits=2)
    pack(given, tmp_path, bits=2)
    assert load_fit(tmp_path).fit_id == fit(given, bits=2).fit_id == expected.fit_id
    np.testing.assert_array_equal(RowStore(tmp_path).packed(slice(None)), expected.encode(floats))
    np.testing.assert_array_equal(expected.encode(given), expected.encode(floats))


@pytest.mark.parametrize("form", ["arrow", "pandas", "pandas with a stray index", "polars", "data set"])
def test_fit_takes_frames_with_vectors(job, form):
    frame = FORMS[form]()
    codec = fit(frame, bits=4, names=["a", "b", "emb"])
    assert codec.fit_id == job.fit.fit_id
    np.testing.assert_array_equal(codec.encode(frame), job.packed(slice(None)))
    with pytest.raises(ConfigError, match="'label' holds"):
        fit(frame)


def test_a_range_index_is_the_id_only_if_named(tmp_path):
    frame = pd.DataFrame({"a": MATRIX[:, 0]}, index=pd.RangeIndex(10, 610, 2, name="key"))
    pack(frame, tmp_path / "named", id="key")
    assert RowStore(tmp_path / "named").rows_of([14]).tolist() == [2]
    pack(frame.reset_index(drop=True), tmp_path / "plain")
    assert RowStore(tmp_path / "plain").schema.names == ["packed"]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("size", [1, 7])
def test_an_iterator_may_reuse_its_buffer(tmp_path, reuse, size):
    def outputs():
        ids, values = np.zeros(size, np.int64), torch.zeros(size, 6)
        for start in range(0, 294, size):
            ids[:], values[:] = np.arange(start, start + size), torch.tensor(MATRIX[start : start + size])
            yield {"id": ids, "x": values} if size > 1 else {"id": start, "x": values[0]}

    pack({"id": np.arange(294), "x": MATRIX[:294]}, tmp_path / "whole", id="id")
    pack(outputs(), tmp_path / "out", id="id", **({"fit": tmp_path / "whole"} if reuse else {}))
    assert_same(tmp_path / "out", RowStore(tmp_path / "whole"))


def test_an_iterator_is_packed_as_it_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_PART_BYTES", 1)
    pack(MATRIX, tmp_path / "fit", bits=2)
    staged_bytes = []

    def batches():
        for _ in range(5):
            yield np.tile(MATRIX, (20, 1))
            staged_bytes.append(sum(path.stat().st_size for path in tmp_path.glob("out/jobs/*/staged/*.arrow")))

    assert pack(batches(), tmp_path / "out", fit=tmp_path / "fit").rows == 30_000
    assert staged_bytes == sorted(set(staged_bytes)) and staged_bytes[-1] < 24_000 * 3  # Two bytes a row, not 24.


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord"])
@pytest.mark.parametrize(
    "options", [{"scheme": "gigl", "bits": 4, "raw": "a", "fill": 0}, {"scheme": "trellis", "bits": 3}]
)
def test_a_streamed_table_in_other_schemes_and_formats(tmp_path, shard_format, options):
    options = {"id": "id", "label": "label", "format": shard_format, **options}
    pack(TABLE, tmp_path / "whole", **options)
    pack(iter(TABLE.to_batches(100)), tmp_path / "out", fit=tmp_path / "whole", **options)
    assert_same(tmp_path / "out", RowStore(tmp_path / "whole"))


def test_sparse_features_and_structs_in_rows(tmp_path):
    rows = [
        {"id": i, "s": {"indices": [i % 5] * (i % 2), "values": [i / 7] * (i % 2)}, "user": {"age": i / 3, "kind": "a"}}
        for i in range(200)
    ]
    job = jobs.pack(tmp_path, pa.Table.from_pylist(rows), id="id", sparse="s")
    for name, options in (("fitted", {"sparse": "s"}), ("reused", {"fit": tmp_path / "out"})):
        pack(iter(rows), tmp_path / name, id="id", **options)
        assert_same(tmp_path / name, job)


@pytest.mark.parametrize("reuse", [False, True])
def test_rows_get_the_types_that_they_have_together(tmp_path, reuse):
    """The first batch of rows has no `late`, whole numbers for `a`, small ids, and only empty vectors."""
    early = [{"id": i, "a": i, "emb": [], "tags": []} for i in range(100)]
    late = [{"id": 2**63 + i, "a": i / 8, "late": i / 2, "emb": [i / 4, 1.0], "tags": ["x"]} for i in range(100)]
    table = {key: [row.get(key) for row in early + late] for key in late[0]}
    table |= {"id": pa.array(table["id"], pa.uint64()), "emb": [vector or None for vector in table["emb"]]}
    job = jobs.pack(tmp_path, pa.table(table), id="id")
    pack(iter(early + late), tmp_path / "rows", id="id", **({"fit": tmp_path / "out"} if reuse else {}))
    assert_same(tmp_path / "rows", job)


def test_appends_mix_with_files_and_repeat_safely(tmp_path, capsys):
    output, options = tmp_path / "out", {"id": "id", "label": "label"}
    pack(day(1), output, **options)
    featpack("run", "--input", save(tmp_path / "in", day(2)), "--output", output, "--append")
    pack(day(3).to_pandas(), output, append=True)
    before = snapshot(output)
    pack(day(3).to_pandas(), output, append=True)
    pack(iter([]), output, append=True)
    assert snapshot(output)["manifest.json"] == before["manifest.json"]
    with pytest.raises(ConfigError, match="allow_duplicates"):
        pack(day(1), output, append=True)
    pack(iter(day(9).to_pylist()), output, append=True, run_name="today")
    pack(iter(day(4).to_batches(50)), output, append=True, run_name="today")
    pack(day(3).to_pandas(), output, append=True, allow_duplicates=True)
    assert_holds(output, day(1), day(2), day(3), day(4), day(3))
    assert Output(output).table().statistics().rows == 2000
    assert jobs.command(capsys, "report", output).status == 0


def test_an_existing_output_is_refused_before_an_iterator_is_read(tmp_path):
    first = pack(day(1), tmp_path, id="id")
    assert pack(day(1), tmp_path, id="id") == first
    batches = iter([day(2)])
    for data in (day(2), batches):
        with pytest.raises(ConfigError, match="already holds an output"):
            pack(data, tmp_path, id="id")
    pack(batches, tmp_path, id="id", overwrite=True)
    assert_holds(tmp_path, day(2))


@pytest.mark.parametrize("options", [{"id": "idd"}, {"append": True}])
def test_a_mistake_stops_an_iterator_early(tmp_path, options):
    if "append" in options:
        pack(day(1), tmp_path, id="id")
    batches = iter([day(2, 5000, extra=np.arange(5000))] * 3)
    with pytest.raises((ConfigError, DataError), match=r"'idd'|extra"):
        pack(batches, tmp_path, **options)
    assert len(list(batches)) == 2


def bad_rows():
    return [{"id": i, "emb": [0.5, i / 9, 1.0][: 2 if i in (70, 299) else 3]} for i in range(300)]


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("reuse", [False, True])
def test_bad_rows_are_named_or_skipped(tmp_path, wrap, reuse):
    pack(bad_rows()[:50], tmp_path / "fit", id="id")
    options = {"id": "id"} | ({"fit": tmp_path / "fit"} if reuse else {})
    with pytest.raises(DataError, match=r"the data, row 70 \(counting from 0\), column 'emb': the vector has 2"):
        pack(wrap(bad_rows()), tmp_path / "failed", **options)
    assert not list(tmp_path.glob("failed/manifest.json")) + list(tmp_path.glob("failed/jobs/*/staged"))
    manifest = pack(wrap(bad_rows()), tmp_path / "out", on_bad_row="skip", num_shards=7, **options)
    (run,) = manifest.tables["default"].runs
    assert (run.rows, run.rejected) == (298, 2)
    rejects = (tmp_path / "out" / run.rejects[0]).read_text().splitlines()
    assert [json.loads(line)["values"]["id"] for line in rejects] == [70, 299]
    assert RowStore(tmp_path / "out").take(["id"])["id"].to_pylist() == sorted(set(range(300)) - {70, 299})


def test_a_failed_gate_or_iterator_publishes_nothing(tmp_path):
    def failing():
        yield np.tile(MATRIX, (20, 1))
        raise KeyError("the model broke")

    with pytest.raises(GateError):
        pack(iter([MATRIX]), tmp_path, bits=1, max_error=1e-6)
    with pytest.raises(KeyError, match="the model broke"):
        pack(failing(), tmp_path)
    assert not [path for path in snapshot(tmp_path) if "staged" in path or "manifest" in path]


def test_a_graph(tmp_path):
    edges = pd.DataFrame({"from": [10**6, 10**6 + 1], "to": [10**6 + 2, 10**6], "w": [0.5, 2.0]})
    tables = {"nodes": {"id": "id"}, "edges": {"src": "from", "dst": "to"}}
    manifest = pack({"nodes": day(1), "edges": iter([edges])}, tmp_path, tables=tables)
    assert [table.rows for table in manifest.tables.values()] == [400, 2]
    assert manifest.tables["edges"].edges.src_table == "nodes" and verify(Output(tmp_path)) == []


def test_verify_compares_with_files_of_the_same_rows(tmp_path, capsys):
    pack(day(1), tmp_path / "out", id="id")
    words = ["verify", tmp_path / "out", "--source"]
    assert "no source to read again" in jobs.command(capsys, *words).err
    assert jobs.command(capsys, *words, save(tmp_path / "same", day(1))).status == 0
    assert jobs.command(capsys, *words, save(tmp_path / "other", day(2))).status == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("features.parquet", {}, "rows in memory"),
        (3, {}, "names no columns"),
        ([[1.0, 2.0]], {}, "names no columns"),
        ([], {}, "has no rows"),
        (np.zeros(5), {}, "one row or one feature"),
        ({"a": [1.0], "b": [1.0, 2.0]}, {}, "'a' has 1, 'b' has 2"),
        ({"a": 1.0}, {}, "rather than a column"),
        ([{"a": 1.0}, {"a": "x"}], {}, "'a' has values of mixed"),
        (pd.DataFrame({"a": [1.0, "x"]}), {}, "column 'a'"),
        (iter([{"a": [1.0, 2.0], "b": [3.0, 4.0]}]), {}, "batch of columns or one row"),
        (MATRIX, {"fit": fit(MATRIX)}, "folder of an earlier output"),
        (MATRIX, {"delimiter": ";"}, "only `featpack run`"),
        (MATRIX, {"bitz": 4}, "Did you mean 'bits'"),
        (MATRIX, {"tables": {"nodes": {}}}, "rows of each"),
    ],
)
def test_refusals_write_nothing(tmp_path, data, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        pack(data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_needs_neither_beam_nor_torch(tmp_path):
    program = (
        "import sys, numpy; from featpack.storage import pack; pack(numpy.eye(3), sys.argv[1]); "
        "print(sorted({'apache_beam', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip() == "[]"


def test_a_loaded_codec_finds_vector_columns_by_name(job, tmp_path):
    frame = TABLE.to_pandas()
    np.testing.assert_array_equal(job.fit.codec.encode(frame[["emb", "b", "a"]]), job.packed(slice(None)))
    pack(MATRIX[:, :3], tmp_path)
    points = pd.DataFrame(MATRIX[:, :3], columns=["x", "y", "z"])  # The matrix is the one vector column `x`.
    store = RowStore(tmp_path)
    np.testing.assert_array_equal(store.fit.codec.encode(points), store.packed(slice(None)))
