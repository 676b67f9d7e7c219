"""The job: its config, its command line and the runners that carry it out."""

from .config import Config
from .driver import run, run_fit

__all__ = ["Config", "run", "run_fit"]
