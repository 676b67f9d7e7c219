"""The graph, its counters and the staged package, and the driver as a guest in another program."""

import logging
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from importlib import metadata

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from featpack.pipeline import Config, run
from featpack.pipeline.runners.launch import last_error, start, transform_of
from featpack.pipeline.runners.staging import build_wheel
from featpack.storage import Output
from featpack.storage.passes import progress
from featpack.storage.planning.prepare import prepare
from featpack.storage.sources.files.source import FileSource
from support.data import ROOT, normal, vectors, write_shards
from support.runners.flink.cluster import wait_for
from support.runners.harness import ROWS, UNITS, assert_same_output, receipts


def graph_bytes(source, output):
    job, pipeline = prepare(Config(input=source, output=output), 64, True), beam.Pipeline(FnApiRunner())
    _ = pipeline | transform_of(job)
    return job.plan, pipeline.to_runner_api().ByteSize()


def assert_graph_stays(tmp_path, columns, files):
    small = write_shards(tmp_path / "a", {"x": normal(4, 1)[:, 0]})
    large = write_shards(tmp_path / "b", {f"x{i}": column for i, column in enumerate(normal(4, columns).T)})
    for index in range(1, files):
        (large / f"part-{index}.parquet").symlink_to("part-0.parquet")
    (_, least), (plan, size) = graph_bytes(small, tmp_path / "c"), graph_bytes(large, tmp_path / "d")
    assert (plan.tables[0].spec.layout.width, len(plan.tables[0].source.fragments)) == (columns, files)
    assert abs(size - least) < 200
    assert size < 100_000  # Dataflow allows 10 MB.


def test_graph_does_not_grow_with_columns(tmp_path):
    assert_graph_stays(tmp_path, columns=2000, files=20)


@pytest.mark.slow
def test_graph_does_not_grow_with_files(tmp_path):
    assert_graph_stays(tmp_path, columns=2, files=100_000)


def test_counters(tmp_path, output):
    x = normal(100, 2)
    x[:7, 0] = np.inf
    rows = vectors(x).to_pylist()
    rows[50:53] = [[1.0]] * 3
    config = Config(input=write_shards(tmp_path / "in", {"x": rows}), output=output, on_bad_row="skip", range="minmax")
    found = start(transform_of(prepare(config, 1, True)), FnApiRunner(), {}).metrics().query()["counters"]
    assert {counter.key.metric.name: counter.committed for counter in found} == {
        "rows_counted": 100,
        "rows_read": 100,
        "rows_written": 97,
        "rows_rejected": 3,
        "values_clipped": 7,
        "bytes_written": Output(str(output)).table().entry.shards[0].bytes,
    }


def test_wheel_pins_the_requirements_and_needs_no_torch(tmp_path):
    wheel = build_wheel(tmp_path)
    (staged,) = metadata.distributions(path=[str(wheel)])
    assert {f"{name}=={metadata.version(name)}" for name in ("apache-beam", "numba")} <= set(staged.requires)
    assert not any("torch" in requirement or "[" in requirement for requirement in staged.requires)
    assert zipfile.ZipFile(wheel).read("featpack/storage/output/shards/format.py")
    (with_gcp,) = metadata.distributions(path=[str(build_wheel(tmp_path, ["gcp"]))])
    assert set(staged.requires) < set(with_gcp.requires)


@pytest.mark.slow
def test_installed_wheel_stages_what_the_checkout_does(tmp_path):
    """pip installs a git URL by building a wheel too."""
    checkout, packages = tmp_path / "checkout", tmp_path / "packages"
    folders = ["pipeline", "transforms", "reader", "storage", "quantization"]
    for name in [*folders, "setup.py", "pyproject.toml", "README.md"]:
        copy = shutil.copytree if name in folders else shutil.copy
        checkout.mkdir(exist_ok=True)
        copy(ROOT / name, checkout / name)
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", packages, checkout], check=True)
    shutil.rmtree(checkout)
    code = (
        "import pathlib; from featpack.pipeline.runners import staging;"
        "print(staging.__file__); print(staging.build_wheel(pathlib.Path.cwd()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=packages, text=True)
    module, wheel = printed.splitlines()
    assert module.startswith(str(packages))
    assert zipfile.ZipFile(wheel).namelist() == zipfile.ZipFile(build_wheel(tmp_path)).namelist()


def test_keyboard_interrupt_stops_the_worker_threads(source, output, reference, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    config = Config(input=source, output=output, id="id", label="label", bits=4, num_shards=UNITS, workers=2)
    both, read_piece, reads = threading.Barrier(2), FileSource.read, []

    def channel():
        return progress._CHANNELS[next(output.glob("jobs/*")).name]

    def interrupted(*arguments):
        """Both workers are in mid-unit when the interruption comes."""
        if list(output.glob("jobs/*/0/fitted.json")):
            reads.append(arguments)
            if both.wait(120) == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_for(lambda: channel().stopped, "the driver to stop the job", 120)
        return read_piece(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileSource, "read", interrupted)
        run(config)
    wait_for(lambda: not channel().busy, "the workers to stop", 120)
    assert (len(reads), receipts(output)) == (2, [])
    assert not list(output.rglob("*.tmp"))
    assert run(config).rows == ROWS
    assert_same_output(output, reference)


def test_host_keeps_its_log_and_beam_is_quiet(source, output, caplog, monkeypatch):
    read_piece, handlers = FileSource.read, list(logging.root.handlers)

    def logged(*arguments):
        logging.getLogger("host").info("still here")
        return read_piece(*arguments)

    monkeypatch.setattr(FileSource, "read", logged)
    with caplog.at_level(logging.INFO):
        run(Config(input=source, output=output, workers=2))
        assert {record.name for record in caplog.records} == {"host"}
        assert logging.root.handlers == handlers
        run(Config(input=source, output=output / "verbose", workers=2, verbose=True))
        assert any(record.name.startswith("apache_beam") for record in caplog.records)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Failed: Traceback:\n  File 'a'\nKeyError: 3 [while running 'Scan']\n\tat Java.main\n", "KeyError: 3"),
        ('{"errors":["Wrapped\\n\\tat A\\nCaused by: java.io.IOException: full\\n\\tat B', "java.io.IOException: full"),
        ("one line", "one line"),
    ],
)
def test_last_error(text, cause):
    assert last_error(text) == cause
