"""Printing the result of `featpack plan` as text that fits the terminal."""

import json
import shutil
import textwrap
from typing import Any

import yaml
from rich.cells import cell_len
from rich.filesize import decimal
from rich.table import Table

from ...quantization.errors import listing
from ..forecast.forecaster import flags_of
from .summary import column_lines, console, format_number, sample_notice

_WIDTH_WITHOUT_TERMINAL = 100
_GAP = 2
_HEADING_WIDTH = 17
# A narrow terminal does without these columns, in this order.
_OPTIONAL = ("worst feature", "codec", "smaller", "error", "size")
_LEFT_ALIGNED = ("", "scheme", "worst feature")


def print_plan(result: dict[str, Any]) -> None:
    """Print each table's settings, and then the config. `result` is from `forecast.preview`."""
    for name, table in result["tables"].items():
        _print_table(f"Table {name}: " if len(result["tables"]) > 1 else "", table)
        print()
    _say("* No other setting has rows as small and less error on new rows.")
    _say("Errors are squared errors over variance. Sizes count the codec, but not the columns that pass through.")
    if result["folder_bytes"]:
        _say(f"The folder that this plan saved takes {decimal(result['folder_bytes'])}.")
    print()
    console().print("# Save as pack.yaml, then: featpack run pack.yaml --output DIR", style="bold")
    unaliased = json.loads(json.dumps(result["config"]))  # YAML would emit anchors for lists that tables share.
    print(yaml.safe_dump(unaliased, sort_keys=False, allow_unicode=True), end="")


def _width() -> int:
    return max(shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 0)).columns, 2 * _HEADING_WIDTH)


def _say(text: str, *, heading: str = "", style: str | None = None) -> None:
    """Print a paragraph, wrapped between words so that flags and paths stay whole."""
    first = f"  {heading}".ljust(_HEADING_WIDTH) if heading else ""
    wrapper = textwrap.TextWrapper(_width(), first, " " * (len(first) or 2), break_long_words=False)
    wrapper.break_on_hyphens = False
    console().print(wrapper.fill(text), style=style)


def _print_table(prefix: str, table: dict[str, Any]) -> None:
    sparse = f" and {len(table['sparse'])} sparse" if table["sparse"] else ""
    sparse += f" and {len(table['categorical'])} categorical" if table["categorical"] else ""
    size = f", {decimal(table['float32_bytes'])} as float32" if table["settings"] else ", so nothing to choose"
    _say(f"{prefix}{table['rows']:,} rows × {table['features']:,} features{sparse}{size}", style="bold")
    for heading, text in (column_lines(table) | _measure_lines(table)).items():
        _say(text, heading=heading)
    if table["sampled_rows"]:
        _say(
            sample_notice(table["sampled_rows"], "plan from --input with no --output, and pack with --lean"),
            heading="row sample",
        )
    if table["settings"]:
        print()
        _print_settings(table)
    for option in table["settings"]:
        if option["chosen"]:
            _say(f"> {_flags(option['setting'])} is chosen: {table['reason']}.{_costs(option, table)}", style="bold")
            _say(_folder_forecast(option))
    for note in table["notes"]:
        _say(note, style="yellow")


def _folder_forecast(option: dict[str, Any]) -> str:
    text = f"Its folder should take about {decimal(option['folder_bytes'])}, plus the columns that pass through"
    if not option["statistics_bytes"]:
        return f"{text}."
    return f"{text}. --lean would leave out {decimal(option['statistics_bytes'])} of that, the statistics."


def _flags(setting: dict[str, Any]) -> str:
    implied = {("scheme", "auto")} if "goal" in setting else set()
    return flags_of({key: value for key, value in setting.items() if (key, value) not in implied})


def _measure_lines(table: dict[str, Any]) -> dict[str, str]:
    """What the probe's and the recall's columns mean."""
    lines = {}
    if probe := table["probe"]:
        task = f"{probe['classes']:,} classes" if probe["classes"] else "a number"
        lines["probe"] = (
            f"{probe['model']} for {probe['label']} ({task}): {probe['metric']} {probe['float32_score']:.3f} on "
            f"float32, on {probe['test_rows']:,} held-out rows. Losses are in points (0.01), ± two standard errors."
        )
    if searched := table["recall_rows"]:
        among = listing(f"{rows:,} held-out vectors of {name}" for name, rows in searched.items())
        lowest = " The table shows the lowest." if len(searched) > 1 else ""
        lines["recall@10"] = f"of cosine neighbours among {among}.{lowest}"
    return lines


def _costs(option: dict[str, Any], table: dict[str, Any]) -> str:
    """Sentences on what the chosen setting loses."""
    text = ""
    if option["probe_loss"] is not None:
        text += f" Its loss is {_loss(option)}."
    if option["recall"]:
        text += f" Recall@10 is {listing(f'{recall:.3f} for {name}' for name, recall in option['recall'].items())}."
    if option["worst_feature"] in table["feature_columns"]:  # A vector's worst dimension is often all but constant.
        text += f" Its worst feature is {option['worst_feature']}, with an error of {option['worst_error']:.2g}."
    return text


def _loss(option: dict[str, Any]) -> str:
    return "-" if option["probe_loss"] is None else f"{option['probe_loss']:z.2f} ± {option['probe_noise']:.2f}"


def _cells(option: dict[str, Any], table: dict[str, Any]) -> dict[str, str]:
    """A setting's line, by column title."""
    setting, dense = option["setting"], bool(table["features"])
    cells = {
        "": (">" if option["chosen"] else " ") + ("*" if option["unbeaten"] else " "),
        "scheme": "goal model" if "goal" in setting else setting["scheme"],
        "bits": str(setting.get("bits", "-")),
    }
    if dense:
        cells["bytes/row"] = f"{option['bytes_per_row']:,}"
    size = option["packed_bytes"] + option["codec_bytes"]
    cells["size"] = decimal(size)
    cells["smaller"] = f"{table['float32_bytes'] / max(size, 1):.1f}×"
    if dense:
        cells["codec"] = decimal(option["codec_bytes"]).replace("bytes", "B")
        cells["error"] = format_number(option["error"], ".3g")
        cells["new rows"] = format_number(option["held_out_error"], ".3g")
    if table["sparse"]:
        cells["sparse error"] = format_number(option["sparse_error"], ".3g")
    if table["probe"]:
        cells[f"{table['probe']['metric']} lost"] = _loss(option)
    if table["recall_rows"]:
        cells["recall@10"] = format_number(min(option["recall"].values(), default=None), ".3f")
    if dense:
        worst = option["worst_feature"]
        cells["worst feature"] = f"{worst} ({option['worst_error']:.2g})" if worst else ""
    return cells


def _print_settings(table: dict[str, Any]) -> None:
    lines = [_cells(option, table) for option in table["settings"]]
    widths = {title: max(cell_len(text) for text in (title, *(line[title] for line in lines))) for title in lines[0]}
    hidden = []
    for title in _OPTIONAL:
        if title in widths and sum(widths.values()) + _GAP * (len(widths) - 1) > _width():
            hidden.append(title)
            del widths[title]
    grid, out = Table(box=None, pad_edge=False), console()
    for title in widths:
        grid.add_column(title, justify="left" if title in _LEFT_ALIGNED else "right")
    for option, line in zip(table["settings"], lines, strict=True):
        dim = not (option["unbeaten"] or table["probe"])  # With a probe, more error does not make a setting worse.
        grid.add_row(*(line[title] for title in widths), style="bold" if option["chosen"] else "dim" if dim else None)
    out.width = 1000  # Never wrap or truncate a number.
    out.print(grid)
    if hidden:
        _say(f"A wider terminal, or --json, also shows: {', '.join(hidden)}.", style="dim")
    print()
