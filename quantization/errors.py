"""The errors that featpack raises on purpose. Each carries the exit status of the command line."""

from collections.abc import Iterable
from difflib import get_close_matches


class FeatpackError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_status = 1


class ConfigError(FeatpackError, ValueError):
    """The options or arguments cannot work, whatever the rows hold."""

    exit_status = 2


class DataError(FeatpackError, ValueError):
    """An input or an artifact holds something that featpack refuses."""

    exit_status = 3


class GateError(FeatpackError):
    """The packed features are worse than a limit that the user set."""

    exit_status = 4


class BadValueError(DataError):
    """One value of a batch is unusable. Callers that know the file and the names restate the place."""

    def __init__(self, row: int, column: int | str, problem: str) -> None:
        super().__init__(row, column, problem)
        self.row = row
        self.column = column
        self.problem = problem

    def __str__(self) -> str:
        return f"row {self.row}, column {self.column!r}: {self.problem}"


def error_for(exit_status: int, message: str) -> FeatpackError:
    """Rebuild an error that travelled as a value."""
    kinds = {kind.exit_status: kind for kind in (ConfigError, DataError, GateError)}
    return kinds.get(exit_status, FeatpackError)(message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, with a leading space, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Names joined for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest
