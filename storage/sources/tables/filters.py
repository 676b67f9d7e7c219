"""Checks on the text of `--where`. What it means is left to the table's library."""

import re
from collections.abc import Iterable
from itertools import accumulate

from ....quantization.errors import ConfigError

_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_VOLATILE = re.compile(
    r"\b((now|today|rand|random|uuid|generate_uuid)(?=\s*\()|current_(date|time|datetime|timestamp)\b)", re.IGNORECASE
)


def check_filter(where: str) -> None:
    """Raise `ConfigError` unless the filter can be `enclosed`, and gives the same rows each time."""
    code = _QUOTED.sub(" ", where)
    depths = list(accumulate(((mark == "(") - (mark == ")") for mark in code), initial=0))
    if min(depths) < 0 or depths[-1]:
        raise ConfigError(f"--where {where}: its parentheses do not match.")
    check_repeatable(where)


def check_repeatable(where: str) -> None:
    """Raise `ConfigError` if the filter depends on the clock or on chance."""
    if volatile := _VOLATILE.search(_QUOTED.sub(" ", where)):
        raise ConfigError(
            f"--where {where}: {volatile[0]} would pick other rows in each pass and retry. Write its value instead."
        )


def enclosed(where: str) -> str:
    """The filter as one term. Without this, deltalake and Lance ignore any words after a complete expression."""
    return f"({where}\n)" if "--" in where else f"({where})"


def named_columns(where: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that the filter may refer to. A word in a string can add one too many, which is harmless."""
    text = where.replace('""', '"').replace("``", "`").casefold()
    words = set(re.findall(r"\w+", text))
    return [name for name in names if name.casefold() in (words if re.fullmatch(r"\w+", name) else text)]
