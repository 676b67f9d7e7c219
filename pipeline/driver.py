"""Running a job from start to end."""

from contextlib import nullcontext

from ..quantization.errors import FeatpackError, error_for
from ..quantization.options import FitOptions
from ..storage import Manifest, Output
from .config import Config
from .planner import Job, prepare
from .progress import showing


def run(config: Config, *, progress: bool = False) -> Manifest:
    """Fit, pack and commit. Raises `ConfigError`, `DataError` or `GateError` where the command line exits 2, 3 or 4."""
    return _drive(config, True, None, progress)


def run_fit(config: Config, *, progress: bool = False, collect: FitOptions | None = None) -> Manifest:
    """Pass 1 only: an output with a fit and statistics, but no rows. `collect` asks for another scheme's statistics."""
    return _drive(config, False, collect, progress)


def _drive(config: Config, pack: bool, collect: FitOptions | None, progress: bool) -> Manifest:
    from .runners import check_runner, execute  # Importing Beam takes seconds.

    workers = check_runner(config)
    job = prepare(config, workers, pack, collect)
    if not isinstance(job, Job):
        return job
    with showing(job) if progress else nullcontext():
        execute(job, config, workers)
    result = job.plan.folder.read_result()
    if result is None:
        raise FeatpackError("the job ended without a result. The same command resumes it.")
    if result.status:
        raise error_for(result.status, result.message)
    return Output(job.plan.output).manifest
