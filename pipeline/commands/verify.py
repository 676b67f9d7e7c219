"""Check an output's checksums, ids and edges, and its codes against the input."""

import argparse

from ...quantization.errors import DataError
from ...storage import Output
from ...storage.verify import verify

_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--source",
        nargs="*",
        action="extend",
        metavar="PATH",
        help="pack this input again and compare every row; without a path, the files that the job read",
    )
    parser.add_argument("--allow-duplicates", action="store_true", help="accept an id that several rows have")


def main(arguments: argparse.Namespace) -> None:
    output = Output(arguments.folder)
    if faults := verify(output, source=arguments.source, allow_duplicates=arguments.allow_duplicates):
        more = [f"{len(faults) - _SHOWN:,} more faults are not shown."] * (len(faults) > _SHOWN)
        raise DataError("\n".join(faults[:_SHOWN] + more))
    compared = "" if arguments.source is None else ", and equal to the source once packed"
    print(f"OK: the {output.manifest.rows:,} rows of {output.folder} are whole{compared}.")
