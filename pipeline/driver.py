"""The Python API: run a job to completion, or submit it to a cluster."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from ..quantization.base.options import FitOptions
from ..quantization.errors import ConfigError, FeatpackError, error_for
from ..storage import Manifest, Output
from ..storage.filesystems import files
from ..storage.filesystems.buckets import using
from ..storage.job.folder import JobFolder
from ..storage.passes.progress import listening
from ..storage.planning.job import Job
from ..storage.planning.prepare import prepare
from .config.job import Config
from .importing import gc_paused
from .runners import Target, check_runner, waits
from .runners.logs import filter_beam_log
from .runners.progress_bars import show_progress


@dataclass(frozen=True)
class Submission:
    """What `submit` did, and where the job's result will be."""

    state: Literal["submitted", "finished", "built"]
    """`finished`: the output already holds the result. `built`: Beam's options ask for a dry run or a template."""
    job_id: str | None
    """The runner's id for a submitted job."""
    result: str
    """Where the job's last step writes its exit status and message, as JSON."""


def run(config: Config, *, progress: bool = False) -> Manifest:
    """Fit the input's features, pack its rows and commit the output.

    A finished job returns at once, and a stopped one resumes. A `KeyboardInterrupt` cancels the job, wherever it runs.

    Args:
        config: The input, the output, the fit options and the runner.
        progress: Whether to show progress on stderr.

    Returns:
        The output's manifest.

    Raises:
        ConfigError: The options are invalid, or ask for a job that is not waited for (use `submit`). Exit status 2.
        DataError: The input has a bad value, or changed during the job. Exit status 3.
        GateError: A feature exceeds `max_error` or `max_clipped`. Exit status 4.
        FeatpackError: Another failure, such as a store that is down. The same call resumes the job. Exit status 1.
    """
    return _drive(config, True, None, progress)


def run_fit(config: Config, *, progress: bool = False, collect: FitOptions | None = None) -> Manifest:
    """Run pass 1 only, and commit an output that has a fit and statistics but no rows.

    Args:
        config: As for `run`.
        progress: Whether to show progress on stderr.
        collect: Also collect the statistics that these fit options need, for a later refit with another scheme.

    Returns:
        The output's manifest.

    Raises:
        ConfigError: The options are invalid, or ask for a job that is not waited for (use `submit`). Exit status 2.
        DataError: The input has a bad value, or changed during the job. Exit status 3.
        GateError: A feature exceeds `max_error` or `max_clipped`. Exit status 4.
        FeatpackError: Another failure, such as a store that is down. The same call resumes the job. Exit status 1.
    """
    return _drive(config, False, collect, progress)


def submit(config: Config, *, pack: bool = True) -> Submission:
    """Start the job on a cluster, and return without waiting for it.

    Args:
        config: As for `run`. Its runner must be a cluster that outlives this process.
        pack: Whether to pack the rows. If false, the job only fits, as in `run_fit`.

    Returns:
        The submission's state, the runner's job id, and the path where the job will write its result.

    Raises:
        ConfigError: The options are invalid, or the job would end with this process.
        DataError: The input cannot be planned. Errors in the rows are reported later, in the job's result.
        FeatpackError: The cluster cannot be reached, or rejects the job.
    """
    config = config.model_copy(update={"no_wait": True})
    with filter_beam_log(config.verbose), using(config.access):
        target = check_runner(config)
        job = prepare(config, target.workers, pack)
        if not isinstance(job, Job):
            folder = JobFolder(files.absolute(str(config.output)), job.job)
            return Submission("finished", None, folder.path(folder.result))
        from .runners.remote import submitted

        folder = job.plan.folder
        with submitted(job, target, config) as remote:
            return Submission("submitted" if remote.id else "built", remote.id, folder.path(folder.result))


def _drive(config: Config, pack: bool, collect: FitOptions | None, progress: bool) -> Manifest:
    with filter_beam_log(config.verbose), using(config.access):
        if not waits(config):
            raise ConfigError("cannot wait for a job with --no-wait, a dry run or a template. In Python, use `submit`.")
        target = check_runner(config)
        job = prepare(config, target.workers, pack, collect)
        if not isinstance(job, Job):
            return job
        complete(job, target, config, progress)
        return Output(job.plan.output).manifest


def complete(job: Job, target: Target, config: Config, progress: bool) -> None:
    """Run a planned job to its end, and raise its error if it has one."""
    _execute(job, target, config, progress)
    result = job.plan.folder.read_result()
    if result is None:
        raise FeatpackError("the job ended without a result. The same command resumes it.")
    if result.status:
        raise error_for(result.status, result.message)


def _execute(job: Job, target: Target, config: Config, progress: bool) -> None:
    with gc_paused():  # Imported late: Beam takes seconds to load, and a finished job does not need it.
        from .runners import launch  # noqa: F401

    display = show_progress(job, target.in_process) if progress else nullcontext()
    with display as listener, listening(job.plan.job, listener):
        if target.runner is None:
            from .runners.local import run_locally

            run_locally(job, target, config.verbose)
            return
        from .runners.remote import submitted

        with submitted(job, target, config) as remote:
            if progress and remote.attached:
                print(f"Waiting for job {remote.id}, which an earlier command submitted", file=sys.stderr)
            elif progress and not target.in_process:
                print(f"Submitted job {remote.id}", file=sys.stderr)
            remote.wait()
