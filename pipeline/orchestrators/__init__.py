"""The job as a step of Airflow or Kubeflow Pipelines. Each module imports its orchestrator, which is an extra."""
