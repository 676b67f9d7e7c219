"""An edit's steps in order, for a runner to spread over its workers. Each may be repeated."""

from collections.abc import Iterable

from ..job.edit import Decision, Outcome, Rewritten, Search
from ..job.plan import Plan
from .context import EditContext
from .new_ids import check_new_ids
from .remains import remains_warnings
from .revision import EditRevision
from .search import list_searches


def begin(plan: Plan, context: EditContext) -> list[Search]:
    """Check an upsert's new rows, and list the shards to search."""
    for index, table in enumerate(plan.tables):
        if (edit := context.edit.of(table.name)) and edit.upsert:
            units = [number for number, unit in enumerate(plan.units) if unit.table == index]
            id_field = table.spec.input_schema.field(table.spec.id)
            check_new_ids(context, edit, table.source, [list(plan.pieces(unit)) for unit in units], id_field)
    return list_searches(context)


def outcome_of(context: EditContext, decision: Decision) -> Outcome:
    """What the user is told of the decision."""
    tables = {name: table.change for name, table in decision.tables.items()}
    return Outcome(tables=tables, not_found=decision.not_found, warnings=list(remains_warnings(context, decision)))


def finish(plan: Plan, context: EditContext, decision: Decision, rewritten: Iterable[Rewritten]) -> EditRevision:
    """Record the outcome for the driver, and return what the commit needs."""
    plan.folder.write(plan.folder.outcome, outcome_of(context, decision).model_dump_json().encode())
    return EditRevision(plan, context, decision, list(rewritten))
