"""Putting the page together."""

from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs
from rich.filesize import decimal

from ...storage import Output
from .section import section


def render_report(output: Output) -> str:
    """The page, with its script, style and chart library inside it."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"size": decimal, "count": "{:,}".format, "figure": _figure, "percent": _percent}
    return environment.from_string(_asset("page.html.jinja")).render(
        name=output.folder.rpartition("/")[2],
        version=version("featpack"),
        tables=[section(table) for table in output.tables()],
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), _asset("charts.js"), _asset("features.js")],
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3g}"


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.2%}"
