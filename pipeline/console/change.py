"""The flags and the printed result of the commands that change packed rows."""

import argparse
import json
import shlex
from typing import Any

from ...quantization.errors import listing
from ..config.runner import RunnerOptions
from ..maintenance import RUNNER_OPTIONS, Change
from .flags import add_option_flags, config_from
from .summary import console

_TOTALS = ("rows", "added_rows", "removed_rows", "shards_replaced", "shards_written")


def add_change_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the output's folder, the flags that say where to run, `--dry-run` and `--json`."""
    parser.usage = "%(prog)s DIR [RUNNER.yaml ...] [options] [Beam's options]"
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--dry-run", action="store_true", help="print what would change, and change nothing")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_option_flags(parser, RUNNER_OPTIONS)
    parser.set_defaults(takes_config=True, own_flags=parser._option_string_actions)


def runner_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `delete` and `compact` from those flags, Beam's own, and the runner's keys in config files."""
    flags = {name: value for name, value in vars(arguments).items() if name in (*RUNNER_OPTIONS, "rest")}
    options = config_from(argparse.Namespace(**flags), arguments.own_flags).given(RunnerOptions)
    return options | {"dry_run": arguments.dry_run, "progress": True}


def print_change(change: Change, as_json: bool) -> None:
    """Print a change as text, or as one line of JSON."""
    if as_json:
        head = {"status": 0, "output": change.output, "dry_run": change.dry_run}
        head |= {key: getattr(change, key) for key in _TOTALS}
        tables = {name: table.model_dump() for name, table in change.tables.items()}
        print(
            json.dumps(
                head | {"tables": tables, "not_found": change.not_found, "warnings": change.warnings}, default=_id_text
            )
        )
        return
    out = console()
    for name, table in change.tables.items():
        where = f"{change.output}, table {name}" if len(change.tables) > 1 else change.output
        out.print(f"{where}: {'would have ' * change.dry_run}{table.rows:,} rows", style="bold")
        lines = {
            "added": table.added_rows and f"{table.added_rows:,} rows",
            "removed": table.removed_rows and f"{table.removed_rows:,} rows",
            "dropped runs": listing(table.dropped_runs),
            "shards": f"{table.shards_replaced:,} replaced by {table.shards_written:,}"
            if table.shards_replaced
            else "none rewritten",
        }
        for heading, text in lines.items():
            if text:
                out.print(f"  {heading:<15}{text}")
    if change.not_found:
        some = listing(map(_id_text, change.not_found))
        out.print(f"Not found: {len(change.not_found):,} of the ids ({some}). --json lists all.")
    for warning in change.warnings:
        out.print(f"Warning: {warning}", style="yellow")
    if change.dry_run:
        out.print("This was a dry run: nothing has changed.")
    else:
        out.print(
            f"Files that are no longer listed stay in the folder until: featpack clean {shlex.quote(change.output)}"
        )


def _id_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
