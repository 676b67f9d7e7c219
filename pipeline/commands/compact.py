"""Merge an output's small shards, change their format, or strip its statistics."""

import argparse

from ..console.change import add_change_arguments, print_change, runner_options
from ..maintenance import FULL_SHARD, compact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack compact`."""
    parser.add_argument("--format", metavar="FORMAT", help="rewrite all shards in this format, as for `featpack run`")
    parser.add_argument("--lean", action="store_true", help="also remove the statistics and the rejected rows")
    parser.add_argument(
        "--shard-size", default=FULL_SHARD, metavar="SIZE", help=f"merge up to this size; default: {FULL_SHARD}"
    )
    parser.add_argument("--table", metavar="NAME", help="default: all tables")
    add_change_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    """Compact the output, and print what changed."""
    given = {name: getattr(arguments, name) for name in ("format", "lean", "shard_size", "table")}
    print_change(compact(arguments.folder, **given, **runner_options(arguments)), arguments.json)
