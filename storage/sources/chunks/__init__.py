"""Rows that a program hands over, rather than names: held in memory, or staged in the job's folder."""

from .. import register
from .memory import MemorySource
from .staged import StagedSource

register(MemorySource)
register(StagedSource)
