"""A user's pipeline with WritePacked on real engines, and on Flink with a task manager killed."""

import json
from pathlib import Path

import pytest

from featpack.storage import Output, RowStore, pack
from featpack.storage.tools.verify import verify
from support.runners import own_pipeline
from support.runners.flink.cluster import FlinkCluster, kill_group, wait_for
from support.runners.harness import ENVIRONMENT, Engine

pytestmark = pytest.mark.runners
OPTIONS = {"id": "id", "label": "label", "bits": 4}
PROGRAM = [own_pipeline.__file__]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    output = tmp_path_factory.mktemp("expected")
    pack((row for block in range(own_pipeline.BLOCKS) for row in own_pipeline.block_rows(block)), output, **OPTIONS)
    return output


@pytest.fixture
def flink(tmp_path_factory):
    """A cluster for one test, which leaves it with one task manager."""
    with FlinkCluster(tmp_path_factory.mktemp("flink"), ENVIRONMENT) as running:
        yield running


def assert_each_row_once(output, expected):
    found, wanted = RowStore(output), RowStore(expected)
    assert verify(Output(output)) == [] and found.fit.fit_id == wanted.fit.fit_id
    assert found.take(found.schema.names).sort_by("id").equals(wanted.take(wanted.schema.names))
    assert found.table.statistics().rows == len(wanted)


def running_tasks(cluster, step):
    (job,) = (job["jid"] for job in cluster.get("jobs/overview")["jobs"])
    vertices = [vertex["id"] for vertex in cluster.get(f"jobs/{job}")["vertices"] if step in vertex["name"]]
    return [task for vertex in vertices for task in cluster.get(f"jobs/{job}/vertices/{vertex}")["subtasks"]]


def kill_one_at(cluster, step):
    def busy():
        return [task["taskmanager-id"] for task in running_tasks(cluster, step) if task["status"] == "RUNNING"]

    kill_group(cluster.task_managers[wait_for(busy, "a task manager to be at work")[0]])


def start_on(cluster, start, output, **options):
    engine = Engine([*cluster.flags, "--parallelism=2", "--flink_version=1.20", "--flink_submit_uber_jar"])
    return start(engine, output, json.dumps(OPTIONS | options), program=PROGRAM)


def test_task_manager_killed_while_rows_are_packed_with_a_given_fit(flink, start, output, expected):
    hold = Path(f"{output}.hold")
    hold.mkdir()
    (hold / "closed").touch()
    command = start_on(flink, start, output, fit=str(expected))

    def both_held():
        assert command.process.poll() is None, command.log
        return len(list(hold.glob("held-*"))) >= 2

    wait_for(both_held, "two bundles to be half staged")
    assert list(output.glob("jobs/*/staged/.*.tmp"))
    kill_one_at(flink, "WritePacked")
    (hold / "closed").unlink()
    command.finish()
    assert max(task["attempt"] for task in running_tasks(flink, "WritePacked")) > 0
    assert_each_row_once(output, expected)


def test_task_manager_killed_in_pass_2(flink, start, output, expected, gate):
    command = start_on(flink, start, output, num_shards=8)
    gate.wait(command, workers=2)
    kill_one_at(flink, "WritePacked")
    gate.open()
    command.finish()
    assert max(task["attempt"] for task in running_tasks(flink, "WritePacked")) > 0
    assert_each_row_once(output, expected)


def test_prism(prism, start, output, expected):
    start(prism, output, json.dumps(OPTIONS), program=PROGRAM).finish()
    assert_each_row_once(output, expected)
    start(prism, output, json.dumps({"upsert": True}), program=PROGRAM).finish()
    assert len(Output(output).table().entry.dropped_runs) == 1
    assert_each_row_once(output, expected)
