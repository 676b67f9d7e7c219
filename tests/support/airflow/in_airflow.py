"""Runs the DAGs under Airflow in one process, and writes what became of each task to `$TEST_ROOT/seen.json`."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import airflow
import psutil
from airflow.models.dagbag import DagBag
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.xcom import XComModel
from airflow.timetables.base import TimeRestriction
from airflow.utils.db import initdb
from airflow.utils.session import create_session

from featpack.pipeline.orchestrators.airflow import FeatpackOperator

ROOT = Path(os.environ["TEST_ROOT"])


def outcome(dag, **arguments):
    run = dag.test(**arguments)
    with create_session() as session:
        pushed = session.query(XComModel).filter_by(dag_id=dag.dag_id, run_id=run.run_id).all()
        return {
            task.task_id: {
                "state": task.state,
                "tries": task.try_number,
                "xcom": {own.key: XComModel.deserialize_value(own) for own in pushed if own.task_id == task.task_id},
            }
            for task in run.get_task_instances(session=session)
        }


def killed():
    """Kills a task once its job waits for the manifest's lock."""
    task = FeatpackOperator(task_id="killed", input=str(ROOT / "train"), output_dir=str(ROOT / "killed"))
    with ThreadPoolExecutor(1) as pool:
        running, states = pool.submit(task.execute, {}), ""
        while not running.done() and "committing" not in states:
            time.sleep(0.1)
            states = "".join(path.read_text() for path in ROOT.glob("killed/jobs/*/state.json"))
        was_running = not running.done()
        task.on_kill()
        return {"was running": was_running, "error": type(running.exception()).__name__}


def scheduled_runs(dag, count):
    """The first runs that a scheduler would make, from the timetable that it would read in the database."""
    timetable, previous = SerializedDagModel.get_dag(dag.dag_id).timetable, None
    restriction = TimeRestriction(earliest=dag.start_date, latest=None, catchup=True)
    for _ in range(count):
        run = timetable.next_dagrun_info(last_automated_data_interval=previous, restriction=restriction)
        previous = run.data_interval
        yield run


if __name__ == "__main__":
    initdb()
    subprocess.run([sys.executable, "-m", "airflow", "dags", "reserialize"], check=True)
    dags = DagBag(os.environ["AIRFLOW__CORE__DAGS_FOLDER"]).dags
    seen = {"version": airflow.__version__, "failures": outcome(dags["failures"]), "killed": killed(), "starts": []}
    seen["upkeep"] = outcome(dags["upkeep"])
    for day, run in enumerate(scheduled_runs(dags["daily_features"], 2), 1):
        seen["starts"].append(run.run_after.isoformat())
        seen[f"day {day}"] = outcome(
            dags["daily_features"], logical_date=run.logical_date, run_conf={"root": str(ROOT)}
        )
    seen["left running"] = [own.cmdline() for own in psutil.Process().children(True) if "--json" in own.cmdline()]
    (ROOT / "seen.json").write_text(json.dumps(seen))
