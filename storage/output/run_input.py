"""What a run remembers of a table's input, for appends and `verify`. It is the table's entry in `plan.json`."""

import json
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from ...quantization.base.options import Stored
from ..base.records import Record
from ..errors import FormatVersionError
from ..sources import InputOptions, Roles, Source, load_source
from ..table.roles import TableSpec

INPUT_VERSION = 2


class RunInput(Record):
    """A source and how the run read it. The source's `to_plain()` gives the record further keys, such as `files`."""

    input_version: int = INPUT_VERSION
    name: str
    """The table's name."""
    source_kind: str
    input_options: Stored[InputOptions]
    spec: TableSpec
    on_bad_row: Literal["fail", "skip"]
    features: list[str]
    """Names and globs as the user gave them, like `keep` and `drop`. Under a reused fit, the fit's columns."""
    keep: list[str] = Field(default_factory=list)
    drop: list[str] = Field(default_factory=list)

    @cached_property
    def source(self) -> Source[Any]:
        """The input, pinned to the version that the run read."""
        return load_source(self.source_kind, self.model_extra or {}, self.input_options)

    @property
    def roles(self) -> Roles:
        """The run's column roles. They decide the types of text input, and so which rows are bad."""
        spec = self.spec
        return Roles(
            id=spec.id,
            label=spec.label,
            exact=(*self.keep, *((spec.edges.src, spec.edges.dst) if spec.edges else ())),
            features=tuple(self.features),
            sparse=tuple(spec.sparse),
            dropped=tuple(self.drop),
            implied=spec.fit_options.named_columns,
            fitted_bfloat16=tuple(spec.bfloat16),
            endpoints=(spec.edges.src, spec.edges.dst) if spec.edges else (),
            stored=spec.input_schema,
            categorical=tuple(column.name for column in spec.categorical),
        )


def read_run_input(content: bytes, table: str) -> RunInput:
    """A table's record from the content of a `plan.json`. Raises `FormatVersionError` if it is too new."""
    plan = json.loads(content)
    index = [entry["name"] for entry in plan["tables"]].index(table)
    entry = plan["tables"][index]
    unknown_options = set(entry.get("input_options", ())) - InputOptions.model_fields.keys()
    if entry.get("input_version", 1) > INPUT_VERSION or unknown_options:
        raise FormatVersionError(f"a later featpack recorded the input of the table {table!r}. Upgrade featpack.")
    return RunInput(**entry if "input_version" in entry else _upgrade_version_1(plan, index))


def _upgrade_version_1(plan: dict[str, Any], index: int) -> dict[str, Any]:
    """Version 1 read only files. It left the features to the job's config, and the skipped files to its units."""
    entry = plan["tables"][index]
    used = {file for unit in plan["units"] if unit["table"] == index for file, *_ in unit["ranges"]}
    for number, file in enumerate(entry["files"]):
        file["details"]["skipped"] = number not in used
    config = plan["config"] | plan["config"].get("tables", {}).get(entry["name"], {})
    reused_fit = entry["baseline"] is not None
    features = list(TableSpec(**entry["spec"]).layout.spans) if reused_fit else config.get("features", [])
    return entry | {"source_kind": "files", "features": features}
