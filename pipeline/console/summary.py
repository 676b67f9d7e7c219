"""Printing an output's description as text."""

from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from ...quantization.errors import listing

_WORST_FEATURES_SHOWN = 5


def console() -> Console:
    """Return a console that prints text literally, since column names may look like markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def format_number(value: float | None, spec: str) -> str:
    """Format a number with `spec`, or an unknown one as a dash."""
    return "-" if value is None else format(value, spec)


def print_summary(description: dict[str, Any], *, every_feature: bool = False) -> None:
    """Print a `description` from `storage.tools.describe`. It lists only the worst features, unless `every_feature`."""
    out = console()
    for table in description["tables"].values() if "tables" in description else [description]:
        where = f"{description['output']}, table {table['table']}" if "tables" in description else description["output"]
        width = len(table["feature_names"])
        out.print(f"{where}: {table['rows']:,} rows × {width:,} features, {table['scheme']}", style="bold")
        lines = {}
        if width:
            packed_bytes = table["packed_bytes"]
            ratio = f", {table['float32_bytes'] / packed_bytes:.1f} times smaller" if packed_bytes else ""
            before, after = decimal(table["float32_bytes"]), decimal(packed_bytes)
            lines["features"] = f"{before} as float32 -> {after} ({table['bytes_per_row']:,} bytes a row{ratio})"
            metric = "mean squared error over variance" + ("" if table["measured"] else ", estimated")
            lines["error"] = f"{format_number(table['nmse'], '.3g')} ({metric})"
        if table["sparse"]:
            scope = " in the appended run" if _is_one_of_several_runs(table) else ""
            lines["sparse"] = listing(map(_describe_sparse_feature, table["sparse"])) + scope
        if table["rejected"]:
            lines["rejected"] = f"{table['rejected']:,} bad rows"
        files = f"{table['shards']:,} {table['format']} shard{'s' * (table['shards'] != 1)}"
        lines["on disk"] = f"{decimal(table['stored_bytes'])} in {files}" if table["packed"] else "the fit only"
        if len(table["runs"]) > 1:
            lines["runs"] = listing(f"{run['name']} ({run['rows']:,} rows)" for run in table["runs"])
        if _is_one_of_several_runs(table) or table.get("run", {}).get("replaced_rows") is not None:
            lines["appended"] = _describe_appended_run(table["run"])
        lines |= column_lines(table)
        lines["passed through"] = listing(table["passed_through"], 20) or "nothing"
        if table["class_means"]:
            lines["class means"] = f"{len(table['class_means']):,} classes of {table['label']}"
        lines["fit_id"] = table["fit_id"]
        for name, text in lines.items():
            out.print(f"  {name:<15}{text}")
        if width:
            out.print(_features_grid(table, every_feature), soft_wrap=False)
        for warning in table["warnings"]:
            out.print(f"Warning: {warning}", style="yellow")


def column_lines(table: dict[str, Any]) -> dict[str, str]:
    """The lines that name a table's feature columns and the numeric ones left out, by their headings."""
    lines = {"columns taken": listing(table["feature_columns"], 20)} if table["feature_columns"] else {}
    if table["left_out_columns"]:
        remedy = "To take them, list all the features you want in --features."
        lines["left out"] = f"{listing(table['left_out_columns'], 20)}. {remedy}"
    return lines


def _is_one_of_several_runs(table: dict[str, Any]) -> bool:
    return "run" in table and len(table["runs"]) > 1


def _describe_appended_run(run: dict[str, Any]) -> str:
    replaced = "" if run["replaced_rows"] is None else f" in place of {run['replaced_rows']:,}"
    return f"run {run['name']}: {run['rows']:,} rows{replaced}, error {format_number(run['nmse'], '.3g')}"


def _describe_sparse_feature(feature: dict[str, Any]) -> str:
    error = feature.get("nmse", feature["estimated_nmse"])  # The first release only estimated it.
    return f"{feature['name']} ({feature['entries']:,} entries, error {format_number(error, '.3g')})"


def _features_grid(table: dict[str, Any], every_feature: bool) -> Table:
    grid = Table(box=None, padding=(0, 0, 0, 2))
    scope = " of that run" if _is_one_of_several_runs(table) else ""
    grid.add_column("feature" if every_feature else f"worst features{scope}", overflow="fold")
    columns = {"nmse": ("error", ".3g"), "clipped_share": ("clipped", ".2%"), "missing_share": ("missing", ".2%")}
    for title, _ in columns.values():
        grid.add_column(f"{title} (at fit)" if table["baseline"] else title, justify="right")
    order = range(len(table["features"]))
    worst = sorted(order, key=lambda index: -(table["features"][index]["nmse"] or 0))[:_WORST_FEATURES_SHOWN]
    for index in order if every_feature else worst:
        feature = table["features"][index]
        cells = [format_number(feature[key], spec) for key, (_, spec) in columns.items()]
        if table["baseline"]:
            before = [format_number(table["baseline"][index][key], spec) for key, (_, spec) in columns.items()]
            cells = [f"{now} ({then})" for now, then in zip(cells, before, strict=True)]
        grid.add_row(feature["name"], *cells)
    return grid
