"""gs:// against fake-gcs-server and s3:// against moto, each behind a proxy that can fail."""

import itertools
import multiprocessing
import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.csv
import pytest

from featpack import storage
from featpack.quantization.errors import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import Output, RowStore, ShardError
from featpack.storage.categories import counts, runs
from featpack.storage.filesystems import files, gcs, s3
from featpack.storage.job import commit
from featpack.storage.passes import write
from featpack.transforms import steps
from support.categories import by_frequency
from support.operations import SHARDS, assert_holds, before_call, count_calls, day, featpack, interrupt, pack, save
from support.stores import gcs_server, make_bucket, pointing_at, proxy_to, s3_server, upload

pytestmark = pytest.mark.runners


@pytest.fixture(scope="module", params=["gs", "s3"])
def server(request):
    with {"gs": gcs_server, "s3": s3_server}[request.param]() as port, proxy_to(port) as proxy:
        proxy.scheme = request.param
        yield proxy


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path / "cache"))
    server.fault = lambda method, path: None
    with pointing_at(server.server_port):
        yield server


@pytest.fixture
def bucket(proxy):
    return make_bucket(proxy.scheme, f"bucket-{secrets.token_hex(4)}")


@pytest.fixture
def source(bucket, tmp_path):
    return upload(save(tmp_path / "in", day(1)), f"{bucket}/in")


def once(fault, chosen):
    """A fault for the first request that `chosen` picks, and a list that has it once it has struck."""
    struck = []

    def decide(method, path):
        if not struck and chosen(method, path):
            struck.append(path)
            return fault

    return decide, struck


def test_files_are_written_listed_moved_and_deleted(bucket):
    system, odd = files.filesystem(bucket), f"{bucket}/a/é +%20?#.bin"
    for path in (odd, f"{bucket}/a/b/empty", f"{bucket}/ab"):
        files.write_bytes(path, b"" if path.endswith("empty") else b"first")
    assert {file.path: file.size for file in system.walk(f"{bucket}/a")} == {odd: 5, f"{bucket}/a/b/empty": 0}
    assert len(list(system.walk(bucket))) == 3 and list(system.walk(f"{bucket}/none")) == []
    assert system.stat(f"{bucket}/a") is system.stat(bucket) is None
    assert system.open(f"{bucket}/a/b/empty").read() == files.read_bytes(f"{bucket}/a/b/empty") == b""
    first = system.stat(odd)
    assert first.version == next(file for file in system.walk(bucket) if file.path == odd).version
    files.write_bytes(odd, b"other")
    assert system.stat(odd).version != first.version
    system.move(odd, f"{bucket}/moved")
    assert (files.read_if_present(odd), files.read_bytes(f"{bucket}/moved")) == (None, b"other")
    system.delete(odd)
    for use in (system.open, system.read, lambda path: system.move(path, f"{bucket}/moved")):
        with pytest.raises(FileNotFoundError):
            use(odd)


def test_a_failed_write_leaves_what_was_there(bucket):
    files.write_bytes(f"{bucket}/file", b"before")
    with pytest.raises(ZeroDivisionError), files.filesystem(bucket).create(f"{bucket}/file") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert files.read_bytes(f"{bucket}/file") == b"before"


def test_a_large_file_goes_up_in_parts_and_is_read_anywhere_in_few_requests(bucket, proxy):
    random, path = np.random.default_rng(0), f"{bucket}/large"
    content = random.bytes(40 * 2**20)
    proxy.fault, struck = once("refuse", lambda method, _: method == "PUT")
    files.write_bytes(path, content)
    assert struck
    with files.filesystem(path).open(path) as file:
        for start, size in [*random.integers(0, 300_000, (40, 2)).tolist(), (len(content) - 5, 10), (len(content), 1)]:
            assert file.read_at(size, start) == content[start : start + size]
        proxy.requests.clear()
        file.seek(0)
        assert b"".join(iter(lambda: file.read(50_000), b"")) == content
    assert len(proxy.requests) < 15


def test_an_open_file_never_mixes_two_versions(bucket):
    files.write_bytes(f"{bucket}/file", b"a" * 10**6)
    with files.filesystem(bucket).open(f"{bucket}/file") as file:
        file.read(10)
        files.write_bytes(f"{bucket}/file", b"b" * 10**6)
        with pytest.raises(OSError, match="/file"):
            file.read()


@pytest.mark.parametrize("start", [None, b"start"])
def test_of_writers_that_all_saw_the_same_content_the_store_lets_one_win(bucket, start, monkeypatch):
    system, path, together = files.filesystem(bucket), f"{bucket}/file", multiprocessing.Barrier(4)
    assert not system.swap(path, b"absent", b"new")
    if start:
        files.write_bytes(path, start)
    put_if = system.put_if
    monkeypatch.setattr(system, "put_if", lambda *arguments: (together.wait(60), put_if(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda writer: system.swap(path, start, b"%d" % writer), range(4)))
    assert sum(won) == 1 and files.read_bytes(path) == b"%d" % won.index(True)


@pytest.mark.parametrize("start", [None, b"start"])
def test_a_conditional_write_whose_answer_was_lost_counts_as_won(bucket, proxy, start):
    if start:
        files.write_bytes(f"{bucket}/file", start)
    proxy.fault, struck = once("lose", lambda method, _: method in ("PUT", "POST"))
    assert files.filesystem(bucket).swap(f"{bucket}/file", start, b"new")
    assert struck and files.read_bytes(f"{bucket}/file") == b"new"


def test_a_download_that_breaks_off_is_taken_up_again(bucket, proxy):
    content = np.random.default_rng(0).bytes(200_000)
    files.write_bytes(f"{bucket}/file", content)
    with files.filesystem(bucket).open(f"{bucket}/file") as file:
        for read in (file.read, lambda: files.read_bytes(f"{bucket}/file")):
            proxy.fault, struck = once("cut", lambda method, _: method == "GET")
            assert read() == content and struck


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord"])
def test_input_output_and_fit_all_lie_in_the_store(bucket, source, tmp_path, shard_format):
    fitted = featpack("fit", "--input", f"{bucket}/i?/part-*.parquet", "--output", f"{bucket}/fit/")
    result = pack(source, f"{bucket}/out", "--fit", f"{bucket}/fit", "--format", shard_format, "--workers", 2)
    assert result["manifest"] == f"{bucket}/out/manifest.json"
    assert result["fit_id"] == fitted["fit_id"] == pack(tmp_path / "in", tmp_path / "local")["fit_id"]
    pyarrow.csv.write_csv(day(2), tmp_path / "day.csv")
    files.write_bytes(f"{bucket}/day.csv", (tmp_path / "day.csv").read_bytes())
    for _ in range(2):
        featpack("run", "--input", f"{bucket}/day.csv", "--output", f"{bucket}/out", "--append")
    assert_holds(f"{bucket}/out", day(1), day(2))


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord"])
def test_rows_are_upserted_deleted_and_compacted_in_the_store(bucket, source, tmp_path, shard_format):
    out, fixed = f"{bucket}/out", day(2, rows=4, first_id=10**6)
    pack(source, out, "--format", shard_format)
    reader = RowStore(out)
    featpack("run", "--input", save(tmp_path / "fix", fixed), "--output", out, "--upsert")
    (tmp_path / "ids.txt").write_text(f"{10**6 + 4}\n")
    featpack("delete", out, "--ids", tmp_path / "ids.txt")
    assert featpack("compact", out)["shards_written"] == 1
    assert reader.take(["id"])["id"].equals(day(1)["id"])
    featpack("clean", out)
    assert_holds(out, day(1)[5:], fixed)
    assert sum("/part-" in file.path for file in files.filesystem(out).walk(out)) == 1


def test_a_job_gets_through_passing_errors(bucket, source, proxy):
    counter = itertools.count(1)
    proxy.fault = lambda method, path: {10: "refuse", 0: "lose"}.get(next(counter) % 20)
    pack(source, f"{bucket}/out", "--format", "tfrecord")
    assert next(counter) > 60
    proxy.fault = lambda method, path: None
    assert_holds(f"{bucket}/out", day(1))


@pytest.fixture
def no_client_retries(monkeypatch):
    monkeypatch.setattr(s3, "TRIES", 1)
    monkeypatch.setattr(gcs, "RETRY", gcs.RETRY.with_timeout(0))
    monkeypatch.setattr(steps, "RETRY_SECONDS", (0, 0))
    files.object_store.cache_clear()


@pytest.mark.parametrize("name", ["plan.json", "part-2.parquet", "fitted.json", "receipts", "state.json", "manifest"])
def test_a_job_gets_through_an_error_that_the_client_gives_up_on(
    bucket, source, proxy, no_client_retries, monkeypatch, name
):
    decide, struck = once("refuse", lambda _, path: name in path)
    before_call(monkeypatch, steps.PlanFile, "run", lambda: setattr(proxy, "fault", decide))
    pack(source, f"{bucket}/out")
    assert struck
    assert_holds(f"{bucket}/out", day(1))


def test_an_outage_is_not_taken_for_bad_data_and_the_rerun_resumes(
    bucket, source, proxy, no_client_retries, monkeypatch
):
    downloads = lambda method, path: method == "GET" and (proxy.scheme == "s3" or "alt=media" in path)  # noqa: E731

    def outage():
        proxy.fault = lambda method, path: "refuse" if downloads(method, path) and "part-2.parquet" in path else None

    before_call(monkeypatch, write, "_pack", outage)
    message = pack(source, f"{bucket}/out", status=1)["message"]
    assert message.startswith(f"{source}/part-2.parquet: the store failed") and message.endswith("Try again later.")
    proxy.fault = lambda method, path: None
    pack(source, f"{bucket}/out")
    assert_holds(f"{bucket}/out", day(1))


def test_of_two_jobs_aimed_at_one_output_one_wins(bucket, source, tmp_path, monkeypatch):
    other = save(tmp_path / "other", day(2))
    before_call(monkeypatch, commit, "_swap", lambda: pack(other, f"{bucket}/out"))
    assert "another job changed" in pack(source, f"{bucket}/out", status=1)["message"]
    assert_holds(f"{bucket}/out", day(2))


def test_a_bucket_that_does_not_exist_is_a_mistake_in_the_options(bucket, source):
    assert "no bucket" in pack(source, f"{bucket}-absent/out", status=2)["message"]
    assert "no bucket" in pack(f"{bucket}-absent/in", f"{bucket}/out", status=2)["message"]
    assert "no files" in pack(f"{bucket}/absent", f"{bucket}/out", status=2)["message"]
    with pytest.raises(ConfigError, match="names no bucket"):
        files.read_bytes(bucket.replace("://", ":///"))


def test_clean_removes_a_replaced_job_and_its_cached_copies(bucket, source, tmp_path, monkeypatch):
    output = f"{bucket}/out"
    old = pack(source, output)["job"]
    RowStore(output).packed(slice(None))
    pack(source, output, "--overwrite", "--bits", 4)
    RowStore(output).packed(slice(None))
    before_call(monkeypatch, write, "_pack", interrupt, call=2)
    pack(source, output, "--overwrite", "--bits", 2, status=1)
    assert len(featpack("clean", output, "--older-than", "1h")["spared_jobs"]) == 1
    assert not list(files.filesystem(output).walk(f"{output}/jobs/{old}"))
    assert len(list((tmp_path / "cache").rglob("*.shard"))) == SHARDS
    featpack("clean", output, "--older-than", "0")
    assert len({file.path.split("/")[5] for file in files.filesystem(output).walk(f"{output}/jobs")}) == 1
    assert_holds(output, day(1))


@pytest.fixture
def output(bucket, tmp_path):
    pack(save(tmp_path / "in", day(1)), tmp_path / "out")
    return upload(tmp_path / "out", f"{bucket}/out")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranks_that_start_together_download_each_shard_once(output, proxy, tmp_path):
    expected, context = RowStore(tmp_path / "out").packed(slice(None)), multiprocessing.get_context("fork")
    store, together = RowStore(output), context.Barrier(3)  # The parent's client is in use before the fork.
    parent = files.filesystem(output).client

    def rank():
        together.wait(60)
        np.testing.assert_array_equal(store.packed(slice(None)), expected)
        assert files.filesystem(output).client is not parent

    proxy.requests.clear()
    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    read = [path for method, path in proxy.requests if method == "GET" and ".arrow" in path]
    assert len([path for path in read if proxy.scheme == "s3" or "alt=media" in path]) == SHARDS


def test_the_data_set_streams_and_the_store_looks_up_ids(output, tmp_path):
    local = FeatureStore(tmp_path / "out")
    batches = list(PackedDataset(output, batch_size=64, shuffle=False))
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), local[:])
    assert not list((tmp_path / "cache").rglob("*.shard"))
    np.testing.assert_array_equal(FeatureStore(output).lookup([10**6 + 399, 10**6]), local[[399, 0]])


def test_a_damaged_shard_never_enters_the_cache(output, tmp_path):
    shard = Output(output).table().entry.shards[0]
    content = bytearray((tmp_path / "out" / shard.path).read_bytes())
    content[len(content) // 2] ^= 1
    files.write_bytes(f"{output}/{shard.path}", bytes(content))
    with pytest.raises(ShardError, match="checksum"):
        RowStore(output).packed([0])
    assert not list((tmp_path / "cache").rglob("*.shard"))


def test_counts_of_categories_wait_in_the_store(bucket, monkeypatch):
    monkeypatch.setattr(counts, "MAX_HELD_BYTES", 4000)
    reads = count_calls(monkeypatch, runs, "_batches")
    users = np.random.default_rng(0).integers(0, 4000, 6000)
    storage.pack({"user": users}, f"{bucket}/out", categorical="user", max_categories=50, num_shards=3)
    assert reads and list(RowStore(f"{bucket}/out").vocabulary("user")) == by_frequency(users.tolist(), 50)
