"""Pass 2 for rows that were packed as they were staged: join the parts into a shard, without encoding anything."""

from ...quantization.errors import DataError, FeatpackError
from ...quantization.statistics.summary import Summary, merge_parts
from ...quantization.statistics.table import Statistics
from ..filesystems import files
from ..job.folder import Receipt
from ..job.plan import Plan
from ..sources import Batch, InputOptions
from ..sources.chunks.staged import StagedSource
from ..sources.reshape import Conformer
from ..table.fit import Fit
from . import progress
from .shard_writer import ShardWriter


def join_packed(plan: Plan, unit: int, fit: Fit, source: StagedSource) -> tuple[Receipt, Statistics]:
    """Write a unit's shard. A part's statistics and rejected rows go to the unit that holds its last row."""
    if source.fit_ids != {fit.fit_id}:
        raise FeatpackError(
            f"another job changed the fit of {plan.output} while this one packed its rows, so this one published "
            "nothing. Run it again."
        )
    summaries, read, rejected = dict[str, Summary](), 0, 0
    with ShardWriter(plan, unit, fit) as shard:
        schema = shard.columns.written_schema
        conform = Conformer(schema, InputOptions(), {}, exact_integers=True)
        for piece in plan.pieces(unit):
            for part, start, stop in source.overlaps(piece.start, piece.stop):
                if part.packed_column != shard.columns.packed_column:
                    raise DataError(f"only some of the rows have a column {part.packed_column!r}. Rename or drop it.")
                for batch in part.read(start, stop, schema.names):
                    shard.write(conform(Batch(batch)).data)
                    read += len(batch)
                    progress.report(plan.job, 2, 0)  # Raises if the job was cancelled.
                rejected += max(stop - max(start, sum(part.batch_rows)), 0)
                if stop == part.rows and part.rejects:
                    shard.rejects.write(files.read_bytes(part.rejects))
                if stop == part.rows and part.summaries:
                    summaries = merge_parts(summaries, plan.folder.read_statistics(part.summaries).parts)
    return shard.receipt(read + rejected, rejected, {}), Statistics(summaries)
