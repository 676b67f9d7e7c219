"""Pass 2 as a Beam step."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from ..storage.job.plan import Plan
from ..storage.passes.write import write_unit
from .spill import keyed_parts
from .steps import COUNTS, UnitDoFn, count


class WriteUnit(UnitDoFn):
    """Emits `((table, part), summary)`, and the unit's `Receipt` as JSON."""

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        receipt, parts = write_unit(plan, unit, count)
        yield from keyed_parts(plan.folder, plan.units[unit].table, parts)
        yield beam.pvalue.TaggedOutput(COUNTS, receipt.model_dump_json())
