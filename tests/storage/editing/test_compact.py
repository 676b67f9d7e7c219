import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from featpack.pipeline import compact, delete
from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import Output, RowStore, pack
from featpack.storage.tools.describe import describe
from support.editing import FORMATS, HERE, add, assert_whole, contents, ids_of, rows_with, runs_of, three_days
from support.operations import day, featpack, snapshot


@pytest.fixture
def out(tmp_path):
    return three_days(tmp_path)


def shard_rows(output):
    return [shard.rows for shard in Output(output).table().entry.shards]


def chosen(output, **options):
    return [
        key for batch in PackedDataset(output, shuffle=False, batch_size=64, **options) for key in batch["id"].tolist()
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_small_shards_merge_across_runs_which_keep_their_names(tmp_path, format):
    out = three_days(tmp_path, format=format)
    before, size = contents(out), 3 * Output(out).table().entry.shards[0].arrow_bytes + 20
    files = snapshot(out)
    foreseen = featpack("compact", out, "--shard-size", size, "--dry-run")
    assert snapshot(out) == files and (foreseen["shards_replaced"], foreseen["shards_written"]) == (6, 2)
    assert featpack("compact", out, "--shard-size", size, "--workers", 2) == foreseen | {"dry_run": False}
    assert (
        shard_rows(out) == [60, 60]
        and contents(out) == before
        and runs_of(out) == dict.fromkeys(["d1", "d2", "d3"], 40)
    )
    assert compact(out, shard_size=size).shards_written == 0
    assert chosen(out, runs="d2") == list(range(200, 240))
    assert chosen(out, runs=["d1", "d3"], where=pc.field("label") == 0, rows=slice(30, 90)) == [
        130,
        133,
        136,
        139,
        300,
        303,
        306,
        309,
    ]
    add(out, "d2", day(9, 5, 250))
    assert shard_rows(out) == [40, 5, 40] and ids_of(out) == [*range(100, 140), *range(250, 255), *range(300, 340)]
    featpack("clean", out)
    assert_whole(out)


def test_full_shards_are_left_alone(tmp_path):
    out = tmp_path / "out"
    for number, rows in enumerate([10, 10, 300, 10, 300, 10, 10]):
        pack(day(number, rows), out, id="id", append=True)
    paths = {shard.path for shard in Output(out).table().entry.shards}
    compact(out, shard_size=Output(out).table().entry.shards[2].arrow_bytes * 2, **HERE)
    assert shard_rows(out) == [20, 300, 10, 300, 20]
    assert [shard.path in paths for shard in Output(out).table().entry.shards] == [0, 1, 1, 1, 0]
    store = RowStore(out)
    assert store.rows_of(ids_of(out)).tolist() == list(range(650))


def test_shards_of_one_run_merge_in_the_first_format_version(tmp_path):
    pack(day(1), tmp_path, id="id", num_shards=5)
    compact(tmp_path, format="parquet", **HERE)
    assert shard_rows(tmp_path) == [400] and Output(tmp_path).manifest.format_version == 1


def test_duplicates_are_judged_among_the_chosen_runs_alone(out):
    add(out, "again", rows_with([100, 200], 7))
    compact(out, **HERE)
    assert chosen(out, runs=["d1", "d2"], duplicates="error") == [*range(100, 140), *range(200, 240)]
    assert chosen(out, runs=["d1", "again"], duplicates="latest") == [*range(101, 140), 100, 200]


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "gigl", "bits": 2, "raw": ["b"]},
        {"sparse": ["sp"], "categorical": ["city"]},
        {"scheme": "trellis", "bits": 2},
    ],
    ids=["gigl", "sparse and categorical", "trellis"],
)
def test_every_format_holds_the_same_bytes(tmp_path, options):
    table = day(1, 60, 0, city=["x", "y", None] * 20)
    if "sparse" in options:
        table = table.append_column("sp", pa.array([{"indices": [row % 5], "values": [row / 3]} for row in range(60)]))
    pack(table, tmp_path, id="id", num_shards=2, **options)
    delete(tmp_path, ids=[3], **HERE)
    decoded, packed = pa.table(RowStore(tmp_path)), RowStore(tmp_path).packed(slice(None))
    for format in "tfrecord", "tfrecord-gzip", "parquet", "arrow":
        compact(tmp_path, format=format, **HERE)
        assert pa.table(RowStore(tmp_path)).equals(decoded) and np.array_equal(
            RowStore(tmp_path).packed(slice(None)), packed
        )
        assert (tmp_path / "schema.pbtxt").exists() == (options.get("scheme") == "gigl" and "tfrecord" in format)
        assert_whole(tmp_path, None)
        assert len(list(tmp_path.glob("part-*"))) == ("tfrecord" in format)
    assert pack(table.set_column(0, "id", pa.array(range(60, 120))), tmp_path, append=True).rows == 119


def test_lean_strips_an_output_as_its_jobs_would_have(tmp_path):
    out, lean = (
        three_days((tmp_path / name).mkdir() or tmp_path / name, scheme="pca", bits=2, lean=name == "lean")
        for name in ("full", "lean")
    )
    normalized = FeatureStore(out, normalize="quantile")[:]
    compact(out, lean=True, **HERE)
    assert not [path for path in out.rglob("*") if "summaries" in path.name]
    featpack("clean", out)
    assert {path.name for path in out.rglob("meta-*/*")} == {path.name for path in lean.rglob("meta-*/*")}
    assert Output(out).table().quality() == Output(lean).table().quality()
    assert np.array_equal(FeatureStore(out, normalize="quantile")[:], normalized)
    delete(out, ids=[100], **HERE)
    delete(out, runs="d3", **HERE)
    assert describe(Output(out))["lean"] and Output(out).table().quality()["rows"] == 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tfrecord"}, "'kept' holds double, which tf.Example cannot hold exactly. Use --format arrow"),
        ({"format": "orc"}, "--format must be one of"),
        ({"shard_size": "big"}, "--shard-size must be a size"),
        ({"bits": 4}, "bits"),
    ],
)
def test_refusals_write_nothing(tmp_path, options, message):
    pack({"a": [0.5, 1.5], "kept": [0.1, 0.2]}, tmp_path, keep=["kept"])
    files = snapshot(tmp_path)
    with pytest.raises(ConfigError, match=message):
        compact(tmp_path, **options)
    assert snapshot(tmp_path) == files
