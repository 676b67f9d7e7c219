"""The plan that pins a job's input and divides it into units of work."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from pydantic import Field

from ...quantization.base.options import FitOptions, Stored
from ...quantization.errors import FeatpackError
from ..base.records import Record, SparingRecord
from ..filesystems import files
from ..output.gates import Limits
from ..output.quality import Baseline
from ..output.run_input import RunInput
from ..sources import Piece, Source
from .edit import Edit
from .folder import JobFolder, Receipt

Span = tuple[int, int, int, int, int | None]
"""A piece as the plan stores it: the index of its fragment, then start, stop, weight and rows."""


class TablePlan(RunInput):
    """A table's input, and what the job is to make of it."""

    format: str
    max_bad_share: float
    max_clipped: Limits
    max_error: Limits
    collect: Stored[FitOptions] | None = None
    """Fit options whose statistics pass 1 gathers, if not the table's."""
    lean: bool = False
    """Whether the commit keeps only what reading, reusing the fit and `inspect` need."""
    baseline: Baseline | None = None
    """With a reused fit: each feature's figures on the rows that it was fitted on."""
    sparse_baseline: Baseline | None = None
    notes: list[str] = Field(default_factory=list)
    """Warnings for the user."""

    @property
    def reuses_fit(self) -> bool:
        """Whether the table has no pass 1."""
        return self.baseline is not None

    def attach(self, source: Source[Any]) -> None:
        """Read from this source, whose rows are in this process's memory and so not in the plan."""
        vars(self)["source"] = source

    def piece(self, span: Span) -> Piece[Any]:
        """The piece of the table's source that `span` stands for."""
        return Piece(self.source.fragments[span[0]], *span[1:])


class SampledPiece(Record):
    """A piece that gives rows to the sample of `--fit-rows`."""

    span: Span
    rows: int
    whole: bool
    """Whether the rows are drawn from all of the piece, rather than being its first."""


class Unit(Record):
    """What one worker reads at a time, and the rows of one shard."""

    table: int
    ranges: list[Span]
    sample: list[SampledPiece] = Field(default_factory=list)
    """The part of the table's sample that this unit's worker reads. It may lie in other units."""

    @property
    def weight(self) -> int:
        """Roughly the bytes of its values once decoded."""
        return sum(weight for _, _, _, weight, _ in self.ranges)


class Plan(SparingRecord):
    """`plan.json`: all that the workers need to know of a job."""

    omitted_if_empty = ("edit",)

    job: str
    request: str
    """A hash of the config and the input."""
    output: str
    base: str | None
    """The checksum of the manifest that the job starts from, if there is one."""
    pack: bool
    append: bool
    run_name: str
    config: dict[str, Any]
    tables: list[TablePlan]
    units: list[Unit]
    edit: Edit | None = None
    """What becomes of rows that are already packed. A delete or a compaction has no `tables` and no `units`."""

    @property
    def folder(self) -> JobFolder:
        """Where the job keeps its files."""
        return JobFolder(self.output, self.job)

    def starts_from(self, manifest: bytes | None) -> bool:
        """Whether this is the content of the manifest that the job was planned on. None stands for no manifest."""
        return (None if manifest is None else files.checksum(manifest)) == self.base

    def in_unit_order(self, receipts: Iterable[Receipt]) -> list[Receipt]:
        """Raises `FeatpackError` unless a job that packs has one receipt for each unit."""
        ordered = sorted(receipts, key=lambda receipt: receipt.unit)
        if self.pack and [receipt.unit for receipt in ordered] != list(range(len(self.units))):
            raise FeatpackError(f"the runner gave {len(ordered)} results for {len(self.units)} units of work.")
        return ordered

    def pieces(self, unit: int) -> Iterator[Piece[Any]]:
        """The pieces that a unit reads, in order."""
        return map(self.tables[self.units[unit].table].piece, self.units[unit].ranges)


def parse_plan(content: bytes) -> Plan:
    """The plan in the content of a `plan.json` that this release wrote."""
    return Plan.model_validate(json.loads(content))


@lru_cache(maxsize=2)
def read_plan(path: str, checksum: str) -> Plan:
    """Read a plan, once for each worker process. The checksum tells apart plans that have had the same path."""
    return parse_plan(files.read_bytes(path))
