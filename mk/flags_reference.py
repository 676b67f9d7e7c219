"""Prints every command's flags as Markdown, for docs/reference/flags.md."""

import argparse
import importlib
import pkgutil
from collections.abc import Iterable

from featpack.pipeline import Config, commands
from featpack.pipeline.console.flags import add_option_flags
from featpack.storage.planning.config import AccessOptions


def flag_table(parser: argparse.ArgumentParser) -> str:
    """A row for each of the parser's arguments."""
    formatter = parser.formatter_class(parser.prog)
    lines = ["| Flag | Meaning | Default |", "|---|---|---|"]
    for action in parser._actions:
        field = Config.model_fields.get(action.dest) if action.default == argparse.SUPPRESS else None
        default = field.get_default(call_default_factory=True) if field else action.default
        meaning = (action.help or "").replace("%%", "%").replace("|", "\\|").split()
        cells = [
            f"`{formatter._format_action_invocation(action)}`",
            " ".join(meaning),
            f"`{default}`" if default else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def sections() -> Iterable[str]:
    """Markdown blocks. Commands that have the same flags share a section."""
    by_table: dict[str, dict[str, str]] = {}
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        by_table.setdefault(flag_table(parser), {})[found.name.replace("_", "-")] = module.__doc__
    for table, descriptions in by_table.items():
        yield f"## featpack {', '.join(descriptions)}"
        yield from (f"`{name}`: {description}" for name, description in descriptions.items())
        yield table
    parser = argparse.ArgumentParser(add_help=False)
    add_option_flags(parser, AccessOptions.model_fields)
    yield from ("## Every command", flag_table(parser))


if __name__ == "__main__":
    print(*sections(), sep="\n\n")
