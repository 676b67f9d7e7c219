"""Describe an output."""

import argparse

from ...storage import Output
from ...storage.tools.describe import describe
from ..console.json_output import print_json
from ..console.summary import print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack inspect`."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--table", help="only this table")
    parser.add_argument("--all", action="store_true", help="list every feature, not only the worst")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def main(arguments: argparse.Namespace) -> None:
    """Print the output's description, as text or JSON."""
    description = describe(Output(arguments.folder), arguments.table)
    if arguments.json:
        print_json(description)
    else:
        print_summary(description, every_feature=arguments.all)
