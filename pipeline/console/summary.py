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
    tables = list(description["tables"].values()) if "tables" in description else [description]
    for table in tables:
        where = f"{description['output']}, table {table['table']}" if "tables" in description else description["output"]
        width = len(table["feature_names"])
        fit = _scheme_of(table) + (f", fitted on a sample of {table['fit_rows']:,} rows" if table["fit_rows"] else "")
        out.print(f"{where}: {table['rows']:,} rows × {width:,} features, {fit}", style="bold")
        lines = {}
        if width:
            lines["features"] = _describe_features(table)
            lines |= _error_lines(table)
        if matrices := table.get("matrices"):
            lines["matrices"] = listing(f"{m['name']} {m['shape']}" + " with padding" * m["padded"] for m in matrices)
        if table["sparse"]:
            scope = " in the appended run" if _is_one_of_several_runs(table) else ""
            lines["sparse"] = listing(map(_describe_sparse_feature, table["sparse"])) + scope
        if table.get("categories"):
            scope = " in the appended run" if _is_one_of_several_runs(table) else ""
            lines["categorical"] = listing(map(_describe_categorical, table["categories"]), 20) + scope
        if table["rejected"]:
            lines["rejected"] = f"{table['rejected']:,} bad rows"
        lines["on disk"] = _describe_files(table)
        if "tables" not in description:
            lines["folder"] = _describe_folder(description)
        if len(table["runs"]) > 1:
            lines["runs"] = listing(f"{run['name']} ({run['rows']:,} rows)" for run in table["runs"])
        if table["dropped_runs"]:
            lines["dropped runs"] = f"{listing(table['dropped_runs'][::-1])}. Their input is skipped by --append."
        if table["removed_rows"]:
            lines["removed"] = f"{table['removed_rows']:,} rows, which the statistics and errors still count"
        appended = table.get("run", {})
        if _is_one_of_several_runs(table) or appended.get("replaced_rows") is not None or "upserted_rows" in appended:
            lines["appended"] = _describe_appended_run(table["run"])
        if table["runs"] and (source := table["runs"][-1].get("source")):
            lines["source" if len(table["runs"]) == 1 else "last source"] = _describe_source(source)
        lines |= column_lines(table)
        lines["passed through"] = listing(table["passed_through"], 20) or "nothing"
        if table["class_means"]:
            lines["class means"] = f"{len(table['class_means']):,} classes of {table['label']}"
        if table.get("sampled_rows"):
            lines["row sample"] = sample_notice(table["sampled_rows"])
        if table["lean"]:
            lines["lean"] = _describe_lean(table)
        lines["fit_id"] = table["fit_id"]
        for name, text in lines.items():
            out.print(f"  {name:<15}{text}")
        if width:
            out.print(_features_grid(table, every_feature), soft_wrap=False)
        for warning in table["warnings"]:
            out.print(f"Warning: {warning}", style="yellow")
        for advice in table.get("advice", ()):
            out.print(f"Advice: {advice}")
    if "tables" in description:
        out.print(f"{description['output']}: {_describe_folder(description)}", style="bold")
    if (leftover := description["leftover_statistics_bytes"]) and any(table["lean"] for table in tables):
        out.print(
            f"Warning: Other jobs have left {decimal(leftover)} of statistics or bad rows in the folder, which may "
            "hold exact input rows. `featpack clean` removes them, with --older-than for a failed or stopped job.",
            style="yellow",
        )


def sample_notice(rows: int, remedy: str = "pack with --lean") -> str:
    """The notice that an output's statistics hold input rows."""
    return (
        f"The saved statistics hold {rows:,} exact input rows. Protect the folder as you would the input, or {remedy}."
    )


def _describe_lean(table: dict[str, Any]) -> str:
    if kept := table["runs_with_statistics"]:
        return f"No refit, plan or report is possible, but statistics remain for {kept:,} of the runs."
    return "No statistics are kept for a refit, a plan or a report."


def _size_ratio(before: int, after: int) -> str:
    """How much smaller, or larger, one size is than the other."""
    return f"{before / after:.1f} times smaller" if before >= after else f"{after / max(before, 1):.1f} times larger"


def _describe_features(table: dict[str, Any]) -> str:
    before, packed, codec = table["float32_bytes"], table["packed_bytes"], table["codec_bytes"]
    text = f"{decimal(before)} as float32 -> {decimal(packed)} ({table['bytes_per_row']:,} bytes a row)"
    return f"{text} + a codec of {decimal(codec)}" + (f", {_size_ratio(before, packed + codec)}" if before else "")


def _describe_files(table: dict[str, Any]) -> str:
    shards = f"{table['shards']:,} {table['format']} shard{'s' * (table['shards'] != 1)}"
    rows = f"{decimal(table['stored_bytes'])} in {shards}" if table["packed"] else "the fit only"
    kind = "records" if table["lean"] and not table["runs_with_statistics"] else "statistics"
    rest = f"{decimal(table['statistics_bytes'])} of {kind}"
    return f"{rows}, {decimal(table['codec_bytes'])} of codec, {rest}"


def _describe_folder(description: dict[str, Any]) -> str:
    if (total := description["folder_bytes"]) is None:
        return "of unknown size, since it cannot be listed"
    return f"{decimal(total)} in all"


def _scheme_of(table: dict[str, Any]) -> str:
    return table["scheme"] + (" for --goal model" if table["goal"] == "model" and table["feature_names"] else "")


def _error(figures: dict[str, Any], plain: str = "nmse") -> float | None:
    """The error on the fitted scale, or else the first of the keys `plain` and `nmse` that is known."""
    return next((figures[key] for key in ("scaled_nmse", plain, "nmse") if figures.get(key) is not None), None)


def _error_lines(table: dict[str, Any]) -> dict[str, str]:
    metric = "mean squared error over variance" + ("" if table["measured"] else ", estimated")
    if table.get("scaled_nmse") is not None:
        scales = " and ".join(sorted({feature["scale"] for feature in table["features"]} - {None}))
        metric += f", on the fitted {scales} scale; {format_number(table['nmse'], '.3g')} in plain units"
    lines = {"error": f"{format_number(_error(table), '.3g')} ({metric})"}
    plain, held_out = table["nmse"], table.get("held_out_nmse")
    if not table["baseline"] and plain is not None and held_out is not None and held_out > 1.1 * plain:
        lines["on new rows"] = f"{held_out:.3g} in plain units (measured on rows held out of the fit)"
    return lines


def column_lines(table: dict[str, Any]) -> dict[str, str]:
    """The lines that name a table's feature columns and the numeric ones left out, by their headings."""
    lines = {"columns taken": listing(table["feature_columns"], 20)} if table["feature_columns"] else {}
    if table["left_out_columns"]:
        remedy = "To take them, list all the features you want in --features"
        remedy += " of a new fit." if table.get("baseline") else "."
        lines["left out"] = f"{listing(table['left_out_columns'], 20)}. {remedy}"
    return lines


def _is_one_of_several_runs(table: dict[str, Any]) -> bool:
    return "run" in table and len(table["runs"]) > 1


def _describe_source(source: dict[str, Any]) -> str:
    labels = {"table": " table ", "version": ", version ", "filter": ", where "}
    return str(source["kind"]) + "".join(
        f"{label}{source[key]}" for key, label in labels.items() if source.get(key) is not None
    )


def _describe_appended_run(run: dict[str, Any]) -> str:
    replaced = "" if run["replaced_rows"] is None else f" in place of {run['replaced_rows']:,}"
    replaced += f", superseding {run['upserted_rows']:,} earlier ones" if "upserted_rows" in run else ""
    return f"run {run['name']}: {run['rows']:,} rows{replaced}, error {format_number(_error(run), '.3g')}"


def _describe_sparse_feature(feature: dict[str, Any]) -> str:
    error = _error(feature) if "nmse" in feature else feature["estimated_nmse"]  # The first release only estimated it.
    return f"{feature['name']} ({feature['entries']:,} entries, error {format_number(error, '.3g')})"


def _describe_categorical(column: dict[str, Any]) -> str:
    return f"{column['name']} ({column['size']:,} codes, {column['unknown_share']:.2%} unknown)"


def _feature_cells(figures: dict[str, Any], plain_error: str) -> list[str]:
    shares = (format_number(figures[key], ".2%") for key in ("clipped_share", "missing_share"))
    return [format_number(_error(figures, plain_error), ".3g"), *shares]


def _features_grid(table: dict[str, Any], every_feature: bool) -> Table:
    grid = Table(box=None, padding=(0, 0, 0, 2))
    scope = " of that run" if _is_one_of_several_runs(table) else ""
    grid.add_column("feature" if every_feature else f"worst features{scope}", overflow="fold")
    for title in ("error", "clipped", "missing"):
        grid.add_column(f"{title} (at fit)" if table["baseline"] else title, justify="right")
    order = range(len(table["features"]))
    worst = sorted(order, key=lambda index: -(_error(table["features"][index]) or 0))[:_WORST_FEATURES_SHOWN]
    for index in order if every_feature else worst:
        feature = table["features"][index]
        cells = _feature_cells(feature, "nmse")
        if table["baseline"]:
            before = _feature_cells(table["baseline"][index], "held_out_nmse")
            cells = [f"{now} ({then})" for now, then in zip(cells, before, strict=True)]
        grid.add_row(feature["name"], *cells)
    return grid
