"""An edit's steps in the Beam graph. Only their records cross a stage: the rows and the hits stay in files."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsList

from ..quantization.errors import FeatpackError
from ..storage.editing.context import EditContext
from ..storage.editing.decide import decide
from ..storage.editing.job_context import job_context
from ..storage.editing.rewrite import rewrite_shard
from ..storage.editing.search import search_shard
from ..storage.editing.steps import begin
from ..storage.job.commit import is_committed
from ..storage.job.edit import Rewrite, Search
from ..storage.job.plan import Plan
from ..storage.passes import progress
from .steps import FAULTS, Fault, PlanFile, count, read_stop_marker

_DECISION = "decision"
Step = Callable[[Plan, EditContext, Any, list[str]], Iterable[Any]]
"""Takes an element, and the records that the step before it gave."""


class Edited(NamedTuple):
    """Side inputs for the commit. The records are JSON."""

    faults: Any
    decision: Any
    """One record, or none if the plan has no edit or a step has failed."""
    rewritten: Any


def add_edit(
    start: beam.PCollection, plan: PlanFile, stop_marker: str | None, receipts: Any, earlier_faults: list[Any]
) -> Edited:
    """Add the steps that follow pass 2. They do nothing if `start` is empty or the plan has no edit."""
    faults: list[Any] = []
    started = AsList(start | "Started" >> beam.Map(bool))  # Prism gives an impulse itself as an empty side input.

    def stage(name: str, elements: beam.PCollection, step: Step, records: Any = None) -> Any:
        sides = started, receipts, records or [], *earlier_faults, *map(AsList, faults)
        outputs = elements | name >> beam.FlatMap(_run, plan, stop_marker, step, *sides).with_outputs(
            FAULTS, _DECISION, main="records"
        )
        faults.append(outputs[FAULTS])
        return outputs

    def once(name: str) -> beam.PCollection:
        """The local runner deadlocks if two steps with side inputs share their input and one waits for the other."""
        return start.pipeline | f"Start{name}" >> beam.Impulse()

    def spread(name: str, numbered: beam.PCollection) -> beam.PCollection:
        return numbered | f"Spread{name}" >> beam.GroupByKey() | f"Each{name}" >> beam.MapTuple(_only_record)

    searches = stage("ListSearches", once("Searches"), _list_searches).records
    hits = stage("Search", spread("Search", searches), _search).records
    decided = stage("Decide", once("Decision"), _decide, AsList(hits))
    rewritten = stage("Rewrite", spread("Rewrite", decided.records), _rewrite).records
    return Edited(AsList(faults | "EditFaults" >> beam.Flatten()), AsList(decided[_DECISION]), AsList(rewritten))


def _only_record(_: int, records: Iterable[str]) -> str:
    return next(iter(records))


def _run(
    element: Any,
    plan_file: PlanFile,
    stop_marker: str | None,
    step: Step,
    started: list[bool],
    receipts: list[str],
    records: list[str],
    *faults: list[Fault],
) -> list[Any]:
    """A final failure goes to the output `FAULTS`, and skips the later steps."""

    def attempt(plan: Plan) -> list[Any]:
        if plan.edit is None:
            return []
        if stopped := read_stop_marker(stop_marker):
            raise FeatpackError(stopped.message)
        try:
            with progress.working(plan.job):
                return list(step(plan, job_context(plan, receipts), element, records))
        except (FeatpackError, OSError):
            if is_committed(plan):  # This is a late retry, and the commit has removed its files.
                return []
            raise

    try:
        return plan_file.run(attempt) if started and not any(faults) else []
    except (FeatpackError, OSError) as error:
        return [beam.pvalue.TaggedOutput(FAULTS, Fault.of(error, 0))]


def _list_searches(plan: Plan, context: EditContext, *_: Any) -> Iterator[tuple[int, str]]:
    return enumerate(search.model_dump_json() for search in begin(plan, context))


def _search(plan: Plan, context: EditContext, search: str, _: list[str]) -> list[str]:
    return [search_shard(context, Search.model_validate_json(search)).model_dump_json()]


def _decide(plan: Plan, context: EditContext, _: bytes, searched: list[str]) -> Iterator[Any]:
    decision = decide(context, map(Search.model_validate_json, searched))
    yield beam.pvalue.TaggedOutput(_DECISION, decision.model_dump_json())
    yield from ((rewrite.number, rewrite.model_dump_json()) for rewrite in decision.rewrites)


def _rewrite(plan: Plan, context: EditContext, rewrite: str, _: list[str]) -> list[str]:
    done = rewrite_shard(plan, context, Rewrite.model_validate_json(rewrite))
    count("shards_rewritten", 1)
    return [done.model_dump_json()]
