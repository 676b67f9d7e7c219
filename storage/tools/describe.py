"""An output in brief, as `featpack inspect --json` prints it."""

from typing import Any

import pyarrow as pa

from ..access.shapes import passed_through
from ..job.folder import JobFolder, job_of
from ..output.class_means import ClassMeans
from ..output.folder import Output, OutputTable
from ..output.sizes import Sizes
from ..table.fit import Fit
from ..table.roles import numeric_columns

_ERRORS = {"nmse", "scaled_nmse", "held_out_nmse"}


def describe(output: Output, table: str | None = None, *, run: str | None = None) -> dict[str, Any]:
    """A lone or named table's keys stand at the top. Otherwise each table's are under `tables`.

    `nmse` covers all rows. In a table that has the named `run`, the key `run` describes that, and so do the figures
    of single features and the warnings. `class_means` is a `ClassMeans`, since it may be too large for a dict.
    """
    manifest, sizes = output.manifest, Sizes(output)
    head: dict[str, Any] = {"format_version": manifest.format_version, "output": output.folder, "job": manifest.job}
    head |= {"folder_bytes": sizes.folder_bytes, "leftover_statistics_bytes": _leftover_statistics(output, sizes)}
    if table is not None or len(manifest.tables) == 1:
        return head | _describe_table(output.table(table), run, sizes)
    return head | {
        "rows": manifest.rows,
        "tables": {table.name: _describe_table(table, run, sizes) for table in output.tables()},
    }


def _leftover_statistics(output: Output, sizes: Sizes) -> int:
    """The bytes of statistics and rejected rows that replaced or unfinished jobs have in the folder."""
    return sum(
        size
        for path, size in sizes.unlisted().items()
        if (job := job_of(path)) and JobFolder(output.folder, job).may_hold_input_rows(path)
    )


def describe_columns(table: OutputTable, fit: Fit) -> dict[str, list[str]]:
    """The input columns that are dense, sparse or categorical features, and the numeric ones that were left out."""
    entry, features = table.entry, [*fit.layout.spans, *(feature.name for feature in fit.sparse), *fit.vocabularies]
    left_out = entry.left_out
    if left_out is None:  # An earlier release's output shows only those that passed through.
        endpoints = (entry.edges.src, entry.edges.dst) if entry.edges else ()
        passed = pa.schema(map(entry.shard_schema.field, passed_through(table, fit)))
        left_out = numeric_columns(passed, {entry.id, entry.label, *endpoints, *features})
    return {"feature_columns": features, "left_out_columns": left_out}


def _describe_matrices(fit: Fit) -> list[dict[str, Any]]:
    padded = set(fit.codec.padding.columns.tolist() if fit.codec.padding else ())
    return [{"name": m.name, "shape": list(m.shape), "padded": m.start in padded} for m in fit.codec.matrices]


def _describe_table(table: OutputTable, run_name: str | None, sizes: Sizes) -> dict[str, Any]:
    entry, fit, quality, classes = table.entry, table.fit(), table.read_quality(), table.class_means()
    rows, errors, named_run = entry.rows if entry.runs else quality.rows, quality.model_dump(include=_ERRORS), {}
    sampled_rows = table.sampled_rows(quality)
    for run in entry.runs:
        if run.name == run_name:
            quality = table.read_quality(run)
            named_run["run"] = run.model_dump(include={"name", "rows", "replaced_rows", "upserted_rows"})
            named_run["run"] |= {"nmse": quality.nmse} | quality.model_dump(include={"scaled_nmse"}, exclude_none=True)
    return {
        "table": table.name,
        "packed": bool(entry.runs),
        "rows": rows,
        "rejected": sum(run.rejected for run in entry.runs),
        "scheme": fit.codec.scheme,
        "goal": fit.options.get("goal", "error"),
        "fit_id": entry.fit_id,
        "fit_rows": entry.fit_rows,
        "feature_names": fit.feature_names,
        **describe_columns(table, fit),
        **({"matrices": _describe_matrices(fit)} if fit.layout.shapes else {}),
        "bytes_per_row": entry.bytes_per_row,
        "float32_bytes": 4 * rows * fit.codec.width,
        "packed_bytes": rows * entry.bytes_per_row,
        **sizes.of_table(entry),
        "lean": entry.lean,
        "runs_with_statistics": sum(not run.lean for run in entry.runs),
        "format": entry.format,
        "shards": len(entry.shards),
        "runs": [run.model_dump(include={"name", "rows", "source"}, exclude_none=True) for run in entry.runs],
        "dropped_runs": [run.name for run in entry.dropped_runs],
        "removed_rows": entry.removed_rows,
        "id": entry.id,
        "label": entry.label,
        "passed_through": [name for name in passed_through(table, fit) if name not in fit.vocabularies],
        **named_run,
        **errors,
        **quality.model_dump(exclude={"rows", "warnings", *_ERRORS}, exclude_unset=True),
        "sampled_rows": sampled_rows,
        "drifted": quality.drifted_features(),
        "warnings": [warning.message for warning in quality.warnings],
        "class_means": ClassMeans(classes),
    }
