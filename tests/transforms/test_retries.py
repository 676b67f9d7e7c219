"""What is retried and what is final, how a failure reaches the runner, and a job in a forked process."""

import errno
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from featpack.pipeline import Config
from featpack.pipeline.runners.launch import start, transform_of
from featpack.quantization import DataError
from featpack.quantization.errors import FeatpackError, GateError
from featpack.storage.errors import AccessDeniedError, StoreError, StoreUnavailableError
from featpack.storage.filesystems.object_store import error_for_status
from featpack.storage.job import commit
from featpack.storage.job.folder import JobFolder
from featpack.storage.passes import write
from featpack.storage.planning.prepare import prepare
from featpack.storage.sources.files.source import FileSource
from featpack.transforms import job, steps
from featpack.transforms.scan import ScanUnit
from featpack.transforms.write import WriteUnit
from support.operations import assert_holds, before_call, count_calls, day, pack, save


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(steps, "RETRY_SECONDS", (0, 0))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((status, StoreUnavailableError) for status in (None, 408, 429, 500, 503)),
        *((status, AccessDeniedError) for status in (401, 403)),
        *((status, StoreError) for status in (400, 501)),
    ],
)
def test_only_a_status_that_may_pass_counts_as_an_outage(status, kind):
    assert type(error_for_status("s3://bucket/key", status, "")) is kind


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (FileSource, "read", OSError(errno.EIO, "I/O error")),
        (JobFolder, "write_statistics", StoreUnavailableError("503")),
        (write, "_pack", StoreUnavailableError("503")),
        (commit, "_swap", StoreUnavailableError("503")),
        (commit, "publish", StoreUnavailableError("503")),
        (JobFolder, "write_result", StoreUnavailableError("503")),
    ],
)
def test_a_step_that_fails_once_gives_the_same_output(source, tmp_path, monkeypatch, owner, name, error):
    later = save(tmp_path / "later", day(2))
    for folder in (source, later):
        expected = pack(folder, tmp_path / "calm", "--append")
        with monkeypatch.context() as patch:
            before_call(patch, owner, name, raising(error))
            calls = count_calls(patch, owner, name)
            found = pack(folder, tmp_path / "out", "--append")
        assert len(calls) > 1
        assert (found["fit_id"], found["features"]) == (expected["fit_id"], expected["features"])
    assert_holds(tmp_path / "out", day(1), day(2))


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [(StoreUnavailableError("down"), 1, 3), (AccessDeniedError("denied"), 1, 1), (DataError("bad"), 3, 1)],
)
def test_only_what_may_pass_is_retried(source, tmp_path, monkeypatch, error, status, attempts):
    monkeypatch.setattr(write, "_pack", raising(error))
    calls = count_calls(monkeypatch, write, "_pack")
    assert pack(source, tmp_path / "out", status=status)["message"] == str(error)
    assert len(calls) == attempts


def as_on_a_cluster(source, output, **options):
    """The job's folder, and a function that runs its graph as one submission."""
    prepared = prepare(Config(input=source, output=output, **options), 1, True)
    marker = str(output / "stop-marker")
    return prepared.plan.folder, lambda: start(transform_of(prepared, marker, raises=True), FnApiRunner(), {})


def test_a_lasting_outage_is_left_to_the_runner_to_retry(source, tmp_path, monkeypatch):
    folder, run_graph = as_on_a_cluster(source, tmp_path / "out", id="id")
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
        patch.setattr(write, "_pack", raising(StoreUnavailableError("down")))
        run_graph()
    assert folder.read_result() is None
    run_graph()
    assert_holds(tmp_path / "out", day(1))


@pytest.mark.parametrize(("cause", "kind"), [("data", DataError), ("gate", GateError), ("rival", FeatpackError)])
def test_a_failed_job_writes_its_result_then_raises_and_a_restart_redoes_nothing(tmp_path, monkeypatch, cause, kind):
    source = save(tmp_path / "in", day(1, **({"a": [1e39] * 400} if cause == "data" else {})))
    folder, run_graph = as_on_a_cluster(source, tmp_path / "out", max_error=1e-9 if cause == "gate" else None)
    if cause == "rival":
        pack(save(tmp_path / "rival", day(2)), tmp_path / "out")
    with pytest.raises(kind) as first:
        run_graph()
    result = folder.read_result()
    assert result.status == kind.exit_status and result.message in str(first.value)
    folder.delete(folder.result)  # As a rerun does.
    steps = [(ScanUnit, "work"), (WriteUnit, "work"), (job, "commit")]
    calls = [count_calls(monkeypatch, *step) for step in steps]
    with pytest.raises(kind) as second:
        run_graph()
    assert str(second.value) == str(first.value)
    assert not list(itertools.chain(*calls)) and folder.read_result() is None


FORKING = """
import faulthandler, os, sys
from support.operations import pack

source, parent, child = sys.argv[1:]
pack(source, parent, "--workers", 2)
if not os.fork():
    faulthandler.dump_traceback_later(120, exit=True)
    pack(source, child, "--workers", 2)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
def test_a_forked_child_runs_a_job_after_its_parent_has(source, tmp_path):
    command = [sys.executable, "-c", FORKING, source, tmp_path / "parent", tmp_path / "child"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert_holds(tmp_path / "child", day(1))
