"""Running a packing job: its config, the Python API, the command line and the Beam runners."""

from .importing import gc_paused

with gc_paused():
    from .config.job import Config
    from .driver import Submission, run, run_fit, submit
    from .maintenance import Change, compact, delete, dry_run

__all__ = ["Change", "Config", "Submission", "compact", "delete", "dry_run", "run", "run_fit", "submit"]
