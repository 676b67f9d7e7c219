"""The operator under Airflow's `dag.test()`, and the component under kfp's local runner."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from featpack.storage import Output
from operations_support import assert_holds, day, pack, save
from support import ROOT

HERE = Path(__file__).parent
QUIET = {"DO_NOT_TRACK": "1", "SCARF_ANALYTICS": "false", "OTEL_SDK_DISABLED": "true", "NO_GCE_CHECK": "true"}


def run_python(*arguments, cwd, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | QUIET | {"PATH": path} | {name: str(value) for name, value in environment.items()}
    ended = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=1500
    )
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-6000:]
    return ended.stdout + ended.stderr


def test_importing_the_pipeline_imports_no_orchestrator_and_no_store_client(tmp_path):
    names = run_python("-c", "import sys, featpack.pipeline; print(*sys.modules)", cwd=tmp_path).split()
    assert "featpack.pipeline" in names and not {"airflow", "kfp", "boto3", "google.cloud.storage"} & set(names)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """The folder that the DAGs worked in, what became of their tasks, and the log."""
    root = tmp_path_factory.mktemp("airflow")
    for number, name in enumerate(["train", "days/2026-01-01", "days/2026-01-02"]):
        save(root / name, day(number))
    (save(root / "corrupt", day(0)) / "part-1.parquet").write_bytes(b"PAR1")
    (root / "strict.yaml").write_text("bits: 1\nmax_error: 0.01\n")
    shutil.copytree(HERE / "dags", root / "dags")
    shutil.copy(ROOT / "examples/airflow/daily_features.py", root / "dags")
    # A job aimed at one of these folders cannot finish.
    with FileLock(root / "killed/.manifest.json.lock"), FileLock(root / "timeout/.manifest.json.lock"):
        log = run_python(
            HERE / "in_airflow.py",
            cwd=root,
            TEST_ROOT=root,
            AIRFLOW_HOME=root / "home",
            AIRFLOW__CORE__DAGS_FOLDER=root / "dags",
            AIRFLOW__CORE__LOAD_EXAMPLES=False,
            AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT=600,
            AIRFLOW__CORE__HOSTNAME_CALLABLE="socket.gethostname",
        )
    return root, json.loads((root / "seen.json").read_text()), log


@pytest.mark.runners
def test_the_example_dag_fits_once_and_appends_each_day(airflow):
    root, seen, _ = airflow
    assert {(own["state"], own["tries"]) for name in ("day 1", "day 2") for own in seen[name].values()} == {
        ("success", 1)
    }
    assert_holds(root / "packed", day(1), day(2))
    assert [run.name for run in Output(root / "packed").table().entry.runs] == ["2026-01-01", "2026-01-02"]
    assert len(list(root.glob("fit/jobs/*"))) == 1
    xcom = seen["day 2"]["pack_day"]["xcom"]
    assert (xcom["manifest"], xcom["rows"], xcom["bytes_per_row"]) == (f"{root}/packed/manifest.json", 800, 2)
    assert xcom["fit_id"] == seen["day 1"]["fit"]["xcom"]["fit_id"] == xcom["return_value"]["fit_id"]
    assert 0 < xcom["nmse"] <= xcom["max_nmse"] < 0.1 and 0 < xcom["max_clipped_share"] < 0.1


@pytest.mark.runners
def test_airflow_retries_only_what_a_retry_can_cure(airflow):
    root, seen, log = airflow
    assert {name: (task["state"], task["tries"]) for name, task in seen["failures"].items()} == {
        **dict.fromkeys(["bad_options", "bad_data", "gate", "timeout"], ("failed", 1)),
        "passing": ("success", 2),
    }
    assert "unknown key 'bitz'" in log and "part-1.parquet" in log and "--max-error 0.01 is exceeded" in log
    assert Output(root / "retried").manifest.rows == 400


@pytest.mark.runners
def test_a_killed_task_cancels_its_job(airflow):
    root, seen, _ = airflow
    assert seen["killed"] == {"was running": True, "error": "FeatpackError"}
    assert seen["left running"] == []
    assert not any((root / name / "manifest.json").exists() for name in ("killed", "timeout"))


@pytest.mark.runners
def test_the_example_pipeline_runs_under_kfp_and_passes_its_fit_on(tmp_path):
    train, test = save(tmp_path / "train", day(0)), save(tmp_path / "test", day(1))
    log = run_python(ROOT / "examples/kfp/pack_splits.py", train, test, cwd=tmp_path)
    outputs = list(tmp_path.rglob("manifest.json"))
    (manifest,) = (path for path in outputs if Output(path).manifest.config.get("fit"))
    assert len(outputs) == 2 and str(manifest) in log.splitlines()
    assert_holds(manifest.parent, day(1))
    fit_id = pack(train, tmp_path / "local", "--bits", 4)["fit_id"]
    reported = json.loads((manifest.parent.parent / "executor_output.json").read_text())
    assert reported["parameterValues"] == {"manifest": str(manifest), "fit_id": fit_id, "rows": 400}
    assert reported["artifacts"]["metrics"]["artifacts"][0]["metadata"]["bytes_per_row"] == 2


@pytest.mark.runners
def test_the_compiled_component_has_typed_inputs_and_outputs(tmp_path):
    script = "from featpack.pipeline.orchestrators.kubeflow import apply_component as make; from kfp import compiler"
    run_python("-c", f"{script}; compiler.Compiler().compile(make('own/image:1'), 'component.yaml')", cwd=tmp_path)
    compiled = yaml.safe_load((tmp_path / "component.yaml").read_text())
    (component,), (executor,) = compiled["components"].values(), compiled["deploymentSpec"]["executors"].values()
    types = {
        name: own.get("parameterType") or own["artifactType"]["schemaTitle"]
        for side in ("inputDefinitions", "outputDefinitions")
        for group in component[side].values()
        for name, own in group.items()
    }
    assert types == {
        **dict.fromkeys(["data", "fit", "packed"], "system.Dataset"),
        **dict.fromkeys(["manifest", "fit_id"], "STRING"),
        "options": "STRUCT",
        "metrics": "system.Metrics",
        "rows": "NUMBER_INTEGER",
    }
    assert executor["container"]["image"] == "own/image:1"
