"""A job whose plan is saved, and entering its folder."""

import json
from dataclasses import dataclass
from typing import Any

from ..filesystems import files
from ..job.folder import JOB_DIGITS, JobFolder
from ..job.plan import Plan


@dataclass
class Job:
    """A saved plan, and the tables that still need pass 1."""

    plan: Plan
    checksum: str
    unfitted: list[int]

    @property
    def sampled(self) -> set[int]:
        """Those of the `unfitted` tables that are first fitted on a sample."""
        return {unit.table for unit in self.plan.units if unit.sample} & set(self.unfitted)

    @property
    def parallelism(self) -> int:
        """About how many workers it can keep busy."""
        return max(len(self.plan.units), self.plan.edit.units if self.plan.edit else 1)


def digest(facts: Any) -> str:
    """A short hash of JSON values."""
    return files.checksum(json.dumps(facts, sort_keys=True).encode())


def next_folder(folder: JobFolder) -> JobFolder:
    """The folder that the same command takes when this one cannot be used."""
    return JobFolder(folder.output, digest(folder.job)[:JOB_DIGITS])
