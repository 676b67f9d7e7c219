"""After any fault the earlier output opens whole, no partial one looks complete, and a rerun gives the right rows."""

import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from featpack.storage import ManifestError, Output
from featpack.storage.job import commit
from featpack.storage.passes import scan, write
from featpack.transforms import job
from featpack.transforms.scan import ScanUnit
from featpack.transforms.write import WriteUnit
from support.data import ROOT
from support.disk import scratch_files
from support.operations import SHARDS, assert_holds, before_call, count_calls, day, featpack, pack, save, words

OLD, NEW = day(1), day(2, rows=4000)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "new", NEW)


@pytest.fixture
def output(tmp_path):
    pack(save(tmp_path / "old", OLD), tmp_path / "out")
    return tmp_path / "out"


def killed(point, arguments):
    command = [sys.executable, ROOT / "tests/support/dying.py", point, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert ended.returncode == -signal.SIGKILL, ended.stderr


def assert_clean_leaves_only_the_output(output):
    featpack("clean", output, "--older-than", "0")
    left = {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file() and path.suffix != ".lock"}
    others = {Path(path).name for path in left - Output(output).manifest.listed_paths() if ".cache" not in path}
    assert others <= {"manifest.json", "plan.json", "state.json", "fitted.json", "result.json"}


@pytest.mark.parametrize(
    ("point", "rescanned", "repacked"),
    [("pass 1", SHARDS, SHARDS), ("pass 2", 0, SHARDS - 2), ("before the swap", 0, 0), ("after the swap", 0, 0)],
)
@pytest.mark.slow
def test_the_driver_is_killed(source, output, monkeypatch, point, rescanned, repacked):
    killed(point, words(source, output, "--overwrite"))
    assert_holds(output, NEW if point == "after the swap" else OLD)
    featpack("clean", output)
    scanned, packed = count_calls(monkeypatch, ScanUnit, "work"), count_calls(monkeypatch, write, "_pack")
    pack(source, output, "--overwrite")
    assert (len(scanned), len(packed)) == (rescanned, repacked)
    assert scratch_files(output, Output(output).manifest.job) == set()
    assert_clean_leaves_only_the_output(output)
    assert_holds(output, NEW)


@pytest.mark.slow
def test_a_killed_first_job_leaves_nothing_that_looks_like_an_output(source, tmp_path):
    killed("before the swap", words(source, tmp_path / "out", "--format", "tfrecord"))
    with pytest.raises(ManifestError, match="has not finished"):
        Output(tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.tfrecord"))
    pack(source, tmp_path / "out", "--format", "tfrecord")
    assert_holds(tmp_path / "out", NEW)


@pytest.mark.slow
def test_the_driver_is_killed_while_it_gives_shards_their_public_names(source, tmp_path):
    output, flags = tmp_path / "out", ["--format", "tfrecord", "--overwrite"]
    pack(save(tmp_path / "old", OLD), output, *flags)
    killed("publishing", words(source, output, *flags))
    featpack("clean", output, "--older-than", "0")
    assert_holds(output, NEW)
    assert len(list(output.glob("*.tfrecord"))) < SHARDS
    pack(source, output, *flags)
    assert {path.name for path in output.glob("*.tfrecord")} == {
        shard.path for shard in Output(output).table().entry.shards
    }


@pytest.mark.parametrize(("owner", "name"), [(scan, "fit_table"), (write, "_pack"), (commit, "_manifest")])
def test_the_disk_fills_up(source, output, monkeypatch, owner, name):
    """From the named step on, and until the result is written, no file can grow past 400 bytes."""
    # The limit is the whole process's, so neither numba nor Python may have a cache left to write.
    pack(source, output.with_name("warm"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before_call(monkeypatch, owner, name, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1])))
    before_call(monkeypatch, job, "Result", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    try:
        message = pack(source, output, "--overwrite", status=1)["message"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and f"{output}/jobs/" in message and "resumes" in message
    assert not list(output.rglob("*.tmp"))
    assert_holds(output, OLD)
    pack(source, output, "--overwrite")
    assert_holds(output, NEW)


def twice_at_once(monkeypatch, owner, name, meeting):
    """Each call of a function is made by two threads, which wait for each other at the function `meeting`."""
    original, inner, together = getattr(owner, name), getattr(*meeting), threading.Barrier(2)
    monkeypatch.setattr(*meeting, lambda *arguments, **more: (together.wait(120), inner(*arguments, **more))[1])

    def twice(*arguments):
        def call(_):
            result = original(*arguments)
            return list(result) if hasattr(result, "__next__") else result

        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(call, range(2))
        return first

    monkeypatch.setattr(owner, name, twice)


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
def test_every_unit_and_the_commit_run_twice_at_once(source, output, monkeypatch, shard_format):
    twice_at_once(monkeypatch, WriteUnit, "work", (write, "_pack"))
    twice_at_once(monkeypatch, job, "commit", (commit, "_manifest"))
    packed = count_calls(monkeypatch, write, "_pack")
    result = pack(source, output, "--overwrite", "--format", shard_format)
    assert len(packed) == 2 * SHARDS
    assert scratch_files(output, result["job"]) == set()
    assert [feature["count"] for feature in result["features"]] == [len(NEW)] * 3
    assert_clean_leaves_only_the_output(output)
    assert_holds(output, NEW)


@pytest.mark.parametrize("change", ["values", "rows", "deleted"])
def test_an_input_file_changes_between_the_passes(source, output, monkeypatch, change):
    last, others = source / f"part-{SHARDS - 1}.parquet", NEW.slice(0, 3000)
    table = day(3, rows={"values": 1000, "rows": 10, "deleted": 0}[change])
    before_call(monkeypatch, write, "_pack", lambda: pq.write_table(table, last) if len(table) else last.unlink())
    assert f"{last} changed while the job ran" in pack(source, output, "--overwrite", status=3)["message"]
    assert_holds(output, OLD)
    rerun = pack(source, output, "--overwrite")
    assert_holds(output, others, table)
    assert rerun["fit_id"] == pack(source, output.with_name("fresh"))["fit_id"]


@pytest.mark.parametrize("mode", ["--overwrite", "--append"])
@pytest.mark.parametrize(("owner", "name"), [(write, "_pack"), (commit, "_swap")])
def test_of_two_jobs_one_wins_and_the_other_says_so(source, output, tmp_path, monkeypatch, mode, owner, name):
    rival, kept = save(tmp_path / "rival", day(3)), [OLD] if mode == "--append" else []
    before_call(monkeypatch, owner, name, lambda: pack(rival, output, mode))
    assert "another job changed" in pack(source, output, mode, status=1)["message"]
    assert_holds(output, *kept, day(3))
    pack(source, output, mode)
    assert_clean_leaves_only_the_output(output)
    assert_holds(output, *([OLD, day(3)] if kept else []), NEW)


@pytest.mark.parametrize(
    ("owner", "name"), [(scan, "fit_table"), (write, "_pack"), (commit, "_manifest"), (commit, "_swap")]
)
def test_one_job_started_twice_succeeds_twice_and_adds_its_rows_once(source, output, monkeypatch, owner, name):
    mode = "--overwrite" if owner is scan else "--append"
    before_call(monkeypatch, owner, name, lambda: pack(source, output, mode))
    pack(source, output, mode)
    assert_holds(output, *([OLD] if mode == "--append" else []), NEW)


def test_a_commit_that_is_retried_after_a_later_append_knows_that_it_succeeded(source, output, tmp_path, monkeypatch):
    commits = count_calls(monkeypatch, job, "commit")
    pack(source, output, "--append")
    pack(save(tmp_path / "later", day(3)), output, "--append")
    assert commit.commit(*commits[0]).rows == len(OLD) + len(NEW) + 400
    assert_holds(output, OLD, NEW, day(3))
