"""A caller's own Arrow batch, with the columns that a job would see in a file of it."""

from collections.abc import Mapping

import pyarrow as pa

from .format import Batch
from .options import InputOptions, Roles
from .reshape import Conformer, logical_schema
from .spark import vector_sizes


def as_job_sees(data: pa.RecordBatch, roles: Roles, widths: Mapping[str, int]) -> pa.RecordBatch:
    """Struct fields get their dotted names and Spark vectors become lists, of the given `widths` where known."""
    if not any(map(pa.types.is_struct, data.schema.types)):
        return data
    options = InputOptions.model_validate({})

    def spark_width(column: pa.Field) -> int | None:
        vectors = Conformer(pa.schema([column]), options, {})(Batch(data)).data.column(0)
        return widths.get(column.name) or int(vector_sizes(vectors).max(initial=0))

    batch = Conformer(logical_schema(data.schema, options, roles, spark_width), options, {})(Batch(data))
    if batch.problems:
        raise min(batch.problems, key=lambda problem: problem.row)
    return batch.data
