"""A standalone Flink cluster of two task managers, with an external pool of workers."""

import base64
import json
import re
import signal
from pathlib import Path

import pytest
from apache_beam.coders import VarIntCoder
from runners.flink.cluster import wait_for
from runners.harness import ROWS, UNITS, Engine, assert_gone, assert_same_output, job_words

from support import ROOT

pytestmark = pytest.mark.runners


@pytest.fixture
def with_profile(cluster):
    """As the profile has it: the job is uploaded as a jar."""
    return Engine([ROOT / "configs/runners/flink.yaml", *cluster.flags, "--workers=2"])


@pytest.fixture
def with_job_server(cluster):
    return Engine([*cluster.flags, "--workers=2"])


def job_id(command):
    return wait_for(lambda: re.search(r"Submitted job (\w+)", command.log), "the job's id")[1]


def final_state(cluster, job):
    def ended():
        state = cluster.get(f"jobs/{job}")["state"]
        return state if state in ("FINISHED", "CANCELED", "FAILED") else None

    return wait_for(ended, "the job to end")


def test_no_wait_gives_the_local_rows_on_several_subtasks(
    cluster, with_job_server, start, source, output, reference, gate
):
    # The gate is closed, so the command and its job server end before the job can.
    printed = start(with_job_server, *job_words(source, output), "--no-wait").finish()
    assert not Path(printed["result"]).exists()
    gate.open()
    job = printed["job_id"]
    assert final_state(cluster, job) == "FINISHED"
    assert json.loads(Path(printed["result"]).read_text())["status"] == 0
    assert_same_output(output, reference)
    for step in ("Scan", "Write"):

        def units(step=step):
            counts = [task["metrics"]["read-records"] for task in cluster.subtasks(job, step)]
            return counts if sum(counts) >= UNITS else None

        assert sum(count > 0 for count in wait_for(units, "Flink's metrics", 120)) == 2
    metrics = json.loads(cluster.get(f"jobs/{job}/accumulators")["user-task-accumulators"][0]["value"])["metrics"]
    (written,) = (own["payload"] for own in metrics["attempted"] if own["labels"].get("NAME") == "rows_written")
    assert VarIntCoder().decode(base64.b64decode(written)) == ROWS


def test_bad_row_gives_the_local_message(with_profile, start, bad_source, output, refusal):
    assert start(with_profile, *job_words(bad_source, output)).finish(3)["message"] == refusal


def test_signal_cancels_the_job_in_flink(cluster, with_job_server, start, source, output, gate):
    command = start(with_job_server, *job_words(source, output))
    gate.wait(command)
    job, started = job_id(command), command.descendants()
    command.process.send_signal(signal.SIGTERM)
    command.finish(143, 120)
    assert_gone(started)
    wait_for(lambda: cluster.get(f"jobs/{job}")["state"] in ("CANCELLING", "CANCELED"), "Flink to cancel", 120)
    gate.open()
    assert final_state(cluster, job) == "CANCELED"
    assert not (output / "manifest.json").exists()


def test_restart_after_a_killed_task_manager(cluster, with_profile, start, source, output, reference, gate):
    """Last, since it leaves the cluster with one task manager."""
    command = start(with_profile, *job_words(source, output))
    gate.wait(command, workers=2)
    job = job_id(command)
    killed = cluster.kill_task_manager(job)
    gate.open()
    command.finish()
    assert_same_output(output, reference)
    tasks = cluster.subtasks(job, "Write")
    assert max(task["attempt"] for task in tasks) > 0
    assert killed not in [task["taskmanager-id"] for task in tasks]
    assert "Pass 2: packing 100%" in command.log
