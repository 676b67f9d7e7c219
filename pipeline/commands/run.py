"""Fit the input's features and pack them."""

import argparse

from ..console.change import print_change
from ..console.flags import add_config_arguments, config_from
from ..console.outcome import run_and_print
from ..maintenance import dry_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack run`."""
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="With --upsert or --append: print what would change, and change nothing."
    )


def main(arguments: argparse.Namespace) -> None:
    """Fit and pack the input, and print the outcome."""
    config = config_from(arguments)
    if arguments.dry_run:
        print_change(dry_run(config), config.json_output)
    else:
        run_and_print(config, pack=True)
