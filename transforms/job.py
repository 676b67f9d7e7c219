"""Both passes and the commit as one Beam transform."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList

from ..quantization.errors import FeatpackError
from ..quantization.summary import Summary
from ..storage.commit import commit
from ..storage.manifest import MANIFEST
from ..storage.plan import Receipt, Result
from .combiners import MergeSummaries
from .scan import ScanUnit, save_fit
from .units import COUNTS, FAULTS, Fault, PlanFile
from .write import WriteUnit

Part = tuple[tuple[int, str], Summary]


class PackFiles(beam.PTransform):
    """Carries out a plan, and yields the exit status that it also writes to `result.json`.

    `unfitted` are the tables that need pass 1. Only unit numbers, summaries and receipts cross a stage; rows never
    do. Any step may run twice, even at once.
    """

    def __init__(self, plan: PlanFile, unfitted: Iterable[int], pack: bool) -> None:
        super().__init__()
        self._plan, self._unfitted, self._pack = plan, frozenset(unfitted), pack

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        start = root | "Start" >> beam.Impulse()
        # Grouping by unit spreads the work, and evenly on the local runner, which deals keys out in turn.
        units = (
            start | "ListUnits" >> beam.FlatMap(_list_units, self._plan) | "Spread" >> beam.GroupByKey() | beam.Keys()
        )
        faults, receipts, parts = [], [], []
        first_faults: object = []
        if self._unfitted:
            scanned = units | "Scan" >> beam.ParDo(ScanUnit(self._plan, self._unfitted)).with_outputs(
                FAULTS, COUNTS, main="parts"
            )
            fit_faults = (
                scanned.parts
                | "MergeStatistics" >> beam.CombinePerKey(MergeSummaries())
                | "KeyByTable" >> beam.Map(_key_by_table)
                | "GatherTable" >> beam.GroupByKey()
                | "Fit" >> beam.FlatMap(save_fit, self._plan, AsIter(scanned[COUNTS]), AsIter(scanned[FAULTS]))
            )
            # As a side input, this also holds pass 2 back until every fit is saved.
            first_faults = AsList((scanned[FAULTS], fit_faults) | "Pass1Faults" >> beam.Flatten())
        if self._pack:
            written = units | "Write" >> beam.ParDo(WriteUnit(self._plan), first_faults).with_outputs(
                FAULTS, COUNTS, main="parts"
            )
            faults, receipts = AsList(written[FAULTS]), AsList(written[COUNTS])
            parts = AsIter(written.parts | "MergeDamage" >> beam.CombinePerKey(MergeSummaries()))
        return start | "Commit" >> beam.Map(_finish, self._plan, first_faults, faults, receipts, parts)


def _list_units(_: bytes, plan: PlanFile) -> Iterator[tuple[int, bytes]]:
    for unit in range(len(plan.load().units)):
        yield unit, b""


def _key_by_table(part: Part) -> tuple[int, tuple[str, Summary]]:
    (table, name), summary = part
    return table, (name, summary)


def _finish(
    _: bytes, plan_file: PlanFile, first: list[Fault], second: list[Fault], receipts: list[str], parts: Iterable[Part]
) -> int:
    plan, faults = plan_file.load(), [*first, *second]
    if not faults:
        by_table: dict[int, dict[str, Summary]] = defaultdict(dict)
        for (table, name), summary in parts:
            by_table[table][name] = summary
        try:
            commit(plan, [Receipt.model_validate_json(receipt) for receipt in receipts], by_table)
        except (FeatpackError, OSError) as error:
            faults = [Fault.of(error, 0)]
    _, status, message = min(faults, default=(0, 0, f"committed {plan.output}/{MANIFEST}"))
    plan.folder.write_result(Result(status=status, message=message))
    return status
