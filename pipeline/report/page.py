"""Putting the page together."""

import re
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs
from rich.filesize import decimal

from ...storage import Output
from ...storage.output.sizes import Sizes
from .section import section

_SCRIPTS = ("charts.js", "tables.js", "features.js", "drift.js", "page.js")
_FLAG = re.compile(r"(?<!\S)(--(?:goal|scheme) [a-z]\w*|--bits \d|--bytes-per-row \d+|--[a-z][a-z-]*)")


def render_report(output: Output) -> str:
    """The page, with its script, style and chart library inside it. Raises `ConfigError` for a lean output."""
    for table in output.tables():
        table.require_statistics("a report", "`featpack inspect --all` shows each feature's error.")
    sizes = Sizes(output)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"size": decimal, "count": "{:,}".format, "signed": "{:+z.2f}".format}
    environment.filters |= {"figure": _figure, "percent": _percent, "split_at_flags": _FLAG.split}
    return environment.from_string(_asset("page.html.jinja")).render(
        name=output.folder.rpartition("/")[2],
        now=datetime.now(UTC),
        version=version("featpack"),
        folder_bytes=sizes.folder_bytes,
        tables=[section(table) | sizes.of_table(table.entry) for table in output.tables()],
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, _SCRIPTS)],
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3g}"


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.2%}"
