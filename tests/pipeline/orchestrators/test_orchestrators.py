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

from featpack.pipeline.orchestrators.child import _metrics
from featpack.storage import Output
from support.data import ROOT
from support.operations import assert_holds, day, pack, save

SUPPORT = ROOT / "tests/support/airflow"
QUIET = {"DO_NOT_TRACK": "1", "SCARF_ANALYTICS": "false", "OTEL_SDK_DISABLED": "true", "NO_GCE_CHECK": "true"}


def run_python(*arguments, cwd, python=sys.executable, **environment):
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | QUIET | {"PATH": path} | {name: str(value) for name, value in environment.items()}
    ended = subprocess.run([python, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=1500)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-6000:]
    return ended.stdout + ended.stderr


def test_importing_the_pipeline_imports_no_orchestrator_and_no_store_client(tmp_path):
    names = run_python("-c", "import sys, featpack.pipeline; print(*sys.modules)", cwd=tmp_path).split()
    assert "featpack.pipeline" in names and not {"airflow", "kfp", "boto3", "google.cloud.storage"} & set(names)


@pytest.mark.parametrize(("errors", "worst"), [([0.0, 0.25], 0.25), ([0.0], 0.0), ([0.25, None], None), ([], None)])
def test_the_worst_error_is_unknown_if_any_is(errors, worst):
    features = [{"nmse": error, "clipped_share": 0.0, "missing_share": 0.0} for error in errors]
    assert _metrics({"features": features, "sparse": []})["max_nmse"] == worst
    assert _metrics({"features": features[1:], "sparse": features[:1]})["max_nmse"] == worst


def test_the_error_after_an_append_is_that_of_the_new_rows(source, tmp_path):
    pack(source, tmp_path / "out", "--bits", 4)
    appended = pack(save(tmp_path / "new", day(2)), tmp_path / "out", "--append")
    assert _metrics(appended)["nmse"] == appended["run"]["nmse"] != appended["nmse"]


@pytest.fixture(scope="module", params=["3.1", "3.3"])
def airflow(request, tmp_path_factory):
    """The folder that the DAGs worked in, what became of their tasks, and the log."""
    python = ROOT / ".venv-airflow/bin/python" if request.param == "3.1" else Path(sys.executable)
    assert python.exists(), "Run `make test-runners`, which installs Airflow 3.1."
    root = tmp_path_factory.mktemp("airflow")
    for number, name in enumerate(["train", "days/2026-01-01", "days/2026-01-02"]):
        save(root / name, day(number))
    (save(root / "corrupt", day(0)) / "part-1.parquet").write_bytes(b"PAR1")
    (root / "strict.yaml").write_text("bits: 1\nmax_error: 0.01\n")
    shutil.copytree(SUPPORT / "dags", root / "dags")
    shutil.copy(ROOT / "examples/airflow/daily_features.py", root / "dags")
    # A job aimed at one of these folders cannot finish.
    with FileLock(root / "killed/.manifest.json.lock"), FileLock(root / "timeout/.manifest.json.lock"):
        log = run_python(
            SUPPORT / "in_airflow.py",
            cwd=root,
            python=python,
            TEST_ROOT=root,
            AIRFLOW_HOME=root / "home",
            AIRFLOW__CORE__DAGS_FOLDER=root / "dags",
            AIRFLOW__CORE__LOAD_EXAMPLES=False,
            AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT=600,
            AIRFLOW__CORE__HOSTNAME_CALLABLE="socket.gethostname",
        )
    seen = json.loads((root / "seen.json").read_text())
    assert seen["version"].startswith(f"{request.param}.")
    return root, seen, log


@pytest.mark.runners
def test_the_example_dag_packs_a_day_only_once_it_has_ended(airflow):
    root, seen, _ = airflow
    packed_days = [run.name for run in Output(root / "packed").table().entry.runs]
    assert dict(zip(seen["starts"], packed_days, strict=True)) == {
        "2026-01-02T00:00:00+00:00": "2026-01-01",
        "2026-01-03T00:00:00+00:00": "2026-01-02",
    }


@pytest.mark.runners
def test_the_example_dag_fits_once_and_appends_each_day(airflow):
    root, seen, _ = airflow
    assert {(task["state"], task["tries"]) for name in ("day 1", "day 2") for task in seen[name].values()} == {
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
        "unknown_error": ("success", 1),
    }
    assert "unknown key 'bitz'" in log and "part-1.parquet" in log and "--max-error 0.01 is exceeded" in log
    assert Output(root / "retried").manifest.rows == 400


@pytest.mark.runners
def test_tasks_upsert_delete_and_compact(airflow):
    root, seen, _ = airflow
    results = {name: task["xcom"]["return_value"] for name, task in seen["upkeep"].items()}
    assert [results[name]["removed_rows"] for name in ("look", "window", "erase")] == [400, 400, 1]
    assert results["erase"]["not_found"] == 1
    assert_holds(root / "living", day(1)[1:])
    assert Output(root / "living").table().entry.format == "parquet"


@pytest.mark.runners
def test_an_unknown_error_is_pushed_as_none(airflow):
    metrics = airflow[1]["failures"]["unknown_error"]["xcom"]["return_value"]
    assert (metrics["nmse"], metrics["max_nmse"], metrics["max_missing_share"]) == (None, None, 0)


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
def test_the_uri_example_runs_under_kfp_and_writes_where_it_is_told(tmp_path):
    train, _ = save(tmp_path / "train", day(0)), save(tmp_path / "test", day(1))
    log = run_python(ROOT / "examples/kfp/pack_uris.py", tmp_path, cwd=tmp_path)
    assert f"{tmp_path}/packed/test/manifest.json" in log.splitlines()
    assert_holds(tmp_path / "packed/train", day(0))
    assert_holds(tmp_path / "packed/test", day(1))
    fit_id = pack(train, tmp_path / "local", "--bits", 4)["fit_id"]
    assert Output(tmp_path / "packed/test").table().entry.fit_id == fit_id
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("out/kfp/**/executor_output.json")]
    assert [report["artifacts"]["metrics"]["artifacts"][0]["metadata"]["rows"] for report in reports] == [400, 400]


@pytest.mark.runners
@pytest.mark.parametrize(
    ("uri", "place"),
    [(f"{scheme}://bucket/in",) * 2 for scheme in ("gs", "s3", "s3a")] + [("minio://bucket/in", "/minio/bucket/in")],
)
def test_an_artifact_is_read_at_its_url_if_featpack_can_reach_that(uri, place, monkeypatch):
    from kfp.dsl import Dataset, Metrics

    from featpack.pipeline.orchestrators import kubeflow

    started = []
    result = {"fit_id": "f", "rows": 1, "bytes_per_row": 1}
    monkeypatch.setattr(kubeflow, "_run", lambda settings, metrics: started.append(settings) or result)
    kubeflow.execute(Dataset(uri=uri), Dataset(uri=f"{uri}-packed"), Metrics(), None, None)
    assert started == [{"input": place, "output": f"{place}-packed"}]


@pytest.mark.runners
@pytest.mark.parametrize(
    ("component", "locations"),
    [
        ("apply_component", dict.fromkeys(["data", "fit", "packed"], "system.Dataset")),
        # Kubeflow would copy a data set to the pod, and refuse one outside its pipeline root.
        ("uri_component", dict.fromkeys(["data_uri", "output_uri", "fit_uri", "packed_uri"], "STRING")),
    ],
)
def test_the_compiled_component_has_typed_inputs_and_outputs(tmp_path, component, locations):
    script = f"from featpack.pipeline.orchestrators.kubeflow import {component} as make; from kfp import compiler"
    run_python("-c", f"{script}; compiler.Compiler().compile(make('own/image:1'), 'component.yaml')", cwd=tmp_path)
    compiled = yaml.safe_load((tmp_path / "component.yaml").read_text())
    (component,), (executor,) = compiled["components"].values(), compiled["deploymentSpec"]["executors"].values()
    types = {
        name: field.get("parameterType") or field["artifactType"]["schemaTitle"]
        for side in ("inputDefinitions", "outputDefinitions")
        for group in component[side].values()
        for name, field in group.items()
    }
    assert types == {
        **locations,
        **dict.fromkeys(["manifest", "fit_id"], "STRING"),
        "options": "STRUCT",
        "metrics": "system.Metrics",
        "rows": "NUMBER_INTEGER",
    }
    assert executor["container"]["image"] == "own/image:1"
