"""Both passes and the commit as one Beam transform."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList

from ..quantization.errors import FeatpackError
from ..quantization.summary import Summary
from ..storage import files
from ..storage.commit import commit
from ..storage.manifest import MANIFEST
from ..storage.plan import Plan, Receipt, Result
from . import progress
from .combiners import MergeSummaries
from .scan import ScanUnit, save_fit
from .units import COUNTS, FAULTS, Fault, PlanFile, UnitDoFn
from .write import WriteUnit

Part = tuple[tuple[int, str], Summary]
_ONE_LEVEL_UNITS = 64


class PackFiles(beam.PTransform):
    """Carries out a plan, and yields the exit status that it also writes to `result.json`.

    `unfitted` are the tables that need pass 1. Only unit numbers, summaries and receipts cross a stage; rows never
    do. Any step may run twice, even at once. Once there is a file at the path `cancelled`, the job begins no further
    unit and commits nothing.
    """

    def __init__(
        self, plan: PlanFile, units: int, unfitted: Iterable[int], pack: bool, cancelled: str | None = None
    ) -> None:
        super().__init__()
        self._units = units
        self._plan, self._unfitted, self._pack, self._cancelled = plan, frozenset(unfitted), pack, cancelled

    def _merge(self) -> beam.PTransform:
        """Many units merge in two levels, or one worker would fetch every unit's summary of a block of features."""
        merge = beam.CombinePerKey(MergeSummaries())
        return merge.with_hot_key_fanout(math.isqrt(self._units)) if self._units > _ONE_LEVEL_UNITS else merge

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        start = root | "Start" >> beam.Impulse()
        # Grouping by unit spreads the work, and evenly on the local runner, which deals keys out in turn.
        units = (
            start | "ListUnits" >> beam.FlatMap(_list_units, self._plan) | "Spread" >> beam.GroupByKey() | beam.Keys()
        )
        # Each is a side input, or empty without its pass.
        first_faults: object = []
        faults: object = []
        receipts: object = []
        parts: object = []
        if self._unfitted:
            scan = _Stoppable(self._plan, ScanUnit(self._plan, self._unfitted), self._cancelled)
            scanned = units | "Scan" >> beam.ParDo(scan).with_outputs(FAULTS, COUNTS, main="parts")
            fit_faults = (
                scanned.parts
                | "MergeStatistics" >> self._merge()
                | "KeyByTable" >> beam.Map(_key_by_table)
                | "GatherTable" >> beam.GroupByKey()
                | "Fit" >> beam.FlatMap(save_fit, self._plan, AsIter(scanned[COUNTS]), AsIter(scanned[FAULTS]))
            )
            # As a side input, this also holds pass 2 back until every fit is saved.
            first_faults = AsList((scanned[FAULTS], fit_faults) | "Pass1Faults" >> beam.Flatten())
        if self._pack:
            write = _Stoppable(self._plan, WriteUnit(self._plan), self._cancelled)
            written = units | "Write" >> beam.ParDo(write, first_faults).with_outputs(FAULTS, COUNTS, main="parts")
            faults, receipts = AsList(written[FAULTS]), AsList(written[COUNTS])
            parts = AsIter(written.parts | "MergeDamage" >> self._merge())
        return start | "Commit" >> beam.Map(_finish, self._plan, self._cancelled, first_faults, faults, receipts, parts)


class _Stoppable(UnitDoFn):
    """Does another's work, unless the driver has cancelled the job."""

    def __init__(self, plan: PlanFile, step: UnitDoFn, cancelled: str | None) -> None:
        super().__init__(plan)
        self._step, self._cancelled = step, cancelled

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        if _exists(self._cancelled):
            raise FeatpackError("the job was cancelled.")
        with progress.working(plan.job):
            yield from self._step.work(plan, unit)


def _exists(path: str | None) -> bool:
    return path is not None and files.filesystem(path).stat(path) is not None


def _list_units(_: bytes, plan: PlanFile) -> Iterator[tuple[int, bytes]]:
    for unit in range(len(plan.load().units)):
        yield unit, b""


def _key_by_table(part: Part) -> tuple[int, tuple[str, Summary]]:
    (table, name), summary = part
    return table, (name, summary)


def _finish(
    _: bytes,
    plan_file: PlanFile,
    cancelled: str | None,
    first: list[Fault],
    second: list[Fault],
    receipts: list[str],
    parts: Iterable[Part],
) -> int:
    if _exists(cancelled):
        return 1  # The result is not this job's to write: a rerun may be under way.
    plan, faults = plan_file.load(), [*first, *second]
    if not faults:
        by_table: dict[int, dict[str, Summary]] = defaultdict(dict)
        for (table, name), summary in parts:
            by_table[table][name] = summary
        try:
            with progress.working(plan.job):
                commit(plan, [Receipt.model_validate_json(receipt) for receipt in receipts], by_table)
        except (FeatpackError, OSError) as error:
            faults = [Fault.of(error, 0)]
    outcome = min(faults, default=Fault(0, 0, f"committed {plan.output}/{MANIFEST}"))
    plan.folder.write_result(Result(status=outcome.status, message=outcome.message))
    return outcome.status
