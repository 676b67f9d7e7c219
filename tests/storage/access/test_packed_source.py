"""An output as input."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError, DataError
from featpack.storage import Output, RowStore, ShardError
from featpack.storage.access.edges import edge_rows
from featpack.storage.filesystems import files
from featpack.storage.planning.repack import with_packed_roles
from featpack.storage.sources import InputOptions, Roles, open_source
from support.data import write_shards
from support.inputs import put, read, refusal, through_a_plan
from support.jobs import command, mixed_table, pack
from support.stores import make_bucket, pointing_at, s3_server

TABLE = mixed_table()[0].append_column("weight", pa.array(np.arange(600) / 7))
TABLE = TABLE.append_column("meta", pa.array([{"score": row / 3} for row in range(600)]))
ROLES = {"id": "id", "label": "label", "features": ["emb", "a", "b"]}


def repack(source, output, **options):
    run(Config(input=source, output=output, **{"workers": 1, **options}))
    return RowStore(output)


def warnings(store):
    return [warning["message"] for warning in store.table.quality()["warnings"] if warning["kind"] == "input"]


def add_rows(folder, rows, **options):
    run(Config(input=write_shards(folder / f"day{rows['id'][0]}", rows), output=folder / "out", workers=1, **options))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("first"), TABLE, num_shards=3, **ROLES).table.output.folder


def test_it_packs_as_its_decoded_rows_do_and_keeps_the_roles(first, tmp_path, capsys):
    store = repack(first, tmp_path / "small", bits=2, workers=2, num_shards=5)
    command(capsys, "decode", first, "--output", tmp_path / "decoded.parquet")
    expected = pack(tmp_path, pq.read_table(tmp_path / "decoded.parquet"), bits=2, keep=["weight", "meta"], **ROLES)
    assert (store.fit.fit_id, store.fit.feature_names) == (expected.fit.fit_id, RowStore(first).fit.feature_names)
    assert np.array_equal(store.packed(slice(None)), expected.packed(slice(None)))
    assert np.array_equal(np.isnan(store.decode(slice(None))), np.isnan(RowStore(first).decode(slice(None))))
    assert (store.table.entry.id, store.table.entry.label) == ("id", "label")
    assert store.take(kept := ["id", "label", "weight", "meta"]) == TABLE.select(kept)
    (warning,) = warnings(store)
    assert f"error is {Output(first).table().read_quality().error:.3g}" in warning and "add up" in warning
    assert first in command(capsys, "inspect", tmp_path / "small").out
    assert repack(first, tmp_path / "small", bits=2, num_shards=5).shards == store.shards


def test_options_override_the_roles(first, tmp_path):
    store = repack(first, tmp_path / "out", features=["weight", "meta.score", "a"], drop=["label", "emb"], id=None)
    assert store.fit.feature_names == ["weight", "meta.score", "a"] and store.table.entry.label is None
    assert warnings(store)[1].endswith("this output has no id. Pass --id id.")


@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord-gzip"])
def test_any_range_of_any_shard_format(tmp_path, monkeypatch, format):
    monkeypatch.setattr("featpack.storage.output.shards.columnar._BATCH_BYTES", 1)
    store = pack(tmp_path, mixed_table()[0], [100] * 6, format=format, num_shards=2)
    got = read(tmp_path / "out/manifest.json", parts=4, batch_rows=33, only=["emb", "id"])
    assert np.array_equal(got.matrix("emb"), store.decode(slice(None))[:, 2:])
    assert got.table["id"] == TABLE["id"] and got.pieces == 8


def test_sparse_features_keep_their_indices_and_dimension(tmp_path):
    rows = {"s_indices": [[5, 2], [], [7]], "s_values": [[1.0, 2.0], [], [1.0]], "a": [1.0, 2, 3]}
    pack(tmp_path, rows, sparse="s", sparse_size={"s": 100})
    sparse = repack(tmp_path / "out", tmp_path / "small", bits=2).sparse("s")
    assert (sparse.size, sparse.offsets.tolist(), sparse.indices.tolist()) == (100, [0, 2, 2, 3], [5, 2, 7])
    assert sparse.values.tolist() == [1, 2, 1]
    assert repack(tmp_path / "out", tmp_path / "dense", drop=["s"]).fit.sparse == []
    assert "Name it in --sparse or --drop" in refusal(tmp_path / "out")


def test_a_feature_that_was_kept_is_read_exactly(tmp_path):
    options = {"id": "id", "features": ["id", "a", "b"], "keep": ["a", "label"]}
    pack(tmp_path, TABLE, bits=2, **options)
    store, direct = repack(tmp_path / "out", tmp_path / "again"), pack(tmp_path / "direct", TABLE, **options)
    assert store.take(["id", "a", "label"]) == TABLE.select(["id", "a", "label"])
    assert np.array_equal(store.decode(slice(None))[:, :2], direct.decode(slice(None))[:, :2])


def test_a_sentinel_in_a_kept_feature_and_a_raw_feature_are_not_overlooked(tmp_path):
    pack(tmp_path, {"a": [1.0, -999, 3], "t": [1.0, 2, 3]}, features=["a", "t"], keep=["a"], missing="-999", raw="t")
    with pytest.raises(ConfigError, match="Pass --missing=-999"):
        repack(tmp_path / "out", tmp_path / "again")
    store = repack(tmp_path / "out", tmp_path / "again", missing="-999")
    assert np.isnan(store.decode([1])[0, 0]) and warnings(store)[1].endswith("only with --raw t.")


def test_a_graph_is_packed_whole_or_a_table_at_a_time(heterogeneous, tmp_path, capsys):
    old = Output(heterogeneous)
    run(Config(input=heterogeneous, output=tmp_path / "all", bits=2, workers=1))
    new = Output(tmp_path / "all")
    assert list(new.manifest.tables) == list(old.manifest.tables)
    for table in old.tables():
        entry = new.table(table.name).entry
        assert (entry.id, entry.label, entry.edges) == (table.entry.id, table.entry.label, table.entry.edges)
        assert entry.edges is None or np.array_equal(edge_rows(new, table.name), edge_rows(old, table.name))
    assert command(capsys, "verify", tmp_path / "all", "--source").status == 0
    edges = next(table for table in old.tables() if table.entry.edges)
    alone = repack(heterogeneous, tmp_path / "one", member=edges.name).table.entry
    assert (alone.rows, alone.edges.src, alone.edges.src_table) == (edges.entry.rows, edges.entry.edges.src, None)
    assert "Name one with --member" in refusal(heterogeneous) and "has no table" in refusal(heterogeneous, member="x")


def test_outputs_with_different_fits_are_joined(tmp_path):
    parts = [pack(tmp_path / f"p{k}", TABLE[300 * k : 300 * k + 300], bits=4 + 4 * k, **ROLES) for k in (0, 1)]
    got = read([tmp_path / "p1/out", tmp_path / "p0/out"])
    assert np.array_equal(got.matrix("emb"), np.concatenate([part.decode(slice(None))[:, :5] for part in parts]))
    shutil.copytree(tmp_path / "p0/out", tmp_path / "copy")
    assert "their rows repeat" in warnings(repack([tmp_path / "copy", tmp_path / "p0/out"], tmp_path / "both"))[-1]


def test_an_append_takes_the_new_runs_and_notices_a_replaced_one(tmp_path, capsys):
    source, small = tmp_path / "out", tmp_path / "small"
    add_rows(tmp_path, TABLE[:200], run_name="monday", **ROLES)
    repack(source, small, append=True, bits=4, run_name="start")
    add_rows(tmp_path, TABLE[200:400], append=True)
    for _ in range(2):
        store = repack(source, small, append=True)
        assert store.take(["id"])["id"] == TABLE["id"][:400] and len(store.table.entry.runs) == 2
    assert store.table.entry.id == "id" and command(capsys, "verify", small, "--source").status == 0
    moved = shutil.copytree(source, tmp_path / "moved")
    assert len(repack(moved, small, append=True)) == 400
    add_rows(tmp_path, TABLE[400:], append=True, run_name="monday")
    with pytest.raises(DataError, match=r"no longer holds rows that the run start packed .* --run-name start"):
        repack(source, small, append=True)
    assert "no longer lists" in command(capsys, "verify", small, "--source").err
    assert command(capsys, "verify", small, "--source", moved).status == 0
    assert command(capsys, "verify", small, "--source", source).status == 3
    assert "is none" in command(capsys, "verify", small, "--source", next(tmp_path.glob("day*"))).err
    assert repack(source, small, append=True, run_name="start").take(["id"]) == RowStore(source).take(["id"])


def test_workers_read_the_planned_shards_whatever_is_committed_meanwhile(tmp_path):
    add_rows(tmp_path, TABLE[:200], **ROLES)
    source = open_source([str(tmp_path / "out")], InputOptions())
    survey = source.survey(Roles())

    def rows():
        worker, pieces = through_a_plan(source, survey.pieces)
        return sum(len(batch.data) for piece in pieces for batch in worker.read(piece, survey.schema, 64))

    add_rows(tmp_path, TABLE[200:400], append=True)
    assert rows() == 200
    add_rows(tmp_path, TABLE[400:], overwrite=True, **ROLES)
    with pytest.raises(DataError, match="has changed since the job was planned"):
        rows()


def test_a_flipped_bit_is_not_packed_again(first, tmp_path):
    store = RowStore(shutil.copytree(first, tmp_path / "copy"))
    path = tmp_path / "copy" / store.shards[1].path
    content = bytearray(path.read_bytes())
    content[content.index(store.packed([300]).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="fails its checksum"):
        repack(tmp_path / "copy", tmp_path / "out")
    path.unlink()
    with pytest.raises(ShardError, match="is absent"):
        read(tmp_path / "copy")


def test_refusals_leave_nothing_behind(first, tmp_path, capsys):
    data = write_shards(tmp_path / "data", TABLE)
    command(capsys, "fit", "--input", data, "--output", tmp_path / "fit", "--workers", 1)
    for flags, expected in [
        ([first, data], "mixes the output"),
        ([first, "--where", "a > 0"], "--where does not apply"),
        ([first, "--id-file", "ids.txt"], "--id-file does not apply"),
        ([tmp_path / "fit"], "holds a fit and no rows"),
    ]:
        done = command(capsys, "run", "--output", tmp_path / "out", "--input", *flags)
        assert (done.status, expected in done.err, (tmp_path / "out").exists()) == (2, True, False)
    before = Output(first).content
    assert "are both" in command(capsys, "run", "--input", first, "--output", first, "--overwrite").err
    assert Output(first).content == before


def test_another_programs_manifest_is_not_an_output(tmp_path):
    put(write_shards(tmp_path, TABLE) / "manifest.json", '{"files": ["part-0.parquet"]}')
    assert len(read(tmp_path).table) == 600
    config = Config(input=tmp_path, output=tmp_path / "out")
    assert with_packed_roles(config) is config


def test_plan_and_fit_rows(first, tmp_path, capsys):
    planned = command(capsys, "plan", "--input", first, "--workers", 1, "--json").json
    (table,) = planned["tables"].values()
    assert (table["rows"], table["features"], planned["config"]["label"]) == (600, 7, "label")
    assert len(repack(first, tmp_path / "out", fit_rows=300, bits=4)) == 600


@pytest.mark.runners
def test_from_an_object_store(first, tmp_path):
    with s3_server() as port, pointing_at(port):
        url = f"{make_bucket('s3', 'bucket')}/packed"
        for file in files.filesystem(first).walk(first):
            files.write_bytes(url + file.path.removeprefix(first), files.read_bytes(file.path))
        assert pa.table(RowStore(url)) == pa.table(RowStore(first))
        assert pa.table(repack(url, tmp_path / "a", bits=4)) == pa.table(repack(first, tmp_path / "b", bits=4))
