"""`pack`: the time of a small table, and the memory of a long iterator."""

import statistics
import subprocess
from collections.abc import Iterator

from .inputs import dataset
from .measure import OUTPUT, PYTHON, Figure, featpack, run_all

_SMALL = """
import sys, time, numpy, pyarrow
from featpack.storage import pack
x = numpy.random.default_rng(0).standard_normal((128, 20_000), dtype="f4")
table = pyarrow.table({"id": numpy.arange(20_000), "x": pyarrow.FixedSizeListArray.from_arrays(x.reshape(-1), 128)})
for _ in range(2):
    start = time.perf_counter()
    pack(table.slice(_), sys.argv[1], id="id", bits=4, overwrite=True)
    print(time.perf_counter() - start)
"""
_ITERATOR = """
import sys, numpy
from featpack.storage import pack
x = numpy.random.default_rng(0).standard_normal((1000, 128), dtype="f4")
pack(x, sys.argv[1] + "/fit", bits=4)
batches = (x * (1 + step / 1e6) for step in range(int(sys.argv[2]) // 1000))
pack(batches, sys.argv[1] + "/rows", fit=sys.argv[1] + "/fit")
"""


def small_pack(rows: int, repeats: int) -> Iterator[Figure]:
    runs = [subprocess.check_output([PYTHON, "-c", _SMALL, str(OUTPUT)]).split() for _ in range(repeats + 1)]
    first, later = (statistics.median(map(float, times)) for times in zip(*runs[1:], strict=True))
    job = run_all({"job": featpack(dataset("vector", 20_000), "--id", "id")}, repeats)["job"].seconds
    detail = f"{later:.2f} s for a later call; `featpack run` takes {job:.1f} s"
    yield Figure("Seconds of a process's first `pack` of 20,000 x 128", first, "<= 1", detail)


def packed_iterator(rows: int, repeats: int) -> Iterator[Figure]:
    sizes = {"short": rows // 2, "long": 5 * rows}
    cost = run_all({name: [PYTHON, "-c", _ITERATOR, str(OUTPUT), str(size)] for name, size in sizes.items()}, 1)
    short, long = cost["short"], cost["long"]
    detail = f"{long.gigabytes:.2f} GB and {long.seconds:.0f} s for {5 * rows:,} rows, against {short.gigabytes:.2f} GB"
    yield Figure(
        "Memory of `pack` with a fit, for 10 times the rows", long.gigabytes / short.gigabytes, "<= 1.5", detail
    )
