"""Runs the DAGs under Airflow in one process, and writes what became of each task to `$TEST_ROOT/seen.json`."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import psutil
from airflow.dag_processing.dagbag import DagBag
from airflow.models.xcom import XComModel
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


if __name__ == "__main__":
    initdb()
    dags = DagBag(os.environ["AIRFLOW__CORE__DAGS_FOLDER"]).dags
    seen = {"failures": outcome(dags["failures"]), "killed": killed()}
    for day in (1, 2):
        date = datetime(2026, 1, day, tzinfo=UTC)
        seen[f"day {day}"] = outcome(dags["daily_features"], logical_date=date, run_conf={"root": str(ROOT)})
    seen["left running"] = [own.cmdline() for own in psutil.Process().children(True) if "--json" in own.cmdline()]
    (ROOT / "seen.json").write_text(json.dumps(seen))
