"""A categorical column with ten million distinct values: the job's memory, and whether its vocabulary is exact."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featpack.storage import load_fit

from .inputs import FILES, FOLDER, sparse_ids
from .measure import OUTPUT, PYTHON, Figure, featpack, run_all

# Counts every value in memory with Arrow, and saves the million most frequent.
_IN_MEMORY = """
import sys, pyarrow.parquet as pq
counts = pq.read_table(sys.argv[1]).group_by("user").aggregate([("user", "count")])
pq.write_table(counts.sort_by([("user_count", "descending"), ("user", "ascending")])[:1_000_000], sys.argv[2])
"""


def _users(distinct: int) -> Path:
    """Strings of about 20 bytes in no order. Each occurs once, and a fifth as many rows again have a long tail."""
    folder = FOLDER / f"categories-{distinct}"
    if not (folder / f"{FILES - 1}.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(0)
        numbers = random.permutation(np.r_[np.arange(distinct), random.zipf(1.1, distinct // 5) % distinct])
        for index, part in enumerate(np.array_split(sparse_ids(0, distinct)[numbers], FILES)):
            users = pc.binary_join_element_wise("u", pa.array(part).cast(pa.string()), "")
            pq.write_table(pa.table({"user": users}), folder / f"{index}.parquet", row_group_size=100_000)
    return folder


def many_categories(rows: int, repeats: int) -> Iterator[Figure]:
    distinct, expected = rows * 5 // 2, FOLDER / "categories-expected.parquet"
    fewer, source = _users(distinct // 4), _users(distinct)
    commands = {
        "in_memory": [PYTHON, "-c", _IN_MEMORY, str(source), str(expected)],
        "fewer": featpack(fewer, "--categorical", "user"),
        "job": featpack(source, "--categorical", "user"),  # Last, so that its output stays.
    }
    cost = run_all(commands, 1)
    job, peer = cost["job"], cost["in_memory"]
    exact = (
        load_fit(OUTPUT)
        .vocabulary("user")
        .values.cast(pa.string())
        .equals(pq.read_table(expected)["user"].combine_chunks())
    )
    yield Figure("Vocabulary equal to that of exact counts in memory", float(exact), ">= 1", "the top 1,000,000")
    detail = f"{job.gigabytes:.2f} GB for {distinct:,}, against {cost['fewer'].gigabytes:.2f} GB"
    yield Figure(
        "Memory for 4 times the distinct categories", job.gigabytes / cost["fewer"].gigabytes, "<= 1.25", detail
    )
    detail = f"{job.gigabytes:.2f} GB, against {peer.gigabytes:.2f} GB"
    yield Figure("That job's memory over Arrow's for counting them", job.gigabytes / peer.gigabytes, "", detail)
    detail = f"{job.seconds:.0f} s for both passes, against {peer.seconds:.0f} s"
    yield Figure("Its time over Arrow's", job.seconds / peer.seconds, "", detail)
