"""Running `featpack plan` in tests."""

import json

from featpack.pipeline.cli import run_command


def plan(capsys, *arguments, status=0):
    """The command's JSON result."""
    capsys.readouterr()
    assert run_command(["plan", *map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def chosen(result, table="default"):
    """The recommended line of a table."""
    (line,) = (line for line in result["tables"][table]["settings"] if line["chosen"])
    return line
