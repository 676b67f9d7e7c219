"""Remove rows from an output, by id or by run."""

import argparse

from ...quantization.errors import ConfigError
from ..console.change import add_change_arguments, print_change, runner_options
from ..console.flags import add_option_flags
from ..maintenance import ID_FILE_OPTIONS, delete


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack delete`."""
    parser.add_argument(
        "--ids", action="append", metavar="FILE", help="a file, folder or glob with the ids to delete, as for --id-file"
    )
    parser.add_argument(
        "--run", action="append", default=[], metavar="NAME", help="a run to drop, by name or glob; may repeat"
    )
    parser.add_argument("--table", metavar="NAME", help="default: the only table with ids, or all that have the run")
    parser.add_argument(
        "--id", metavar="COLUMN", help="the file's column of ids, if its name is not that of the output's"
    )
    parser.add_argument("--with-edges", action="store_true", help="also delete the edges of deleted nodes")
    add_change_arguments(parser)
    add_option_flags(parser, ID_FILE_OPTIONS)


def main(arguments: argparse.Namespace) -> None:
    """Delete the rows, and print what changed."""
    ids, *others = arguments.ids or [None]
    if others:
        raise ConfigError("--ids takes one path. For several files, give their folder or a glob in quotes.")
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in (*ID_FILE_OPTIONS, "table", "id", "with_edges")
    }
    print_change(
        delete(arguments.folder, ids=ids, runs=arguments.run, **given, **runner_options(arguments)), arguments.json
    )
