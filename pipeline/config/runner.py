"""Where and how the job runs. None of this changes its result."""

from typing import Any

from pydantic import Field

from ...storage.planning.config import AccessOptions


class RunnerOptions(AccessOptions):
    """Where a job runs and with how many workers."""

    workers: int | None = Field(default=None, ge=1, le=4096)
    """How many units of work run at once (locally, one for each core unless given)."""
    runner: str | None = None
    """The Beam runner, such as DataflowRunner or FlinkRunner (this machine unless given)."""
    beam: dict[str, Any] = Field(default_factory=dict)
    """Beam's own options by name. On the command line, write them as Beam does: --project=NAME."""
    no_wait: bool = False
    """Submit the job to its cluster, print its id and exit."""
    shared_paths: bool = False
    """Allow local paths with a remote cluster, whose workers have them mounted at the same place."""
    no_staging: bool = False
    """Do not send featpack to the workers, because their image has it."""
    verbose: bool = False
    """Show Beam's log, and the traceback of an error."""
