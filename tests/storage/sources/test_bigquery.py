"""Google's client against a stand-in for the Storage Read API."""

import json
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from google.auth.exceptions import DefaultCredentialsError

from featpack.pipeline import Config, run
from featpack.quantization import DataError, FeatpackError
from featpack.storage import Output, RowStore
from featpack.storage.errors import StoreError, StoreUnavailableError
from featpack.storage.sources.bigquery import client
from support.bigquery import CODE, serving
from support.data import normal, vectors, write_shards
from support.inputs import SPARK_VECTOR, read
from support.jobs import command, pack

pytestmark = pytest.mark.slow
NAME = "shop-prod.features.users"
NOW = datetime.now(UTC)
EARLIER, LATER = NOW - timedelta(hours=2), NOW - timedelta(hours=1)


def users(rows=600, first_id=0):
    x, ids = normal(rows, 6, seed=first_id).astype(np.float64), first_id + np.arange(rows)
    columns = {"id": ids, "day": ids // 200, "note": [f"n{id}" for id in ids], "age": x[:, 0], "emb": vectors(x[:, 1:])}
    return pa.table(columns)


@pytest.fixture
def service():
    with serving() as service:
        yield service


@pytest.fixture
def url(service):
    return service.write(NAME, users(), EARLIER)


def job(url, output, **options):
    run(Config(input=url, output=output, **{"id": "id", "workers": 2, **options}))
    return RowStore(output)


def ids(store):
    return sorted(store.take(["id"])["id"].to_pylist())


def by_id(store):
    return store.fit.fit_id, store.packed(store.rows_of(ids(store))).tobytes()


def session_of(request):
    return request.read_stream.partition("/streams/")[0]


@pytest.mark.parametrize("options", [{"bits": 4}, {"scheme": "means", "bits": 2, "label": "day"}])
def test_the_same_rows_give_the_same_fit_and_bytes_as_parquet(service, url, tmp_path, options):
    store = job(url, tmp_path / "bq", **options)
    assert by_id(store) == by_id(pack(tmp_path, users(), id="id", **options))
    assert store.take(["id", "day", "note"]).sort_by("id") == users().select(["id", "day", "note"])
    assert len(store.shards) == 2 and len({session_of(request) for request in service.reads}) == 1


def test_types_and_batches(service):
    table = {
        "id": [1, 2, 3],
        "price": pa.array([Decimal("1.5"), None, Decimal("0.000000001")], pa.decimal128(38, 9)),
        "at": pa.array([NOW] * 3, pa.timestamp("us", "UTC")),
        "user": [{"age": 3.5, "town": "a"}, None, {"age": None, "town": "b"}],
        "spark": pa.array([{"type": 0, "size": 2, "indices": [1], "values": [4.0]}] * 3, SPARK_VECTOR),
        "text": ["[0.5, 1.5]"] * 3,
    }
    url = service.write(NAME, table)
    got = read(url, batch_rows=1)
    rows = got.table.sort_by("id").to_pydict()
    assert (rows["user.age"], rows["user.town"]) == ([3.5, None, None], ["a", None, "b"])
    assert (rows["price"], rows["at"], rows["spark"]) == (table["price"].to_pylist(), [NOW] * 3, [[0, 4]] * 3)
    assert got.unread_vectors == {"text": ""} and read(url, features=("text",)).columns["text"] == [[0.5, 1.5]] * 3


@pytest.mark.parametrize(("sent", "wanted", "sizes"), [(10, 64, {60, 30}), (100, 40, {40, 20, 10})])
def test_batches_are_joined_or_cut_to_the_size_asked_for(service, url, sent, wanted, sizes):
    service.batch_rows = sent
    assert set(map(len, read(url, batch_rows=wanted).table.to_batches())) == sizes


def test_an_empty_array_is_a_missing_vector_only_in_a_feature(service, tmp_path):
    lists = [[1.0, 2.0], [], [3.0, 4.0]]
    table = {"id": [1, 2, 3], "emb": lists, "user": [{"v": row} for row in lists], "tags": [[7], [], [8, 9]]}
    store = job(service.write(NAME, table), tmp_path / "out")
    rows = store.rows_of([1, 2, 3])
    assert np.isnan(store.decode(rows)).tolist() == [[False] * 4, [True] * 4, [False] * 4]
    assert store.take(["tags"], rows)["tags"].to_pylist() == table["tags"]
    service.write(NAME, table | {"emb": [[1.0, 2.0], [5.0], [3.0, 4.0]]})
    service.streams = 1
    with pytest.raises(DataError, match=rf"bq://{NAME}, row \d .* column 'emb': the vector has 1 values, not 2"):
        job(f"bq://{NAME}", tmp_path / "bad")


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"drop": ["note", "user.town"]}, ["id", "day", "age", "emb", "user.score"]),
        ({"keep": ["day"]}, ["id", "day", "age", "emb", "user.score"]),
        ({"features": ["e*"], "keep": ["id"], "label": "day"}, ["id", "day", "emb"]),
    ],
)
def test_only_the_needed_columns_are_requested(service, tmp_path, capsys, options, columns):
    nested = pa.array([{"town": "a", "score": row / 7} for row in range(600)])
    store = job(service.write(NAME, users().append_column("user", nested)), tmp_path / "out", **options)
    assert list(service.sessions[-1].read_session.read_options.selected_fields) == columns
    assert {session_of(request)[-2:] for request in service.reads} == {"s1"}
    assert sorted(store.to_reader().schema.names) == sorted(columns)
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_the_filter_and_the_snapshot_are_sent_and_recorded(service, url, tmp_path, capsys):
    service.write(NAME, users(100, 1000), LATER)
    snapshot = EARLIER.astimezone(datetime.fromisoformat("2000-01-01T00:00+09:00").tzinfo)
    store = job(url, tmp_path / "out", snapshot=snapshot, where="day = 1", drop=["day"], billing_project="payer")
    assert ids(store) == list(range(200, 400)) and {request.parent for request in service.sessions} == {
        "projects/payer"
    }
    version = EARLIER.isoformat().replace("+00:00", "Z")
    pinned = {"kind": "bigquery", "table": url, "version": version, "filter": "day = 1"}
    assert store.table.entry.runs[0].source == pinned
    assert version in command(capsys, "inspect", tmp_path / "out").out
    for spelling in (version, f"{EARLIER:%Y-%m-%d %H:%M:%S.%f} UTC", EARLIER.replace(tzinfo=None).isoformat()):
        assert len(read(url, snapshot=spelling).table) == 600
    assert len(read(url).table) == 100


def test_a_filter_that_leaves_most_streams_empty(service, url, tmp_path):
    service.streams, service.shuffles = 200, False
    assert ids(job(url, tmp_path / "out", where="id BETWEEN 30 AND 32", drop=["note"], workers=1)) == [30, 31, 32]


def test_an_empty_table(service, tmp_path):
    with pytest.raises(DataError, match=f"the input has no rows: bq://{NAME}"):
        job(service.write(NAME, users()[:0]), tmp_path / "out")


def test_a_write_during_the_job_is_not_read(service, url, tmp_path):
    service.before_batch = lambda *_: service.write(NAME, users(50, 1000)) and None
    assert ids(job(url, tmp_path / "out")) == list(range(600))
    assert len({str(request.read_session.table_modifiers) for request in service.sessions}) == 1


@pytest.mark.parametrize("failure", [(CODE.UNAVAILABLE, "gone"), (CODE.INTERNAL, "Received RST_STREAM")])
def test_a_broken_stream_resumes_at_its_offset(service, url, tmp_path, failure):
    whole = by_id(job(url, tmp_path / "whole"))
    service.reads.clear()
    service.before_batch = lambda request, offset: failure if offset > request.offset else None
    assert by_id(job(url, tmp_path / "out")) == whole
    assert {request.offset for request in service.reads} == {0, 64, 128}


def test_another_failure_of_a_stream_retries_its_unit(service, url, tmp_path):
    failures = [(CODE.INTERNAL, "backend error")]
    service.before_batch = lambda _, offset: failures.pop() if offset == 128 and failures else None
    assert ids(job(url, tmp_path / "out", drop=["note"], features=["age"])) == list(range(600)) and not failures


def test_a_service_that_stays_down_is_given_up(service, url, monkeypatch):
    monkeypatch.setattr(client, "RETRY", client.RETRY.with_timeout(0.1))
    service.before_batch = lambda _, offset: (CODE.UNAVAILABLE, "no backend") if offset else None
    with pytest.raises(StoreUnavailableError, match=r"no backend\)\. Try again later"):
        read(url)


def fail_in_the_last_stream_of_pass_2(service, action):
    """Pass 1 reads every stream once, so the second reading of the last one comes after a shard is complete."""

    def before_batch(request, offset):
        is_last = request.read_stream.endswith("/3") and offset == 128
        if is_last and sum(seen.read_stream == request.read_stream for seen in service.reads) == 2:
            service.before_batch = None
            return action()

    service.before_batch = before_batch


TWO_SHARDS = {"workers": 1, "num_shards": 2, "drop": ["note"]}


def test_with_a_snapshot_a_stopped_job_resumes_in_its_session_and_a_finished_one_returns(service, url, tmp_path):
    fail_in_the_last_stream_of_pass_2(service, lambda: (CODE.PERMISSION_DENIED, "revoked"))
    with pytest.raises(FeatpackError, match="revoked"):
        job(url, tmp_path / "out", snapshot=LATER, **TWO_SHARDS)
    service.reads.clear()
    for _ in range(2):
        assert ids(job(url, tmp_path / "out", snapshot=LATER, **TWO_SHARDS)) == list(range(600))
        assert [request.read_stream[-12:] for request in service.reads] == ["s1/streams/2", "s1/streams/3"]
        assert len(service.sessions) == 2


@pytest.mark.parametrize("snapshot", [None, LATER], ids=["now", "earlier"])
def test_after_a_session_expires_the_same_command_starts_again_in_another(service, url, tmp_path, snapshot):
    service.lifetime = timedelta(minutes=1)
    fail_in_the_last_stream_of_pass_2(service, service.expire)
    with pytest.raises(FeatpackError, match=r"the read session expired .* starts again from the first row"):
        job(url, tmp_path / "out", snapshot=snapshot, **TWO_SHARDS)
    assert list(tmp_path.glob("out/jobs/*/0/receipts/*")) and not (tmp_path / "out/manifest.json").exists()
    assert ids(job(url, tmp_path / "out", snapshot=snapshot, **TWO_SHARDS)) == list(range(600))
    assert len(service.sessions) == 4


def test_any_refusal_after_the_end_of_a_session_is_its_expiry(service, url):
    service.before_batch = lambda *_: (CODE.NOT_FOUND, "no such stream")
    with pytest.raises(StoreError, match="no such stream"):
        read(url)
    service.lifetime = timedelta(0)
    with pytest.raises(StoreError, match="the read session expired"):
        read(url)


def test_appends_by_filter(service, url, tmp_path):
    out = tmp_path / "out"
    for day in (0, 1, 1):
        job(url, out, append=True, where=f"day = {day}", snapshot=LATER)
    assert ids(RowStore(out)) == list(range(400)) and len(service.sessions) == 4
    service.write(NAME, users(700))
    now = {"append": True, "snapshot": datetime.now(UTC)}
    with pytest.raises(DataError, match=r"has packed the rows where day = 1 as of .* --run-name"):
        job(url, out, **now)
    for _ in range(2):
        assert ids(job(url, out, where="day >= 2", run_name="rest", **now)) == list(range(700))
    service.write(NAME, users(800))
    store = job(url, out, append=True, where="day >= 2", run_name="rest", snapshot=datetime.now(UTC))
    assert ids(store) == list(range(800)) and "replaced" not in json.dumps(store.table.quality()["warnings"])


def test_space_around_a_filter_does_not_make_it_another(service, url, tmp_path):
    job(url, tmp_path / "out", where="day = 1")
    with pytest.raises(DataError, match="has packed the rows where day = 1 as of"):
        job(url, tmp_path / "out", where=" day = 1\n", append=True)


def test_an_append_after_the_whole_table_needs_a_filter_and_a_later_time(service, url, tmp_path):
    job(url, out := tmp_path / "out", snapshot=LATER)
    service.write(NAME, users(700))
    now = datetime.now(UTC)
    for options in ({"snapshot": now}, {"snapshot": LATER, "where": "day = 0"}):
        with pytest.raises(DataError, match="has packed all rows"):
            job(url, out, append=True, **options)
    assert ids(job(url, out, append=True, snapshot=now, where="id >= 600")) == list(range(700))
    assert len(job(url, out, append=True, snapshot=datetime.now(UTC), allow_duplicates=True)) == 800


def test_a_table_and_files_are_appended_to_each_other(service, tmp_path, capsys):
    pack(tmp_path, users(), id="id")
    assert ids(job(service.write(NAME, users(100, 600)), tmp_path / "out", append=True)) == list(range(700))
    assert ids(job(write_shards(tmp_path / "more", users(50, 700)), tmp_path / "out", append=True)) == list(range(750))
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_fit_rows_reads_a_stream_for_the_sample_and_then_once(service, tmp_path):
    service.streams, service.batch_rows = 16, 100
    url = service.write(NAME, users(32_000))
    store = job(url, tmp_path / "out", fit_rows=4000, drop=["note"], bits=4)
    assert ids(store) == list(range(32_000)) and store.table.entry.fit_rows >= 4000
    assert sum(request.read_stream.endswith("/7") for request in service.reads) == 2


def test_plan(service, url, capsys):
    planned = command(capsys, "plan", "--input", url, "--id", "id", "--where", "day < 2", "--workers", 1, "--json")
    (table,) = planned.json["tables"].values()
    assert (table["rows"], table["features"], planned.json["config"]["where"]) == (400, 6, "day < 2")


def test_verify_compares_within_the_session_and_refuses_after_it(service, url, tmp_path, capsys):
    job(url, out := tmp_path / "out")
    assert command(capsys, "verify", out, "--source").status == 0
    assert "without a path" in command(capsys, "verify", out, "--source", url).err
    for name, rows in service.rows.items():
        service.rows[name] = rows.set_column(3, "age", pc.negate(rows["age"]))
    assert "column 'age': the value encodes differently" in command(capsys, "verify", out, "--source").err
    service.lifetime = timedelta(minutes=1)
    job(url, out, overwrite=True)
    refused = command(capsys, "verify", out, "--source")
    assert refused.status == 2 and "in another order" in refused.err and command(capsys, "verify", out).status == 0


@pytest.mark.parametrize(
    ("flags", "refusal", "status", "expected"),
    [
        (["--input", "bq://shop-prod.features.user"], None, 2, "there was no such table"),
        (["--input", "bq://features.users"], None, 2, "bq://PROJECT.DATASET.TABLE"),
        (["--input", f"bq://me:secret@{NAME}"], None, 2, "holds a password"),
        (["--input", f"bq://{NAME}", "data"], None, 2, "read alone"),
        (["--snapshot", NOW - timedelta(days=1)], None, 2, "there was no such table at"),
        (["--snapshot", "2020-01-01"], None, 2, "Invalid snapshot time"),
        (["--snapshot", NOW + timedelta(days=1)], None, 2, "in the future"),
        (["--snapshot", "12"], None, 2, "is a time, such as"),
        (["--where", "dya = 1"], None, 2, "--where a SQL condition"),
        (["--where", "RAND() < 0.1"], None, 2, "RAND would pick other rows"),
        (["--where", "day < CURRENT_DATETIME()"], None, 2, "Write its value instead"),
        (["--where", "day = 9"], None, 3, "the input has no rows"),
        (["--label", "dya"], None, 2, "Did you mean 'day'"),
        (["--id-file", "ids.txt"], None, 2, "goes by row order"),
        ([], (CODE.PERMISSION_DENIED, "lacks 'bigquery.readsessions.create'"), 1, "Read Session User"),
        ([], (CODE.UNAUTHENTICATED, "token expired"), 1, "application-default login"),
        ([], (CODE.INVALID_ARGUMENT, "non-table entities cannot be read"), 2, "rather than a view"),
    ],
)
def test_a_mistake_is_a_clear_error_before_anything_is_written(
    service, url, tmp_path, capsys, flags, refusal, status, expected
):
    service.refusal = refusal
    done = command(
        capsys, "run", "--output", tmp_path / "out", *([] if "--input" in flags else ["--input", url]), *flags
    )
    assert (done.status, expected in done.err) == (status, True), done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["example.com:shop.features.users", "shop:features.users 2", "123.features.users"])
def test_other_spellings_of_a_name(service, name):
    service.write(name.replace("shop:", "shop."), users(5))
    assert len(read(f"bq://{name}").table) == 5


def test_without_credentials(service, url, tmp_path, capsys, monkeypatch):
    def connect(*_):
        raise DefaultCredentialsError("Your default credentials were not found.")

    monkeypatch.setattr(client, "_connect", connect)
    done = command(capsys, "run", "--input", url, "--output", tmp_path / "out")
    assert done.status == 1 and "application-default login" in done.err and not (tmp_path / "out").exists()


def test_without_the_extra_an_output_still_opens(service, url, tmp_path, capsys, monkeypatch):
    job(url, tmp_path / "old")
    monkeypatch.delitem(sys.modules, client.__name__)
    monkeypatch.setitem(sys.modules, "google.cloud.bigquery_storage_v1", None)
    done = command(capsys, "run", "--input", url, "--output", tmp_path / "out")
    assert done.status == 2 and "pip install 'featpack[bigquery]'" in done.err and not (tmp_path / "out").exists()
    table = Output(tmp_path / "old").table()
    assert table.run_input(table.entry.runs[0]).source.pinned() == table.entry.runs[0].source


def test_nothing_of_the_connection_is_stored(service, url, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "secret-key.json"))
    job(url, tmp_path / "out")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.json"))
    assert NAME.encode() in stored and b"secret-key" not in stored and b"127.0.0.1" not in stored


@pytest.mark.slow
def test_worker_processes_read_the_drivers_session(service, url, tmp_path):
    store = job(url, tmp_path / "out", beam={"direct_running_mode": "multi_processing"})
    assert ids(store) == list(range(600)) and len(service.sessions) == 2
