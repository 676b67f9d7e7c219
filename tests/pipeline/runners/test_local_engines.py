"""The engines that live and die with the command: the local runner, Prism and an embedded Flink."""

import json
import os
import signal

import pytest

from featpack.pipeline.cli import run_command
from featpack.storage import Output
from support.runners.harness import OUTAGE, UNITS, assert_gone, assert_same_output, job_words, receipts

pytestmark = pytest.mark.runners
ENGINES = ["threads", "processes", "prism", "embedded_flink"]
# Far more than it takes. The workers are held all the while, so a command that waited for them would never end.
PROMPT_SECONDS = 120


@pytest.fixture
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_gives_the_local_rows_with_several_workers(engine, start, source, output, reference, gate):
    command = start(engine, *job_words(source, output))
    # Prism sizes its bundles by itself.
    gate.wait(command, workers=1 if "--runner=PrismRunner" in engine.flags else 2)
    started = command.descendants()
    gate.open()
    command.finish()
    assert_same_output(output, reference)
    assert_gone(started)
    assert "Pass 1: statistics 100%" in command.log
    assert "Pass 2: packing 100%" in command.log
    assert all(line.startswith("Pass ") for line in command.log.splitlines()), command.log


@pytest.mark.parametrize("engine", ENGINES[1:], indirect=True)
def test_a_sampled_fit_gives_the_local_rows(engine, start, source, output, tmp_path):
    local = tmp_path / "local"
    assert run_command([*job_words(source, local), "--fit-rows=6000", "--workers=1"]) == 0
    assert start(engine, *job_words(source, output), "--fit-rows=6000").finish()["fit_rows"] == 6000
    assert_same_output(output, local)


@pytest.mark.parametrize("engine", ENGINES[1:], indirect=True)
def test_bad_row_gives_the_local_message(engine, start, bad_source, output, refusal):
    command = start(engine, *job_words(bad_source, output))
    assert command.finish(3)["message"] == refusal
    assert "Traceback" not in command.log
    assert not (output / "manifest.json").exists()


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_lasting_outage_gives_the_message_of_the_store(engine, start, source, output, gate):
    gate.begin_outage()
    command = start(engine, *job_words(source, output))
    assert command.finish(1)["message"] == OUTAGE
    assert "Traceback" not in command.log


@pytest.mark.parametrize(
    ("engine", "number"),
    [("threads", signal.SIGINT), ("threads", signal.SIGTERM), ("processes", signal.SIGINT), ("prism", signal.SIGTERM)],
    indirect=["engine"],
)
def test_signal_cancels_and_a_rerun_resumes(engine, number, start, source, output, reference, gate):
    command = start(engine, *job_words(source, output))
    gate.wait(command)
    started = command.descendants()
    command.process.send_signal(number)
    assert "interrupted" in command.finish(128 + number, PROMPT_SECONDS)["message"]
    assert "Traceback" not in command.log
    assert_gone(started)
    assert not (output / "manifest.json").exists()
    finished = {json.loads(path.read_bytes())["shard"]["path"] for path in receipts(output)}
    assert len(finished) < UNITS
    gate.open()
    start(engine, *job_words(source, output)).finish()
    assert_same_output(output, reference)
    assert finished <= {shard.path for shard in Output(output).table().entry.shards}


def test_killed_worker_process_ends_the_job(processes, start, source, output, reference, gate):
    command = start(processes, *job_words(source, output))
    worker = gate.wait(command)[0]
    started = command.descendants()
    assert worker in [process.pid for process in started]
    os.kill(worker, signal.SIGKILL)
    assert "a worker process died" in command.finish(1, PROMPT_SECONDS)["message"]
    assert_gone(started)
    assert not (output / "manifest.json").exists()
    gate.open()
    start(processes, *job_words(source, output)).finish()
    assert_same_output(output, reference)


def test_exception_in_a_worker_process_ends_the_job(processes, start, source, output, gate):
    gate.break_down()
    message = start(processes, *job_words(source, output), "--num-shards=2").finish(1)["message"]
    assert "RuntimeError: the gate is broken" in message


def test_worker_processes_end_with_a_killed_driver(processes, start, source, output, gate):
    command = start(processes, *job_words(source, output))
    gate.wait(command)
    started = command.descendants()
    assert len(started) == 3
    command.process.kill()
    assert_gone(started)
