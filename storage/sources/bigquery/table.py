"""Which rows of BigQuery a job reads: a table, a snapshot time and a row restriction."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from ....quantization.errors import ConfigError
from ..options import InputOptions
from ..tables.filters import check_repeatable

SCHEME = "bq://"
# An old project's id may start with a domain, as in example.com:project. The bq tool writes PROJECT:DATASET.TABLE.
_NAME = re.compile(r"((?:[a-z0-9.-]+:)?[a-z0-9-]+)[.:](\w+)\.([\w -]+)")


@dataclass
class PinnedTable:
    """A table at one time, and the filter on its rows."""

    project: str
    dataset: str
    name: str
    snapshot: datetime
    where: str | None
    path: str = field(init=False)
    """The table's URL."""

    def __post_init__(self) -> None:
        self.path = f"{SCHEME}{self.project}.{self.dataset}.{self.name}"

    @classmethod
    def parse(cls, url: str, options: InputOptions) -> Self:
        """The table of a `bq://` URL, at `--snapshot` or else now. Raises `ConfigError` for invalid options."""
        if not (match := _NAME.fullmatch(url.removeprefix(SCHEME))):
            raise ConfigError(f"--input {url}: name a BigQuery table as bq://PROJECT.DATASET.TABLE.")
        where = (options.where or "").strip()  # Appends compare filters as text.
        check_repeatable(where)
        return cls(match[1], match[2], match[3], _snapshot_time(options.snapshot), where or None)

    @property
    def version(self) -> str:
        """The snapshot time, as `--snapshot` takes it."""
        return time_text(self.snapshot)


def time_text(time: datetime) -> str:
    """A time in UTC, such as 2026-01-31T06:00:00Z."""
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _snapshot_time(text: str | None) -> datetime:
    now = datetime.now(UTC)
    if text is None:
        return now
    try:
        time = datetime.fromisoformat(text.strip().removesuffix(" UTC"))
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"--snapshot {text}: a version of a BigQuery table is a time, such as 2026-01-31T06:00:00Z."
        ) from None
    if time > now:
        raise ConfigError(
            f"--snapshot {text} is in the future: it is now {time_text(now)}. A time without a zone is UTC."
        )
    return time
