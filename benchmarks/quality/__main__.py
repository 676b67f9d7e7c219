"""Error, recall and speed beside faiss, turbovec, rabitqlib and gguf, on held-out rows and one thread."""

import argparse
import os
import time
from fnmatch import fnmatchcase
from pathlib import Path

from threadpoolctl import threadpool_limits

from .datasets import Data, load
from .methods import Method, featpack_method, methods_of_bits, methods_of_size

HEADER = ["Method", "Bytes a row", "Error", "Recall@10", "Model, kB", "Fit, s", "Encode, M/s", "Decode, M/s"]
# These take a few bytes more than their bits, so `trellis` is also measured at each one's own length.
MET_AT_THEIR_LENGTH = ("turbovec", "rabitqlib", "gguf")


def speed(values: int, seconds: float | None) -> str:
    if seconds is None:
        return ""
    rate = values / seconds / 1e6
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def report(method: Method, data: Data) -> int:
    """Print a method's line, and return its bytes a row."""
    name, build = method
    start = time.process_time()
    fitted = build()
    fit_time = time.process_time() - start
    result = fitted.measure(data)
    error = "" if result.error is None else f"{result.error:.3g}"
    recall = "" if result.recall is None else f"{result.recall:.3f}"
    speeds = [speed(data.test.size, seconds) for seconds in (result.encode_time, result.decode_time)]
    cells = [name, str(result.row_bytes), error, recall, f"{result.model_bytes / 1e3:,.0f}", f"{fit_time:.1f}", *speeds]
    print("|", " | ".join(cells), "|", flush=True)
    return result.row_bytes


def compare(data: Data, args: argparse.Namespace) -> None:
    """Print the table of one data set."""

    def wanted(method: Method) -> bool:
        chosen, skipped = (any(fnmatchcase(method[0], glob) for glob in globs) for globs in (args.only, args.skip))
        return chosen and not skipped

    print("|", " | ".join(HEADER), "|\n|---" + "|---:" * (len(HEADER) - 1) + "|")
    all_bits = args.bits or data.bits
    for size in args.bytes or data.sizes or map(data.row_bytes, all_bits):
        for method in filter(wanted, methods_of_size(data, size, args.thorough)):
            report(method, data)
    for bits in all_bits:
        for method in filter(wanted, methods_of_bits(data, bits)):
            size = report(method, data)
            if method[0].startswith(MET_AT_THEIR_LENGTH) and wanted(ours := featpack_method("trellis", data, size)):
                report(ours, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="fetched data sets, or folders of Parquet files")
    parser.add_argument("--bits", nargs="+", type=int, choices=[1, 2, 4, 8], help="per feature")
    parser.add_argument("--bytes", nargs="+", type=int, help="per row, for the methods that take any size")
    parser.add_argument("--fit-rows", type=int, default=100_000, help="the most rows to fit on in a fetched data set")
    parser.add_argument("--rows", type=int, default=60_000, help="the most rows to use of a Parquet folder")
    parser.add_argument("--thorough", action="store_true", help="train faiss's quantizers for longer")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="methods to run, such as 'faiss*'")
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="methods to leave out")
    args = parser.parse_args()
    for folder in args.folders:
        data = load(folder, args.fit_rows, args.rows)
        print(f"\n{folder.name}: {len(data.train):,} rows fitted, {len(data.test):,} measured, {data.width} features\n")
        compare(data, args)


if __name__ == "__main__":
    os.environ["RAYON_NUM_THREADS"] = "1"  # turbovec's thread pool, which threadpoolctl does not know.
    with threadpool_limits(1):
        main()
