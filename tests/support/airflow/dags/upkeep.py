"""An output's upkeep, for `test_orchestrators.py`."""

import os

from airflow.sdk import DAG, chain

from featpack.pipeline.orchestrators.airflow import FeatpackOperator

ROOT = os.environ["TEST_ROOT"]
SHARED = {"output_dir": f"{ROOT}/living"}

with DAG("upkeep"):
    chain(
        *(
            FeatpackOperator(
                task_id=name, input=f"{ROOT}/{folder}", run_name=name, options={"id": "id", "upsert": True}, **SHARED
            )
            for name, folder in {"old": "train", "new": "days/2026-01-01"}.items()
        ),
        FeatpackOperator(task_id="look", command="delete", options={"runs": "new", "dry_run": True}, **SHARED),
        FeatpackOperator(task_id="window", command="delete", options={"runs": ["{{ 'old' }}"]}, **SHARED),
        FeatpackOperator(task_id="erase", command="delete", options={"ids": [10**6, 7], "workers": 1}, **SHARED),
        FeatpackOperator(task_id="compact", command="compact", options={"format": "parquet", "lean": True}, **SHARED),
    )
