"""A job of ten billion rows, worked out from the costs of two smaller ones."""

import pickle
from collections.abc import Iterator

from featpack.storage import Output
from featpack.storage.access.id_table import integer_index_bytes

from .inputs import dataset, repeated
from .measure import OUTPUT, Figure, featpack, run_once
from .one_pass import FIT_ROWS

ROWS, WORKERS = 10**10, 2


def ten_billion(rows: int, repeats: int) -> Iterator[Figure]:
    for what, options in (("with `--fit-rows`", ("--fit-rows", str(FIT_ROWS))), ("in two passes", ())):
        seconds, units, manifest = _extrapolated(rows, *options)
        nanoseconds = WORKERS * seconds / (ROWS * 128) * 1e9
        yield Figure(f"Core-hours {what}", WORKERS * seconds / 3600, "", f"{nanoseconds:.1f} core-nanoseconds a value")
    output = Output(OUTPUT)
    summaries = output.table().entry.summaries
    summary = len(pickle.dumps(output.summaries(summaries).parts))
    yield Figure("Thousands of units and shards", units / 1000, "", f"{ROWS / units:,.0f} rows each")
    yield Figure("GB shuffled", units * summary / 1e9, "", f"at most {summary / 1e6:.1f} MB a unit, and no rows")
    yield Figure("Summaries in each merge", units**0.5, "", "two levels, for every block of 128 features")
    yield Figure("MB of manifest", manifest / 1e6, "", f"{manifest / units:.0f} bytes a shard")
    stored = (OUTPUT / summaries).stat().st_size
    yield Figure("MB of stored statistics", stored / 1e6, "", f"at {10 * rows:,} rows; only the counts' digits grow")
    yield Figure("GB of id index", integer_index_bytes(ROWS) / 1e9, "", "integer ids; none if they are consecutive")


def _extrapolated(rows: int, *options: str) -> list[float]:
    """Seconds, shards and manifest bytes. The difference between two jobs leaves out what does not grow with rows."""
    costs = []
    for source in (dataset("vector", rows), repeated(dataset("vector", rows), 10)):
        seconds = run_once(featpack(source, "--id", "id", *options)).seconds
        costs.append((seconds, len(Output(OUTPUT).table().entry.shards), (OUTPUT / "manifest.json").stat().st_size))
    return [(large - small) * ROWS / (9 * rows) for small, large in zip(*costs, strict=True)]
