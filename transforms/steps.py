"""What both passes share: finding the plan, reading a unit, retrying, and carrying a final failure as a value."""

import errno
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
import pyarrow as pa

from ..quantization.errors import BadValueError, DataError, FeatpackError
from ..storage.base.batches import bad_value_message
from ..storage.errors import StoreUnavailableError
from ..storage.filesystems.buckets import Access, using
from ..storage.job.plan import Plan, read_plan
from ..storage.table.fit import Fit
from ..storage.table.packing import RowParser, Rows, batch_rows
from . import progress

NAMESPACE = "featpack"
FAULTS, COUNTS = "faults", "counts"
# No retry cures these.
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES}
# Before each retry within the worker. The local runner and Prism make none of their own.
RETRY_SECONDS = (1, 4)

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class PlanFile:
    """All that the job's graph knows of the input, so the graph does not grow with files or columns."""

    path: str
    checksum: str
    access: Access = field(default_factory=Access)
    """The driver's settings for object stores, which a worker needs even to read the plan."""

    def run(self, step: Callable[[Plan], _Result]) -> _Result:
        """Run a step that is safe to repeat. A transient error is retried here, and then raised for the runner to."""

        def attempt() -> _Result:
            with using(self.access):
                return step(read_plan(self.path, self.checksum))

        for seconds in RETRY_SECONDS:
            try:
                return attempt()
            except (FeatpackError, OSError) as error:
                if not is_transient(error):
                    raise
            time.sleep(seconds)
        return attempt()


def is_transient(error: Exception) -> bool:
    """Whether a retry might cure the error."""
    return isinstance(error, StoreUnavailableError) or (isinstance(error, OSError) and error.errno not in _LASTING)


class Fault(NamedTuple):
    """A failure that no retry cures. As an exception it would be retried, and lose its type. The lowest is reported."""

    unit: int
    status: int
    message: str

    @classmethod
    def of(cls, error: Exception, unit: int) -> "Fault":
        """Re-raises an error that a retry might cure."""
        if is_transient(error):
            raise error
        if isinstance(error, FeatpackError):
            return cls(unit, error.exit_status, str(error))
        return cls(unit, 1, f"{error}. Once that is put right, the same command resumes the job.")


class UnitReader:
    """Iterates over a unit's usable rows. `reject` hears of the others, with their place and their values.

    With a `fit` the rows are packed. If that fit is of a `sample`, this is pass 1, and may raise `UnseenValueError`.
    """

    def __init__(
        self,
        plan: Plan,
        unit: int,
        fit: Fit | None,
        reject: Callable[[Callable[[], str], BadValueError, pa.RecordBatch], None],
        sample: bool = False,
    ) -> None:
        self._plan, self._unit, self._fit, self._reject, self._sample = plan, unit, fit, reject, sample
        self.read = self.rejected = 0
        self.empty_rows = Counter[str]()

    def __iter__(self) -> Iterator[Rows]:
        table = self._plan.tables[self._plan.units[self._unit].table]
        spec, source, step = table.spec, table.source, 2 if self._fit and not self._sample else 1
        parser = RowParser(spec, self._fit, skip=table.on_bad_row == "skip", sample=self._sample)
        schema = spec.input_schema if self._fit else spec.fit_schema
        for piece in self._plan.pieces(self._unit):
            row = 0
            for batch in source.read(piece, schema, batch_rows(spec.layout.width)):
                try:
                    rows, rejected = parser.parse(batch.data, batch.problems)
                except BadValueError as bad:
                    raise DataError(bad_value_message(source.row_location(piece, row + bad.row), bad)) from None
                except DataError as error:
                    raise DataError(f"{piece.fragment.path}: {error}") from None
                for problem in rejected:
                    place = partial(source.row_location, piece, row + problem.row)
                    self._reject(place, problem, batch.data.slice(problem.row, 1))
                row += len(batch.data)
                self.read += len(batch.data)
                self.rejected += len(rejected)
                if batch.empty_rows:
                    self.empty_rows[piece.fragment.path] += batch.empty_rows
                if len(rows.data):
                    yield rows
                progress.report(self._plan.job, step, piece.weight * len(batch.data) / piece.rows if piece.rows else 0)
            progress.report(self._plan.job, step, 0 if piece.rows else piece.weight)


class UnitDoFn(beam.DoFn):
    """Does `work` on a unit's index. A final failure goes to the output `FAULTS`, and skips later units."""

    def __init__(self, plan: PlanFile) -> None:
        self._plan = plan

    def start_bundle(self) -> None:
        self._failed: int | None = None

    def process(self, unit: int, earlier: Iterable[Fault] = ()) -> Iterator[Any]:
        if any(True for _ in earlier) or (self._failed is not None and self._failed < unit):
            return
        try:
            outputs = self._plan.run(lambda plan: list(self.work(plan, unit)))
        except (FeatpackError, OSError) as error:
            outputs, self._failed = [beam.pvalue.TaggedOutput(FAULTS, Fault.of(error, unit))], unit
        yield from outputs

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        """Process one unit of the plan. It may be retried, so it must be idempotent."""
        raise NotImplementedError


def count(name: str, amount: int) -> None:
    """Add to one of featpack's Beam counters."""
    beam.metrics.Metrics.counter(NAMESPACE, name).inc(amount)
