"""Jobs with `--fit-rows`, against one read of their input and against two passes."""

from collections.abc import Iterator

from featpack.storage import Output

from .inputs import dataset, repeated
from .measure import OUTPUT, Figure, featpack, peer, run_all, run_once

FIT_ROWS = 200_000
_INPUTS = {"vector": "pyarrow's defaults", "vector-groups": "no dictionaries, 50,000-row groups"}


def one_pass(rows: int, repeats: int) -> Iterator[Figure]:
    for kind, what in _INPUTS.items():
        source = repeated(dataset(kind, rows), 10)
        jobs = {
            "once": featpack(source, "--id", "id", "--fit-rows", str(FIT_ROWS)),
            "twice": featpack(source, "--id", "id"),
        }
        cost = run_all({**jobs, "read": peer("one_read", source)}, repeats)
        once, twice, read = (cost[name].seconds for name in ("once", "twice", "read"))
        detail = f"{once:.1f} s and {cost['once'].gigabytes:.2f} GB, against {read:.1f} s"
        yield Figure(f"Time with `--fit-rows` over one read, {what}", once / read, "<= 1.5", detail)
        yield Figure("The same over two passes", once / twice, "", f"{once:.1f} s, against {twice:.1f} s")


def one_pass_error(rows: int, repeats: int) -> Iterator[Figure]:
    source = dataset("vector-groups", rows)
    for options in (("--bits", "4"), ("--bits", "8"), ("--scheme", "means"), ("--scheme", "pca", "--bits", "2")):
        errors = []
        for sample in ((), ("--fit-rows", str(FIT_ROWS))):
            run_once(featpack(source, *options, *sample))
            errors.append(Output(OUTPUT).table().read_quality().error)
        reads = "one read" if Output(OUTPUT).table().entry.fit_rows else "fitted again from all rows"
        what = f"Error with `--fit-rows` over that of two passes, `{' '.join(options)}`"
        yield Figure(what, errors[1] / errors[0], "<= 1.05", f"{errors[1]:.4g}, against {errors[0]:.4g}; {reads}")
