"""Whole jobs on two cores, start-up included."""

import os
import tempfile
from collections.abc import Iterator

from .inputs import dataset
from .measure import PYTHON, Figure, featpack, peer, run_all, run_once

TFT_PYTHON = ".venv-tft/bin/python"


def floor(rows: int, repeats: int) -> Iterator[Figure]:
    vector, scalars = dataset("vector", rows), dataset("scalars", rows)
    groups = dataset("vector-groups", rows)
    cost = run_all(
        {
            "vector": featpack(vector, "--id", "id"),
            "vector floor": peer("floor", vector),
            "scalars": featpack(scalars, "--id", "id"),
            "scalars floor": peer("floor", scalars),
            "groups": featpack(groups, "--id", "id"),
            "groups floor": peer("floor", groups),
            "faiss": peer("faiss_script", vector),
            "npy": featpack(dataset("npy", rows)),
            "tfrecord": featpack(dataset("tfrecord", rows), "--id", "id"),
        },
        repeats,
    )

    def against(what: str, own: str, other: str, target: str) -> Figure:
        detail = ", against ".join(
            f"{cost[name].seconds:.1f} s and {cost[name].gigabytes:.2f} GB" for name in (own, other)
        )
        return Figure(what, cost[own].seconds / cost[other].seconds, target, detail)

    yield against("Job time over the read floor's, one vector column", "vector", "vector floor", "<= 2")
    yield against("Job time over the read floor's, 128 scalar columns", "scalars", "scalars floor", "<= 2")
    what = "Job time over the read floor's, one vector column with no dictionaries in 50,000-row groups"
    yield against(what, "groups", "groups floor", "<= 2")
    yield Figure("Peak GB of those jobs", max(cost["vector"].gigabytes, cost["scalars"].gigabytes), "<= 1", "")
    yield against("Job time over an in-memory faiss script's", "vector", "faiss", "<= 1")
    yield against("Job time from .npy over that from Parquet", "npy", "vector", "<= 1")
    yield against("Job time from TFRecord over that from Parquet", "tfrecord", "vector", "<= 2")


def pipelines(rows: int, repeats: int) -> Iterator[Figure]:
    """The other Beam pipelines get fewer rows, or they would take a quarter of an hour."""
    seconds = run_all({"own": featpack(dataset("vector", rows), "--id", "id")}, repeats)["own"].seconds
    own = rows * 128 / seconds / 1e6
    for what, name, python, share, target in (
        ("TensorFlow Transform's", "tensorflow_transform", TFT_PYTHON, 4, ">= 20"),
        ("those of GiGL's method", "gigl_method", PYTHON, 25, ">= 50"),
    ):
        other = rows // share * 128 / run_once(peer(name, dataset("vector", rows // share), python)).seconds / 1e6
        yield Figure(
            f"Values a second over {what}",
            own / other,
            target,
            f"{own:.0f} million, against {other:.1f} on {rows // share:,} rows",
        )


def startup(rows: int, repeats: int) -> Iterator[Figure]:
    job = featpack(dataset("vector", 20_000), "--id", "id")
    cost = run_all({"job": job, "beam": [PYTHON, "-c", "import apache_beam"]}, repeats)
    warm, beam = cost["job"].seconds, cost["beam"].seconds
    yield Figure(
        "Time of a 20,000-row job over that of importing Beam",
        warm / beam,
        "<= 4",
        f"{warm:.1f} s, against {beam:.1f} s",
    )
    with tempfile.TemporaryDirectory() as empty:
        cold = run_once(job, {**os.environ, "NUMBA_CACHE_DIR": empty}).seconds
    yield Figure("Seconds of compilation in the first run", cold - warm, "<= 20", "")
