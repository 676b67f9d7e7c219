"""`rows`, `runs`, `where`, `duplicates` and `split` of a `PackedDataset`."""

import gc
import itertools
import pickle
import shutil
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError
from featpack.reader import PackedDataset
from featpack.reader.loading import scan
from featpack.storage import DuplicateIdError, ManifestError, Output, RowIndexError
from featpack.storage.access import mapping, streamed_store
from featpack.storage.filesystems.remote_file import RemoteFile
from support.data import write_shards
from support.stores import make_bucket, pointing_at, s3_server, upload
from support.training import pack, pack_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# The second run repeats a third of the first one's ids, and the third repeats ids of both and of its own.
RUNS = {"01-30": np.arange(600), "01-31": np.arange(400, 1000), "02-01": np.arange(600) % 500 * 3}
ID = np.concatenate(list(RUNS.values()))
ROW = np.arange(len(ID))
COUNTRY = np.array(["jp", "us", None, "de", "jp"])[(ROW + ROW // 600) % 5]
IS_JP, JP = COUNTRY == "jp", pc.field("country") == "jp"
LISTED = np.random.default_rng(0).integers(0, 1800, 700)


def latest(stop=1800):
    return np.isin(ROW, list(dict(zip(ID[:stop], ROW, strict=False)).values()))


def append(folder, name, ids, first_row, **options):
    """The only feature is the row's number."""
    rows = first_row + np.arange(len(ids))
    columns = {"id": ids, "own": rows.astype(np.float32), "row": rows, "country": pa.array(COUNTRY[rows], pa.string())}
    columns["late"] = pa.array(rows, mask=rows == 1799)
    source = write_shards(folder / f"in-{name}-{first_row}", columns)
    run(Config(input=source, output=folder / "out", append=True, run_name=name, id="id", raw=["own"], **options))
    return folder / "out"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("arrow", "parquet", "tfrecord")}
    for shards, folder in folders.items():
        for index, (name, ids) in enumerate(RUNS.items()):
            append(folder, name, ids, 600 * index, format=shards, num_shards=4)
    return {name: folder / "out" for name, folder in folders.items()}


@pytest.fixture(params=["arrow", "parquet", "tfrecord"])
def output(request, outputs, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(outputs[request.param], tmp_path / "out", ignore=shutil.ignore_patterns(".cache"))


def rows_of(batches):
    found = []
    for batch in batches:
        assert (
            torch.equal(batch["x"][:, 0].long(), batch["row"])
            and batch["id"].tolist() == ID[batch["row"].numpy()].tolist()
        )
        found += batch["row"].tolist()
    return found


CHOICES = {
    "list": ({"rows": torch.from_numpy(LISTED)}, LISTED),
    "mask": ({"rows": torch.from_numpy(ROW % 7 == 3)}, ROW[3::7]),
    "slice": ({"rows": slice(140, -500, 3)}, ROW[140:-500:3]),
    "reversed": ({"rows": slice(None, 1500, -1)}, ROW[:1500:-1]),
    "run": ({"runs": "01-31"}, ROW[600:1200]),
    "globs": ({"runs": ["02-*", "*-30", "02-01"]}, np.r_[:600, 1200:1800]),
    "where": ({"where": JP}, ROW[IS_JP]),
    "null is not true": ({"where": ~JP & (pc.field("id") > 5)}, ROW[np.isin(COUNTRY, ["us", "de"]) & (ID > 5)]),
    "constant": ({"where": pc.scalar(True)}, ROW),
    "latest": ({"duplicates": "latest"}, ROW[latest()]),
    "latest of some runs": ({"duplicates": "latest", "runs": ["01-*"]}, ROW[latest(1200)]),
    "latest, then where": ({"duplicates": "latest", "where": JP}, ROW[latest() & IS_JP]),
    "all": (
        {"rows": LISTED, "runs": ["01-*"], "duplicates": "latest", "where": JP},
        LISTED[(latest(1200) & IS_JP)[LISTED]],
    ),
    "no rows": ({"rows": []}, ROW[:0]),
    "no match": ({"where": pc.field("country") == "fr"}, ROW[:0]),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_the_chosen_rows_come_in_order_or_shuffled(output, choice):
    options, expected = CHOICES[choice]
    for stream in (False, True):
        dataset = PackedDataset(output, 50, False, stream=stream, buffer_bytes=12_000, **options)
        assert dataset.num_rows == len(expected) and len(dataset) == -(-len(expected) // 50)
        assert rows_of(dataset) == expected.tolist()
        shuffled = rows_of(dataset.with_options(shuffle=True))
        assert sorted(shuffled) == sorted(expected) and (not shuffled or shuffled != expected.tolist())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["list", "latest, then where"])
def test_ranks_workers_and_resuming(outputs, choice, stream):
    options = CHOICES[choice][0] | {"stream": stream, "buffer_bytes": 12_000, "world_size": 3}

    def part(rank, **more):
        return PackedDataset(outputs["parquet"], 16, rank=rank, **options, **more).split(0.9, 0.1)[0]

    exact = [rows_of(part(rank, remainder="exact")) for rank in range(3)]
    whole = PackedDataset(outputs["arrow"], **CHOICES[choice][0]).split(0.9, 0.1)[0]
    assert sorted(itertools.chain(*exact)) == sorted(rows_of(whole))
    padded = [part(rank) for rank in range(3)]
    assert {len(rows_of(dataset)) for dataset in padded} == {-(-whole.num_rows // 3)}

    padded[0].set_epoch(2)
    padded[1].set_epoch(2)
    expected, restarted = rows_of(padded[1]), part(1)
    assert expected != rows_of(restarted)
    restarted.load_state_dict(padded[0].state_dict(taken=0) | {"step": 3})
    assert rows_of(DataLoader(restarted, batch_size=None, num_workers=2)) == expected[48:]


@pytest.mark.slow
def test_spawned_workers_share_the_selection(outputs):
    dataset = PackedDataset(outputs["parquet"], 50, where=JP, runs="01-*").split(0.5, 0.5)[1]
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    assert rows_of(loader) == rows_of(dataset) and dataset._source.selection._masks.is_shared()


def test_a_state_of_other_rows_is_refused(outputs):
    output = outputs["arrow"]
    even, odd = (PackedDataset(output, rows=slice(first, None, 2)) for first in (0, 1))
    pairs = [
        (even, odd),
        (PackedDataset(output, runs="01-30"), PackedDataset(output, runs="01-31")),
        (PackedDataset(output, rows=[1, 2]), PackedDataset(output, rows=[2, 1])),
        (PackedDataset(output), PackedDataset(output, rows=ROW[::-1])),
        (PackedDataset(output, rows=ROW[::-1]), PackedDataset(output)),
    ]
    for saved, other in pairs:
        with pytest.raises(ConfigError, match="saved with selection="):
            other.load_state_dict(saved.state_dict())


@pytest.mark.filterwarnings("error")
def test_an_append_moves_no_id_and_leaves_other_runs_resumable(tmp_path):
    def ids(dataset):
        return {value for batch in dataset for value in batch["id"].tolist()}

    output = append(tmp_path, "01-30", RUNS["01-30"], 0)
    before, day = PackedDataset(output).split(0.5, 0.3, 0.2, seed=3), PackedDataset(output, 50, runs="01-30", where=JP)
    expected, state, pickled = rows_of(day), day.state_dict(taken=2), pickle.dumps(day)
    append(tmp_path, "01-31", np.random.default_rng(0).permutation(600) + 300, 600, num_shards=3)
    after = PackedDataset(output).split(0.5, 0.3, 0.2, seed=3)
    assert [ids(part) for part in before] == [ids(part) & set(range(600)) for part in after]
    assert sum(len(ids(part)) for part in after) == 900 and sum(part.num_rows for part in after) == 1200
    day = PackedDataset(output, 50, runs="01-30", where=JP)
    day.load_state_dict(state)
    assert rows_of(day) == expected[100:] and rows_of(pickle.loads(pickled)) == expected
    append(tmp_path, "01-30", RUNS["01-30"], 600)
    with pytest.raises(ManifestError, match="was replaced"):
        pickle.loads(pickled)


def test_a_split_is_even_and_the_same_in_every_release(tmp_path):
    dataset = PackedDataset(pack_numbered(tmp_path, 70_003), 100_000, False, columns=["id"])

    def ids(part):
        return set(next(iter(part))["id"].tolist())

    train, held_out = dataset.split(0.8, 0.2, seed=0)
    assert sorted(ids(held_out))[:6] == [1007, 1010, 1015, 1017, 1018, 1023]
    assert abs(held_out.num_rows / 70_003 - 0.2) < 0.005 and ids(train) | ids(held_out) == ids(dataset)
    assert abs(len(ids(held_out) & ids(dataset.split(0.8, 0.2, seed=1)[1])) / 70_003 - 0.04) < 0.003
    assert abs(train.split(0.5, 0.5, seed=0)[0].num_rows / train.num_rows - 0.5) < 0.007


def test_strings_uuids_and_other_columns_split_filter_and_lose_duplicates(tmp_path):
    names = [f"user-{number % 50}" for number in range(200)]
    columns = {"id": pa.array([uuid.UUID(int=number % 150).bytes for number in range(200)], pa.uuid())}
    columns |= {"a": np.arange(200.0), "user": pa.array(names).dictionary_encode(), "n": np.arange(200)}
    columns |= {"view": pa.array(names, pa.string_view()), "sometimes": [None, *range(1, 100)] * 2}
    output = pack(tmp_path, columns, id="id")

    def values(dataset, name="n"):
        return [value for batch in dataset for value in np.asarray(batch[name]).tolist()]

    dataset = PackedDataset(output, shuffle=False)
    first, second = (values(part, "user") for part in dataset.split(0.2, 0.8, by="user"))
    assert first[:4] == ["user-3", "user-10", "user-17", "user-20"]
    assert not set(first) & set(second) and len(first + second) == 200
    assert values(dataset.split(0.2, 0.8, by="view")[0], "user") == first
    assert sorted(values(part, "sometimes").count(None) for part in dataset.split(0.5, 0.5, by="sometimes")) == [0, 2]
    chosen = values(dataset.split(0.5, 0.5)[0])
    assert chosen and [n + 150 for n in chosen if n < 50] == [n for n in chosen if n >= 150]
    assert values(PackedDataset(output, shuffle=False, duplicates="latest")) == list(range(50, 200))
    where = pc.ends_with(pc.field("user"), "-7") & (pc.field("view") != "")
    assert values(PackedDataset(output, shuffle=False, where=where)) == [7, 57, 107, 157]


def test_a_shard_is_filtered_in_chunks_of_any_size(tmp_path, monkeypatch):
    output = pack(tmp_path, {"id": np.arange(700) % 555, "v": np.zeros(700), "n": np.arange(700)}, id="id")
    batches = scan.column_batches

    def in_thirteens(*arguments):
        return (batch[start : start + 13] for batch in batches(*arguments) for start in range(0, len(batch), 13))

    monkeypatch.setattr(scan, "column_batches", in_thirteens)
    monkeypatch.setattr(scan, "_CHUNK_ROWS", 30)
    (batch,) = PackedDataset(output, 700, False, duplicates="latest", where=pc.bit_wise_and(pc.field("n"), 3) == 1)
    assert batch["n"].tolist() == list(range(145, 700, 4))


def remove_shards(output, keep):
    for index, shard in enumerate(Output(output).table().entry.shards):
        if index not in keep:
            (output / shard.path).unlink()


@pytest.mark.parametrize("stream", [False, True])
def test_shards_without_a_chosen_row_may_be_absent(output, stream):
    remove_shards(output, keep=range(8, 12))
    dataset = PackedDataset(output, runs="02-01", where=JP, duplicates="latest", stream=stream)
    assert sorted(rows_of(itertools.chain(*dataset.split(0.5, 0.5)))) == ROW[IS_JP & latest() & (ROW >= 1200)].tolist()
    assert sorted(rows_of(PackedDataset(output, rows=[1799, 1200], stream=stream))) == [1200, 1799]


@pytest.mark.parametrize("output", ["parquet", "tfrecord"], indirect=True)
def test_a_filter_reads_each_shard_once_on_a_machine(output):
    def parts(where):
        return [rows_of(part) for part in PackedDataset(output, where=where).split(0.5, 0.5)]

    where = pc.field("row") >= 1500
    expected = parts(where)
    damaged, *_ = output.glob(".cache/*.rows")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x55")
    assert parts(where) == expected != parts(pc.field("row") >= 1501)
    for path in output.glob(".cache/*.rows"):
        assert path.stat().st_size < 100
    remove_shards(output, keep=range(9, 12))
    assert parts(where) == expected


def test_a_python_function_is_not_cached(outputs):
    limit = [10]
    doc, types = {"summary": "", "description": ""}, {"x": pa.int64()}
    pc.register_scalar_function(lambda _, x: pc.less(x, limit[0]), "below_limit", doc, types, pa.bool_())
    where = pc.Expression._call("below_limit", [pc.field("row")])
    assert PackedDataset(outputs["parquet"], where=where).num_rows == 10
    limit[0] = 20
    assert PackedDataset(outputs["parquet"], where=where).num_rows == 20


@pytest.mark.parametrize("rows", [np.arange(6400) % 20 == 0, np.random.default_rng(0).permutation(6400)[:640]])
def test_a_thin_stream_keeps_few_copies_and_makes_each_about_once(many_shards, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path))
    monkeypatch.setattr(streamed_store, "_MIN_IDLE_BYTES", 0)
    copied, copy = [], mapping._copy
    monkeypatch.setattr(mapping, "_copy", lambda *arguments: copied.append(copy(*arguments)))
    table = Output(many_shards).table()
    dataset = PackedDataset(many_shards, 2, rows=rows, buffer_bytes=mapping.mapped_bytes(table, table.entry.shards[0]))
    assert max(len(list(tmp_path.rglob("*.shard"))) for _ in dataset) <= 24 and 64 <= len(copied) <= 70
    del dataset
    gc.collect()
    assert not list(tmp_path.rglob("*.shard"))


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    return pack_numbered(tmp_path_factory.mktemp("many"), 6400, format="parquet", num_shards=64)


def test_a_column_has_one_type_in_all_runs(output):
    assert isinstance(next(iter(PackedDataset(output, runs="01-30")))["late"], list)


def test_repeated_ids_can_be_an_error(outputs):
    assert PackedDataset(outputs["arrow"], runs="01-31", duplicates="error").num_rows == 600
    with pytest.raises(DuplicateIdError, match="the id 400 is a duplicate"):
        PackedDataset(outputs["arrow"], runs="01-*", duplicates="error")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": [0, 1800]}, RowIndexError, "row 1800 is out of range"),
        ({"rows": [-1]}, RowIndexError, "row -1 is out of range"),
        ({"rows": [True, False]}, RowIndexError, "a mask of 1,800 booleans"),
        ({"rows": [0.5]}, RowIndexError, "not float64"),
        ({"rows": 100}, RowIndexError, "not 100"),
        ({"rows": [[1], [2, 3]]}, RowIndexError, "rows must be"),
        ({"runs": ["01-30", "01-32"]}, ConfigError, "matches '01-32'. Did you mean .* 01-30, 01-31, 02-01"),
        ({"runs": [20260130]}, ConfigError, "as strings"),
        ({"where": "country = 'jp'"}, ConfigError, r"such as pc.field\('country'\)"),
        ({"where": pc.field("own") > 1}, ConfigError, r"there is no .*own.* country \(string\).* no features"),
        ({"where": pc.field("id") == "7"}, ConfigError, r"no kernel .* id \(int64\)"),
        ({"where": pc.field("id") + 1}, ConfigError, "gives int64"),
        ({"where": pc.field(0) == 1}, ConfigError, "by its name"),
        ({"where": pc.scalar(1) / pc.field("id") == 1}, ConfigError, "fails on a row of .*arrow: divide by zero"),
        ({"duplicates": "first"}, ConfigError, "duplicates must be"),
    ],
)
def test_a_bad_choice_is_named(outputs, options, error, message):
    with pytest.raises(error, match=message):
        PackedDataset(outputs["arrow"], **options)


def test_a_bad_split_is_named(tmp_path):
    output = pack(tmp_path, {"a": np.arange(9.0), "flag": [True] * 9})
    dataset = PackedDataset(output)
    for fractions in [(), (0.8,), (0.8, 0.1), (80, 20), (1.2, -0.2), ([0.5, 0.5],), (float("nan"), 1)]:
        with pytest.raises(ConfigError, match="add up to 1"):
            dataset.split(*fractions)
    for options, message in ({}, "without --id.* by="), ({"by": "flg"}, "mean 'flag'"), ({"by": "flag"}, "holds bool"):
        with pytest.raises(ConfigError, match=message):
            dataset.split(0.5, 0.5, **options)
    with pytest.raises(ConfigError, match="needs ids"):
        PackedDataset(output, duplicates="latest")


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as port, pointing_at(port):
        yield make_bucket("s3", "which-rows")


@pytest.mark.runners
def test_a_remote_table_is_fetched_only_where_needed(bucket, output, tmp_path, monkeypatch):
    remote, opened, open_remote = upload(output, f"{bucket}/{tmp_path.name}"), [], RemoteFile.of
    monkeypatch.setattr(RemoteFile, "of", lambda file, fetch: opened.append(file.path) or open_remote(file, fetch))
    shards = [f"{remote}/{shard.path}" for shard in Output(output).table().entry.shards]

    def train(folder):
        options = {"runs": "01-*", "where": JP, "duplicates": "latest", "stream": True}
        return PackedDataset(folder, 50, **options).split(0.8, 0.2)[0]

    train(remote)
    assert set(opened) & set(shards) == set(shards[:8]) and not list(tmp_path.rglob("*.shard"))
    opened.clear()
    dataset = train(remote)
    assert not set(opened) & set(shards)
    expected = rows_of(train(output))
    assert rows_of(DataLoader(dataset, batch_size=None, num_workers=2)) == expected
    assert expected and set(expected) < set(ROW[latest(1200) & IS_JP])
