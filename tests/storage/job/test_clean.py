"""`featpack clean`, alone and beside running jobs."""

import os
import time

import numpy as np
import pytest
from filelock import FileLock

from featpack.pipeline.cli import run_command
from featpack.storage import RowStore
from featpack.storage.job import clean, commit
from featpack.storage.job.folder import JobFile, JobFolder
from featpack.storage.passes import write
from support.operations import (
    SHARDS,
    assert_holds,
    before_call,
    count_calls,
    day,
    featpack,
    interrupt,
    pack,
    save,
    snapshot,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def stopped(source, output, monkeypatch):
    """The folder of a job that stopped two days ago, with half of its shards written."""
    before_call(monkeypatch, write, "_pack", interrupt, call=3)
    pack(source, output, status=1)
    for path in output.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    return next(output.glob("jobs/*"))


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord-gzip"])
def test_a_replaced_job_goes_whole_and_a_dry_run_only_lists_it(tmp_path, output, shard_format):
    source = save(tmp_path / "in", day(1, v=[[1.0], *[[1.0, 2.0]] * 399]))
    replaced = pack(source, output, "--format", shard_format, "--on-bad-row", "skip")
    old = output / "jobs" / replaced["job"]
    assert replaced["rejected"] == 1
    pack(save(tmp_path / "new", day(2)), output, "--overwrite")
    before = snapshot(output)
    listed = featpack("clean", output, "--dry-run")
    assert snapshot(output) == before
    assert featpack("clean", output) == listed | {"dry_run": False}
    assert {str(output / path) for path in before.keys() - snapshot(output).keys()} == set(listed["removed"])
    assert not old.exists() and featpack("clean", output)["removed"] == []
    assert_holds(output, day(2))


def test_a_replaced_first_run_loses_its_shards_but_the_output_keeps_its_fit(source, output, tmp_path):
    pack(source, output, "--append", "--run-name", "first")
    pack(save(tmp_path / "2", day(2)), output, "--append")
    pack(save(tmp_path / "3", day(3)), output, "--append", "--run-name", "first")
    featpack("clean", output, "--older-than", "0")
    assert len(list(output.rglob("part-*"))) == 2 * SHARDS
    pack(save(tmp_path / "4", day(4)), output, "--append")
    assert_holds(output, day(3), day(2), day(4))


def test_files_that_featpack_did_not_write_stay(source, output):
    old = f"jobs/{pack(source, output)['job']}"
    pack(source, output, "--overwrite", "--bits", 4)
    names = ["notes.txt", "part-00000.arrow", "jobs/mine/0/part-00000-01234567.arrow", "jobs/0123456789ab/a.json"]
    names += [f"{old}/0/part-copy.arrow", f"{old}/notes.txt", ".cache/mine.ids", "part-0123456789ab-0-of-1.tfrecord"]
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("mine")
    assert featpack("clean", output, "--older-than", "0")["removed"]
    assert all((output / name).read_text() == "mine" for name in names)


def test_the_record_of_a_dataflow_submission_stays_as_long_as_its_job(source, output):
    submission = output / "jobs" / pack(source, output)["job"] / JobFile.SUBMISSION.value
    submission.write_text("{}")
    featpack("clean", output, "--older-than", "0")
    assert submission.exists()
    pack(source, output, "--overwrite", "--bits", 4)
    featpack("clean", output)
    assert not submission.parent.exists()


def test_an_unfinished_job_is_spared_unless_older_than_covers_it(stopped, source, output, capsys):
    before = snapshot(output)
    assert run_command(["clean", str(output)]) == 0
    assert stopped.name in capsys.readouterr().out
    assert featpack("clean", output, "--older-than", "3d")["spared_jobs"] == [stopped.name]
    assert snapshot(output) == before
    assert featpack("clean", output, "--older-than", "36h")["spared_jobs"] == []
    assert not stopped.exists()
    pack(source, output)
    assert_holds(output, day(1))


def test_an_old_job_that_is_being_resumed_is_spared(stopped, source, output, monkeypatch):
    before_call(monkeypatch, write, "_finished", lambda: featpack("clean", output, "--older-than", "1d"))
    packed = count_calls(monkeypatch, write, "_pack")
    pack(source, output)
    assert len(packed) == SHARDS - 2


def test_a_job_that_resumes_just_as_clean_has_chosen_it_is_spared(stopped, source, output, monkeypatch):
    before_call(monkeypatch, JobFolder, "change_stage", lambda: pack(source, output))
    assert featpack("clean", output, "--older-than", "1d")["removed"] == []
    assert_holds(output, day(1))


def test_a_job_that_starts_while_its_folder_is_being_removed_takes_another(stopped, source, output, monkeypatch):
    before_call(monkeypatch, clean, "_remove", lambda: pack(source, output))
    featpack("clean", output, "--older-than", "1d")
    assert not stopped.exists()
    assert_holds(output, day(1))


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(write, "_pack", 3), (commit, "_manifest", 1), (commit, "_swap", 1)]
)
def test_a_running_job_that_older_than_covers_publishes_nothing(source, output, monkeypatch, owner, name, call):
    before_call(monkeypatch, owner, name, lambda: featpack("clean", output, "--older-than", "0"), call)
    assert "removed while it ran" in pack(source, output, status=1)["message"]
    assert not (output / "manifest.json").exists()
    pack(source, output)
    assert_holds(output, day(1))


def test_a_job_in_the_middle_of_its_commit_is_always_spared(source, output, monkeypatch):
    before_call(monkeypatch, commit.Manifest, "to_bytes", lambda: featpack("clean", output, "--older-than", "0"))
    pack(source, output)
    assert_holds(output, day(1))


def test_a_job_that_stopped_just_after_its_commit_counts_as_finished(source, output, monkeypatch):
    before_call(monkeypatch, commit, "publish", interrupt)
    pack(source, output, status=1)
    pack(source, output, "--overwrite", "--bits", 4)
    featpack("clean", output)
    assert len(list(output.glob("jobs/*"))) == 1


def test_a_finished_job_whose_manifest_has_gone_counts_as_unfinished(source, output):
    job = pack(source, output)["job"]
    (output / "manifest.json").unlink()
    assert featpack("clean", output)["spared_jobs"] == [job]


def test_stale_cache_files_go_and_those_in_use_stay(output, tmp_path):
    source = save(tmp_path / "gaps", day(1, id=2 * np.arange(400)))  # Consecutive ids would have no index.

    def fill_cache():
        store = RowStore(output)
        store.packed(store.rows_of(2 * np.arange(400)))
        return {path.name for path in (output / ".cache").iterdir() if path.suffix != ".lock"}

    pack(source, output, "--format", "parquet")
    stale = fill_cache()
    pack(source, output, "--format", "parquet", "--overwrite", "--bits", 4)
    current = fill_cache() - stale
    abandoned, building = (output / ".cache" / f"{digit * 16}.shard.tmp" for digit in "01")
    abandoned.touch()
    building.touch()
    with FileLock(building.with_suffix(".lock")):
        featpack("clean", output)
    assert len(current) == SHARDS + 1
    assert {path.name for path in (output / ".cache").iterdir() if path.suffix != ".lock"} == current | {building.name}


def test_clean_refuses_what_it_cannot_judge(source, output):
    assert "not an output" in featpack("clean", source, status=3)["message"]
    assert "such as" in featpack("clean", output, "--older-than", "7", status=2)["message"]
    pack(source, output)
    (output / "manifest.json").write_text("{")
    before = snapshot(output)
    assert "damaged" in featpack("clean", output, "--older-than", "0", status=3)["message"]
    assert snapshot(output) == before
