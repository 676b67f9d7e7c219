"""What both passes share: finding the plan, retrying, and carrying a final failure as a value."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam

from ..quantization.errors import FeatpackError
from ..storage.errors import StoreUnavailableError
from ..storage.filesystems import files
from ..storage.filesystems.buckets import Access, using
from ..storage.job.folder import Result
from ..storage.job.plan import Plan, read_plan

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


def read_stop_marker(path: str | None) -> Result | None:
    """Return why the job was stopped, or None if there is no marker at `path`."""
    content = None if path is None else files.read_if_present(path)
    if content is None:
        return None
    return Result.model_validate_json(content) if content else Result(status=1, message="the job was cancelled.")


def count(name: str, amount: int) -> None:
    """Add to one of featpack's Beam counters."""
    beam.metrics.Metrics.counter(NAMESPACE, name).inc(amount)
