"""Running a job's graph on a Beam runner."""

import argparse
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

from ..quantization.errors import ConfigError, did_you_mean
from ..transforms.job import PackFiles
from ..transforms.units import PlanFile
from .config import Config
from .planner import Job

_LOCAL = {None, "direct", "directrunner", "fnapi", "fnapirunner", "local"}


def _beam_parser() -> argparse.ArgumentParser:
    parser = _BeamArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for group in {str(group): group for group in PipelineOptions.__subclasses__()}.values():
        group._add_argparse_args(parser)
    return parser


def parse_beam_flags(flags: Sequence[str], own_flags: Iterable[str] = ()) -> dict[str, Any]:
    """Beam's options by name, from flags. One that Beam does not know is an error."""
    parser = _beam_parser()
    try:
        parsed, unknown = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from None
    for word in unknown:
        flag = word.split("=")[0]
        hint = did_you_mean(flag, own_flags) or did_you_mean(flag, parser._option_string_actions)
        raise ConfigError(f"unknown option {flag}.{hint}")
    named = {
        parser._option_string_actions[f].dest
        for word in flags
        if (f := word.split("=")[0]) in parser._option_string_actions
    }
    return {name: getattr(parsed, name) for name in named}


def check_runner(config: Config) -> int:
    """Refuse runner options that cannot work. Returns how many workers to plan for."""
    known = {action.dest for action in _beam_parser()._actions} if config.beam else set()
    for name in config.beam.keys() - known:
        raise ConfigError(f"beam: unknown option {name!r}.{did_you_mean(name, known)}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(config.workers or config.beam.get("direct_num_workers") or cores)


@contextmanager
def _quiet_beam(verbose: bool) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(before if verbose else logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def execute(job: Job, config: Config, workers: int) -> None:
    """Run the job to its end. Its outcome is in its `result.json`."""
    plan, values, runner = job.plan, dict(config.beam), config.runner
    with _quiet_beam(config.verbose):
        if (runner and runner.lower()) in _LOCAL:
            # DirectRunner would first try to download Prism. Threads suffice, since the kernels release the GIL.
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            workers = max(min(workers, len(plan.units)), 1)
            values.setdefault("direct_running_mode", "multi_threading" if workers > 1 else "in_memory")
            values["direct_num_workers"], runner = workers, FnApiRunner()
        pipeline = beam.Pipeline(runner, PipelineOptions([], **values))
        plan_file = PlanFile(plan.folder.path(plan.folder.plan), job.checksum)
        _ = pipeline | "featpack" >> PackFiles(plan_file, job.unfitted, plan.pack)
        pipeline.run().wait_until_finish()
