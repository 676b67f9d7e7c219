"""Whole jobs on a table, against the same jobs on the same Parquet files as a folder.

The Delta and Iceberg tables are made of the folder's own files. Lance has its own file format, and so no target.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import lance
import pyarrow.dataset as ds
from deltalake import convert_to_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from .inputs import dataset
from .measure import Figure, featpack, run_all, run_once

LAYOUTS = {"vector": "one list column", "scalars": "128 scalar columns"}
TARGETS = {"Delta": "<= 1.2", "Iceberg": "<= 1.2", "Lance": ""}


def _tables(folder: Path) -> dict[str, Path]:
    tables = {name: folder.with_name(f"{folder.name}-{name.lower()}") for name in TARGETS}
    for path in tables.values():
        shutil.rmtree(path, ignore_errors=True)
    rows = ds.dataset(folder)
    convert_to_deltalake(shutil.copytree(folder, tables["Delta"], copy_function=os.link))
    catalog = SqlCatalog("bench", uri="sqlite://")
    catalog.create_namespace("bench")
    table = catalog.create_table("bench.rows", rows.schema, tables["Iceberg"].absolute().as_uri())
    table.add_files([path.absolute().as_uri() for path in sorted(folder.iterdir())])
    lance.write_dataset(rows, tables["Lance"])
    return tables


def _job(source: Path) -> list[str]:
    # With an absolute path, `run_once` does not try to load a table's folders as files.
    _, *words = featpack(source.absolute(), "--id", "id")
    return [str(Path(sys.executable).with_name("featpack")), *words]


def tables(rows: int, repeats: int) -> Iterator[Figure]:
    for layout in LAYOUTS:
        folder = dataset(layout, rows // 2)
        jobs = {name: _job(path) for name, path in ({"folder": folder} | _tables(folder)).items()}
        run_once(jobs["folder"])  # Compiles the kernels, and fills the page cache.
        costs = run_all(jobs, repeats)
        for name, target in TARGETS.items():
            own, plain = costs[name], costs["folder"]
            detail = ", against ".join(
                f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s and {cost.gigabytes:.2f} GB"
                for cost in (own, plain)
            )
            what = f"Job time from {name} over that from a folder, {LAYOUTS[layout]}"
            yield Figure(what, own.seconds / plain.seconds, target, detail)
