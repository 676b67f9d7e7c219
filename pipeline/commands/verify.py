"""Check an output's checksums, cached files, ids and edges, and its rows against the input."""

import argparse

from ...quantization.errors import DataError
from ...storage import Output
from ...storage.tools.verify import verify

_MAX_FAULTS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack verify`."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--source",
        nargs="*",
        action="extend",
        metavar="PATH",
        help="pack this input again and compare every column; without a path, the files or version that the job read",
    )
    parser.add_argument("--id-file", metavar="PATH", help="with --source: ids in place of those that the job read")
    parser.add_argument("--label-file", metavar="PATH", help="the same for labels")
    parser.add_argument("--allow-duplicates", action="store_true", help="accept an id that several rows have")


def main(arguments: argparse.Namespace) -> None:
    """Print OK, or raise a `DataError` that lists the faults."""
    output = Output(arguments.folder)
    options = {name: getattr(arguments, name) for name in ("source", "allow_duplicates", "id_file", "label_file")}
    if faults := verify(output, **options):
        if len(faults) > _MAX_FAULTS_SHOWN:
            faults = [*faults[:_MAX_FAULTS_SHOWN], f"{len(faults) - _MAX_FAULTS_SHOWN:,} more faults are not shown."]
        raise DataError("\n".join(faults))
    compared = "" if arguments.source is None else ", and the rows match the repacked source"
    print(f"OK: {output.folder} has {output.manifest.rows:,} rows. Its checksums match{compared}.")
    if compared and (skipped := sum(run.rejected for table in output.manifest.tables.values() for run in table.runs)):
        print(f"The job skipped {skipped:,} bad rows, which are not in the output.")
