"""Remove the shards and scratch files that the manifest does not list."""

import argparse
import json
import re

from rich.filesize import decimal

from ...quantization.errors import listing
from ...storage.job.clean import clean

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _duration(text: str) -> float:
    if text == "0":
        return 0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
        return float(match[1]) * _SECONDS[match[2]]
    raise argparse.ArgumentTypeError(f"expected a time with its unit, such as 90s, 30m, 12h, 7d or 2w, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack clean`."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--older-than",
        type=_duration,
        metavar="TIME",
        help="also remove unfinished jobs that have written nothing for this long, such as 12h or 7d",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the files, and remove nothing")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def main(arguments: argparse.Namespace) -> None:
    """Remove the files, or only list them, and print the total."""
    cleaned = clean(arguments.folder, older_than=arguments.older_than, dry_run=arguments.dry_run)
    paths, size = sorted(file.path for file in cleaned.removed), sum(file.size for file in cleaned.removed)
    if arguments.json:
        result = {"dry_run": arguments.dry_run, "removed": paths, "bytes": size, "spared_jobs": cleaned.spared}
        print(json.dumps({"status": 0, **result, "folder_bytes": cleaned.folder_bytes}))
        return
    if arguments.dry_run and paths:
        print(*paths, sep="\n")
    verb = "Would remove" if arguments.dry_run else "Removed"
    left = "" if cleaned.folder_bytes is None else f", leaving {decimal(cleaned.folder_bytes)} in the folder"
    print(f"{verb} {len(paths):,} file{'s' * (len(paths) != 1)} ({decimal(size)}){left}.")
    if cleaned.spared:
        hint = " --older-than removes idle ones." if arguments.older_than is None else ""
        print(f"Kept unfinished jobs, which may be running or be resumed: {listing(cleaned.spared)}.{hint}")
