"""Both passes and the commit as one Beam transform."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList

from ..quantization.errors import FeatpackError, error_for
from ..storage.editing.job_context import close_context, job_context
from ..storage.editing.steps import finish
from ..storage.filesystems import files
from ..storage.job.commit import Revision, commit, is_committed, is_overtaken, overtaken
from ..storage.job.edit import Decision, Rewritten
from ..storage.job.folder import Receipt, Result
from ..storage.job.plan import Plan
from ..storage.output.manifest import MANIFEST
from ..storage.passes import progress
from .edit import Edited, add_edit
from .sample import SampleUnit, save_sample_fit
from .scan import ScanUnit, fit_scanned
from .spill import LazyParts, MergeSpilled, Part, Spilled
from .steps import COUNTS, FAULTS, Fault, PlanFile, UnitDoFn, read_stop_marker
from .write import WriteUnit

_MAX_UNITS_WITHOUT_FANOUT = 64


class PackFiles(beam.PTransform):
    """Runs a plan, and outputs the exit status that it also writes to `result.json`.

    Only unit numbers, summaries and receipts cross a stage; rows never do. Any step may run twice, even concurrently.

    Args:
        plan: Where workers find the plan.
        units: The number of units in the plan.
        unfitted: The indices of the tables that need pass 1.
        sampled: The indices of those that are first fitted on a sample.
        pack: Whether to run pass 2.
        stop_marker: A path unique to this submission. Once a file exists there, the job starts no more units and
            commits nothing. The driver writes an empty file to cancel the job. A failed job writes its result there,
            so that the runner's retries redo no work.
        raises: Whether to raise a nonzero status after writing it, so that the runner reports the job as failed.
        edits: Whether the plan may have an edit of the rows that the output holds.
    """

    def __init__(
        self,
        plan: PlanFile,
        units: int,
        unfitted: Iterable[int],
        sampled: Iterable[int],
        pack: bool,
        stop_marker: str | None,
        raises: bool,
        edits: bool = False,
    ) -> None:
        super().__init__()
        self._edits = edits
        self._units, self._sampled, self._raises = units, frozenset(sampled), raises
        self._plan, self._unfitted, self._pack, self._stop_marker = plan, frozenset(unfitted), pack, stop_marker

    def _merge(self) -> beam.PTransform:
        """Merge summaries by key. Many units need two levels, or one worker would fetch all the summaries of a key."""
        merge = beam.CombinePerKey(MergeSpilled(self._plan))
        return merge.with_hot_key_fanout(math.isqrt(self._units)) if self._units > _MAX_UNITS_WITHOUT_FANOUT else merge

    def _spread(self, start: beam.PCollection, suffix: str) -> beam.PCollection:
        """The units' numbers. Grouping spreads them, evenly on the local runner, which assigns keys round-robin."""
        keyed = start | f"ListUnits{suffix}" >> beam.FlatMap(_list_units, self._plan)
        return keyed | f"Spread{suffix}" >> beam.GroupByKey() | f"Keys{suffix}" >> beam.Keys()

    def expand(self, root: beam.pvalue.PBegin | beam.PCollection) -> beam.PCollection:
        """Build the graph: list the units, scan and fit, write, and commit.

        A PCollection as `root` starts the job with its one element. If it is empty, nothing runs.
        """
        start = root if isinstance(root, beam.PCollection) else root | "Start" >> beam.Impulse()
        units = scan_units = self._spread(start, "")
        # Each is a side input, or stays empty if its pass does not run.
        sample_saved: object = []
        pass1_faults: object = []
        faults: object = []
        receipts: object = []
        parts: object = []
        if self._sampled:
            sample = _Stoppable(self._plan, SampleUnit(self._plan, self._sampled), self._stop_marker)
            # The sample's faults are dropped: pass 1 reads the same rows, and reports the first fault of all.
            sampled = units | "Sample" >> beam.ParDo(sample).with_outputs(FAULTS, main="parts")
            # As a side input, this holds pass 1 back until every sample's fit is saved.
            sample_saved = AsList(
                sampled.parts
                | "MergeSample" >> self._merge()
                | "KeySampleByTable" >> beam.Map(_key_by_table)
                | "GatherSample" >> beam.GroupByKey()
                | "FitSample" >> beam.FlatMap(save_sample_fit, self._plan)
            )
            # The local runner deadlocks if two steps with side inputs share their input and one waits for the other.
            scan_units = self._spread(root | "StartScan" >> beam.Impulse(), "ForScan")
        if self._unfitted:
            scan = _Stoppable(self._plan, ScanUnit(self._plan, self._unfitted, self._sampled), self._stop_marker)
            scanned = scan_units | "Scan" >> beam.ParDo(scan, sample_saved).with_outputs(FAULTS, COUNTS, main="parts")
            fit_faults = (
                scanned.parts
                | "MergeStatistics" >> self._merge()
                | "KeyByTable" >> beam.Map(_key_by_table)
                | "GatherTable" >> beam.GroupByKey()
                | "Fit" >> beam.FlatMap(fit_scanned, self._plan, AsIter(scanned[COUNTS]), AsIter(scanned[FAULTS]))
            )
            # As a side input, this also holds pass 2 back until every fit is saved.
            pass1_faults = AsList((scanned[FAULTS], fit_faults) | "Pass1Faults" >> beam.Flatten())
        if self._pack:
            write = _Stoppable(self._plan, WriteUnit(self._plan), self._stop_marker)
            written = units | "Write" >> beam.ParDo(write, pass1_faults).with_outputs(FAULTS, COUNTS, main="parts")
            faults, receipts = AsList(written[FAULTS]), AsList(written[COUNTS])
            parts = AsIter(written.parts | "MergeDamage" >> self._merge())
        edited = (
            add_edit(start, self._plan, self._stop_marker, receipts, [pass1_faults, faults])
            if self._edits
            else Edited([], [], [])
        )
        conclude = beam.Map(
            _finish, self._plan, self._stop_marker, self._raises, pass1_faults, faults, receipts, parts, *edited
        )
        return start | "Commit" >> conclude


class _Stoppable(UnitDoFn):
    """Wraps a step, and fails if the stop marker exists."""

    def __init__(self, plan: PlanFile, step: UnitDoFn, stop_marker: str | None) -> None:
        super().__init__(plan)
        self._step, self._stop_marker = step, stop_marker

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        """Run the wrapped step on one unit."""
        if stopped := read_stop_marker(self._stop_marker):
            raise FeatpackError(stopped.message)
        with progress.working(plan.job):
            try:
                yield from self._step.work(plan, unit)
            except (FeatpackError, OSError):
                if not is_committed(plan):  # Otherwise this is a late retry, and the commit has removed its files.
                    raise


def _list_units(_: bytes, plan_file: PlanFile) -> Iterator[tuple[int, bytes]]:
    for unit in range(plan_file.run(lambda plan: len(plan.units))):
        yield unit, b""


def _key_by_table(part: Part) -> tuple[int, tuple[str, Spilled]]:
    (table, name), summary = part
    return table, (name, summary)


def _finish(
    _: bytes,
    plan_file: PlanFile,
    stop_marker: str | None,
    raises: bool,
    pass1_faults: list[Fault],
    pass2_faults: list[Fault],
    receipts: list[str],
    parts: Iterable[Part],
    *edit_results: list[Any],
) -> int:
    edited = Edited(*edit_results)
    faults = [*pass1_faults, *pass2_faults, *edited.faults]
    result = plan_file.run(lambda plan: _conclude(plan, stop_marker, faults, receipts, parts, edited))
    if result.status and raises:
        raise error_for(result.status, result.message)
    return result.status


def _conclude(
    plan: Plan, stop_marker: str | None, faults: list[Fault], receipts: list[str], parts: Iterable[Part], edited: Edited
) -> Result:
    """Commit unless there are faults, and write the result."""
    if stopped := read_stop_marker(stop_marker):
        return stopped  # Leave `result.json` alone: a rerun may be writing it.
    if not faults or is_committed(plan):
        faults = []
        merged: dict[int, list[tuple[str, Spilled]]] = defaultdict(list)
        for table, part in map(_key_by_table, parts):
            merged[table].append(part)
        by_table = {table: LazyParts(named) for table, named in merged.items()}
        try:
            with progress.working(plan.job):
                revision = _revision(plan, receipts, edited)
                commit(plan, [Receipt.model_validate_json(receipt) for receipt in receipts], by_table, revision)
        except (FeatpackError, OSError) as error:
            faults = [Fault.of(error, 0)]
    close_context(plan)
    if faults and plan.edit and is_overtaken(plan):  # `clean` may since have removed the shards that it needed.
        faults = [] if is_committed(plan) else [Fault.of(overtaken(plan), 0)]
    outcome = min(faults, default=Fault(0, 0, f"committed {plan.output}/{MANIFEST}"))
    result = Result(status=outcome.status, message=outcome.message)
    plan.folder.write_result(result)
    if result.status and stop_marker:
        files.write_bytes(stop_marker, result.model_dump_json().encode())
    return result


def _revision(plan: Plan, receipts: list[str], edited: Edited) -> Revision | None:
    if plan.edit is None or is_committed(plan):
        return None
    if not edited.decision:
        raise FeatpackError("the runner gave no result for the search of the shards.")
    decision, rewritten = (
        Decision.model_validate_json(edited.decision[0]),
        map(Rewritten.model_validate_json, edited.rewritten),
    )
    return finish(plan, job_context(plan, receipts), decision, rewritten)
