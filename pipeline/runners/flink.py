"""A job as a Flink cluster knows it. Beam neither tells its id nor passes on a request to cancel it."""

import requests

_TIMEOUT_SECONDS = 10


def find_job(master: str, name: str) -> str | None:
    response = requests.get(f"{master}/v1/jobs/overview", timeout=_TIMEOUT_SECONDS)
    response.raise_for_status()
    return next((job["jid"] for job in response.json()["jobs"] if job["name"] == name), None)


def cancel_job(master: str, name: str) -> None:
    if job := find_job(master, name):
        requests.patch(f"{master}/v1/jobs/{job}", params={"mode": "cancel"}, timeout=_TIMEOUT_SECONDS)
