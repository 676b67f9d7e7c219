"""What the tables' libraries share: their extras, their errors, and how they are told of a version."""

import importlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from types import ModuleType

from ....quantization.errors import ConfigError, DataError, FeatpackError
from ...errors import AccessDeniedError, StoreUnavailableError
from ...filesystems import files

_SECRET_NAME = re.compile(r"secret|token|passw|credential|authorization|(access|account|api)[-_.]?key", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\w[\w-]*=\S+")
_RUST_NOISE = re.compile(r"\x1b\[[\d;]*m|,? (location: )?/\S+\.rs:\d+:\d+|↳")
_DENIED = re.compile(
    r"\b40[13] (Forbidden|Unauthorized)|ACCESS_DENIED|(Access|Permission) ?denied|lacked the necessary privileges"
    r"|(Forbidden|Unauthorized|OAuth|AuthorizationExpired)Error",
    re.IGNORECASE,
)
_UNAVAILABLE = re.compile(
    r"\b(429|50[0234]) [A-Z]|error sending request|timed out|Connection ?(Error|refused|reset)|NETWORK_CONNECTION"
    r"|(ServiceUnavailable|Server)Error|SLOW_DOWN|request or response body error"
)


def import_library(module: str, extra: str) -> ModuleType:
    """Import a table's library. Raises `ConfigError` if its extra is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{extra.title()} tables need the {extra} extra: pip install 'featpack[{extra}]' ({error})."
        ) from None


def _without_secrets(text: str, settings: Iterable[tuple[str, object]]) -> str:
    for name, value in (*os.environ.items(), *settings):
        if _SECRET_NAME.search(name) and len(str(value)) >= _MIN_SECRET_LENGTH:
            text = text.replace(str(value), "***")
    return _URL_SECRETS.sub("***", text)


@contextmanager
def library_errors(
    problem: str, kind: type[FeatpackError] = DataError, settings: Iterable[tuple[str, object]] = ()
) -> Iterator[None]:
    """Raise a library's error as `kind`, after the words `problem`, unless a store or catalog is at fault.

    The libraries raise one class for nearly everything, so only the text tells. Secrets among the environment and
    `settings` are blanked out.
    """
    try:
        yield
    except (FeatpackError, MemoryError):
        raise
    except Exception as error:
        detail = " ".join(_RUST_NOISE.sub("", _without_secrets(str(error), settings)).split())[:600].rstrip(".")
        message, signs = f"{problem} ({detail or type(error).__name__}).", f"{type(error).__name__} {error}"
        if _DENIED.search(signs):
            raise AccessDeniedError(f"{message} Check the credentials and their rights.") from None
        if _UNAVAILABLE.search(signs):
            raise StoreUnavailableError(f"{message} Try again later.") from None
        raise kind(message) from None


def parse_snapshot(text: str) -> int | datetime | str:
    """`--snapshot` as a number, a time or else a name. A time with no zone is in UTC."""
    if re.fullmatch(r"-?[0-9]{1,19}", text):
        return int(text)
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    return text


def no_snapshot(table: str, snapshot: str | None, latest: int) -> ConfigError:
    """The error for a `--snapshot` that names no version."""
    return ConfigError(
        f"--snapshot {snapshot}: {table} has no such version, or keeps it no longer. Its latest is {latest}."
    )


def own_path(location: str) -> str:
    """A location from a table's metadata, as featpack's file systems take it. Hadoop writes `file:/a/b`."""
    return files.absolute(re.sub(r"^file:/+", "/", location))
