"""A job's folder, `jobs/<job>/` below the output: the names of its files, and the records that steps pass on in them.

The job's name is a hash of the config, the input and the manifest that the job starts from, so a rerun finds what an
interrupted job has finished.
"""

import io
import json
import re
import secrets
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import Field

from ...quantization.base.serialization import read_plain, write_plain
from ...quantization.errors import FeatpackError
from ...quantization.statistics.table import Statistics
from ..base.records import Record
from ..filesystems import files
from ..output.manifest import RelativePath, Shard, fit_arrays_path
from ..output.shards import shard_formats
from ..table.fit import Fit

JOBS = "jobs"
JOB_DIGITS = 12
_IN_JOB = re.compile(rf"{JOBS}/([0-9a-f]{{{JOB_DIGITS}}})/")
_READ_BYTES = 2**23

Stage = Literal["running", "committing", "committed", "removing"]
"""How far a job has got. Jobs and `clean` change it by conditional writes, so only one of them has the folder."""


class JobFile(Enum):
    """Every file that a job writes in its folder. `clean` removes only what matches one of these templates.

    `attempt` is random, so that two attempts at the same work never write the same file.
    """

    PLAN = "plan.json"
    STATE = "state.json"
    RESULT = "result.json"
    SUBMISSION = "dataflow.json"
    OUTCOME = "change.json"
    IDS = "ids.arrow"
    PREVIOUS_MANIFEST = "previous-manifest.json"
    REWRITTEN_SHARD = "rewritten/part-{unit:05d}-{attempt}{suffix}"
    REWRITE_RECEIPT = "rewritten/receipts/{unit:05d}.json"
    STOP_MARKER = "cancelled-{token}"
    SPILL = "spill/{attempt}{token}.npz"
    SPILLED_COUNTS = "spill/{attempt}{token}.arrow"
    STAGED_ROWS = "staged/{attempt}{token}.arrow"
    STAGED_REJECTS = "staged/{attempt}{token}.rejects"
    STAGED_SUMMARIES = "staged/{attempt}{token}.npz"
    FITTED = "{table}/fitted.json"
    SAMPLE_FITTED = "{table}/sample-fitted.json"
    FIT = "{table}/fit-{attempt}/fit.json"
    FIT_ARRAYS = fit_arrays_path(FIT)
    PASS_1_SUMMARIES = "{table}/pass1-{attempt}.npz"
    SHARD = "{table}/part-{unit:05d}-{attempt}{suffix}"
    UNIT_REJECTS = "{table}/part-{unit:05d}-{attempt}.rejects"
    UNIT_SUMMARIES = "{table}/part-{unit:05d}-{attempt}.npz"
    RECEIPT = "{table}/receipts/{unit:05d}-{fit_id:.8}.json"
    REJECTS = "{table}/meta-{attempt}/rejects.jsonl"
    REMOVED_ROWS = "{table}/meta-{attempt}/removed.arrow"
    RUN_SUMMARIES = "{table}/meta-{attempt}/summaries.npz"
    RUN_QUALITY = "{table}/meta-{attempt}/quality.json"
    TABLE_SUMMARIES = "{table}/meta-{attempt}/all-summaries.npz"
    TABLE_QUALITY = "{table}/meta-{attempt}/all-quality.json"
    TFMD_SCHEMA = "{table}/meta-{attempt}/schema.pbtxt"
    TFMD_STATISTICS = "{table}/meta-{attempt}/statistics.pb"
    CLASS_MEANS = "{table}/meta-{attempt}/class_means.arrow"
    LEAN_RUN_QUALITY = "{table}/meta-{attempt}/quality.json.gz"
    LEAN_TABLE_QUALITY = "{table}/meta-{attempt}/all-quality.json.gz"
    LEAN_PLACEHOLDER = "{table}/meta-{attempt}/lean.txt"


# These outlive the commit, for a rerun and for a driver that still waits. The manifest need not list them.
_RECORDS = frozenset({JobFile.PLAN, JobFile.STATE, JobFile.RESULT, JobFile.OUTCOME, JobFile.SUBMISSION, JobFile.FITTED})


def new_attempt() -> str:
    """A value for the `attempt` in a file's name."""
    return secrets.token_hex(4)


@cache
def _name_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for the records with their locks, and for all of a job's files with those of unfinished writes."""
    suffixes = sorted({kind.job_suffix for kind in shard_formats()})
    fields = {"table": r"\d+", "unit": r"\d+", "attempt": "[0-9a-f]{8}", "token": "[0-9a-f]{6}", "fit_id": r"\w+"}
    fields["suffix"] = f"(?:{'|'.join(map(re.escape, suffixes))})"

    def pattern(template: str) -> str:
        parts = re.split(r"\{(\w+)[^}]*\}", template)
        return "".join(fields[part] if index % 2 else re.escape(part) for index, part in enumerate(parts))

    records = [pattern(name) for file in _RECORDS for name in (file.value, files.lock_path(file.value))]
    folders = {file.value[: file.value.rfind("/") + 1] for file in JobFile}
    others = [*(pattern(file.value) for file in JobFile), *(pattern(name) + files.TEMPORARY_NAME for name in folders)]
    others.append(pattern(files.lock_path(JobFile.SAMPLE_FITTED.value)))
    return re.compile("|".join(records)), re.compile("|".join([*records, *others]))


class Fitted(Record):
    """Where a table's fit is, and what pass 1 found if it ran."""

    fit: RelativePath
    summaries: RelativePath | None = None
    counted: dict[int, int] = Field(default_factory=dict)
    """Rows read, by unit."""
    empty_rows: dict[str, int] = Field(default_factory=dict)
    """Empty CSV rows skipped, by file."""
    sampled_rows: int | None = None
    """With --fit-rows: the rows that the fit was made from."""
    notes: list[str] = Field(default_factory=list)
    """Warnings for the user about how the fit was made."""


class Receipt(Record):
    """A unit's finished work. The same unit may be done twice; the commit takes one receipt."""

    unit: int
    read: int
    rejected: int
    empty_rows: dict[str, int] = Field(default_factory=dict)
    """Empty CSV rows skipped, by file."""
    passed_bytes: int
    """The size of the columns passed through, but for the id and label."""
    null_columns: list[str] | None = None
    """As in `Run`."""
    shard: Shard
    rejects: RelativePath | None
    summaries: RelativePath
    """What the unit gave the combiners, for a rerun to give them again."""


class Result(Record):
    """How a job ended."""

    status: int
    """The exit status."""
    message: str


@dataclass(frozen=True)
class JobFolder:
    """A job's files. Names are relative to the output, as the manifest's are; `path` makes one absolute."""

    output: str
    job: str

    @property
    def root(self) -> str:
        """The folder's name."""
        return f"{JOBS}/{self.job}"

    def name(self, file: JobFile, **fields: object) -> str:
        """A file's name, with its template's fields filled in. `attempt` is a new one unless given."""
        return f"{self.root}/{file.value.format_map({'attempt': new_attempt(), **fields})}"

    @property
    def plan(self) -> str:
        """The name of the `Plan`."""
        return self.name(JobFile.PLAN)

    @property
    def result(self) -> str:
        """The name of the `Result`."""
        return self.name(JobFile.RESULT)

    @property
    def state(self) -> str:
        """The name of the file that holds the `Stage`."""
        return self.name(JobFile.STATE)

    @property
    def outcome(self) -> str:
        """The name of an edit's `Outcome`."""
        return self.name(JobFile.OUTCOME)

    @property
    def ids(self) -> str:
        """The name of the Arrow file of the ids to delete."""
        return self.name(JobFile.IDS)

    @property
    def previous_manifest(self) -> str:
        """The name of the copy of the manifest that an edit starts from."""
        return self.name(JobFile.PREVIOUS_MANIFEST)

    def spill_folder(self, *, staged: bool = False) -> str:
        """The full path of the folder for counts of categories. Those of `staged` rows go when the rows do."""
        name = self.name(JobFile.STAGED_ROWS if staged else JobFile.SPILLED_COUNTS, token="")
        return self.path(str(PurePosixPath(name).parent))

    def fitted(self, table: int) -> str:
        """The name of a table's `Fitted`."""
        return self.name(JobFile.FITTED, table=table)

    def sample_fitted(self, table: int) -> str:
        """The name of the `Fitted` of a table's sample."""
        return self.name(JobFile.SAMPLE_FITTED, table=table)

    def receipts(self, table: int) -> str:
        """The name of the folder of a table's receipts."""
        return str(PurePosixPath(self.name(JobFile.RECEIPT, table=table, unit=0, fit_id="")).parent)

    def is_job_file(self, relative: str) -> bool:
        """Whether the name is one that a job writes, rather than that of a user's file."""
        return bool(_name_patterns()[1].fullmatch(relative.removeprefix(f"{self.root}/")))

    def is_record(self, relative: str) -> bool:
        """Whether the file must stay for as long as the manifest lists any of the job's."""
        return bool(_name_patterns()[0].fullmatch(relative.removeprefix(f"{self.root}/")))

    def is_staged(self, relative: str) -> bool:
        """Whether the file belongs to the rows that `pack` or `WritePacked` has staged."""
        return relative.startswith(f"{self.root}/staged/") and self.is_job_file(relative)

    def may_hold_input_rows(self, relative: str) -> bool:
        """Whether the file holds staged or rejected rows, or statistics, such as a row sample or a class's mean."""
        if self.is_staged(relative) or (relative.startswith(f"{self.root}/spill/") and self.is_job_file(relative)):
            return True
        endings = (".npz", ".rejects", "/rejects.jsonl", "/statistics.pb", "/class_means.arrow")
        is_fit = PurePosixPath(relative).name == PurePosixPath(JobFile.FIT_ARRAYS.value).name
        return relative.endswith(endings) and not is_fit and self.is_job_file(relative)

    def is_temporary_record(self, relative: str) -> bool:
        """Whether the file is an unfinished write at the top of the folder, where only records are."""
        return bool(re.fullmatch(files.TEMPORARY_NAME, relative.removeprefix(f"{self.root}/")))

    def path(self, relative: str) -> str:
        """The full path of a name."""
        return f"{self.output}/{relative}"

    def read(self, relative: str) -> bytes | None:
        """A file's content, or None if it is absent."""
        return files.read_if_present(self.path(relative))

    def write(self, relative: str, content: bytes) -> None:
        """Write a file atomically."""
        files.write_bytes(self.path(relative), content)

    def write_statistics(self, relative: str, statistics: Statistics) -> None:
        """Write statistics for a later step of the job, as an uncompressed `.npz` file."""
        write_plain_file(self.path(relative), statistics.to_plain())

    def read_statistics(self, relative: str) -> Statistics:
        """The inverse of `write_statistics`."""
        return Statistics.from_plain(read_plain_file(self.path(relative)))

    def delete(self, relative: str) -> None:
        """Delete a file if it exists."""
        files.filesystem(self.output).delete(self.path(relative))

    def claim(self, relative: str, record: Record) -> None:
        """Write a record unless another attempt has."""
        files.filesystem(self.output).swap(self.path(relative), None, record.model_dump_json().encode())

    def contents(self) -> set[str]:
        """The names of all files in the folder."""
        found = files.filesystem(self.output).walk(self.path(self.root))
        return {file.path.removeprefix(self.path("")) for file in found}

    def change_stage(self, seen: bytes | None, stage: Stage) -> bool:
        """Set the stage if the state file still holds `seen`. A random token makes even a rerun count as a change."""
        content = json.dumps({"stage": stage, "token": secrets.token_hex(8)}).encode()
        return files.filesystem(self.output).swap(self.path(self.state), seen, content)

    def enter(self, stage: Stage) -> bool:
        """Set the stage. Returns False only if `clean` is removing the folder."""
        while stage_of(seen := self.read(self.state)) != "removing":
            if self.change_stage(seen, stage):
                return True
        return False

    def confirm(self) -> None:
        """Mark the manifest's job as committed. It may have been killed before it could do so."""
        if stage_of(seen := self.read(self.state)) in ("running", "committing"):
            self.change_stage(seen, "committed")

    def read_fitted(self, table: int) -> Fitted:
        """A table's `Fitted`. Raises `FeatpackError` if it has been removed."""
        if (content := self.read(self.fitted(table))) is None:
            raise removed(self.path(self.fitted(table)))
        return Fitted.model_validate_json(content)

    def read_result(self) -> Result | None:
        """The result, or None if the job has not ended."""
        content = self.read(self.result)
        return None if content is None else Result.model_validate_json(content)

    def write_result(self, result: Result) -> None:
        """Record how the job ended."""
        self.write(self.result, result.model_dump_json(indent=1).encode())

    def write_fit(self, table: int, fit: Fit) -> str:
        """Save a fit under a new name, and return the name."""
        path = self.name(JobFile.FIT, table=table)
        for name, content in zip((path, fit_arrays_path(path)), fit.to_files(), strict=True):
            self.write(name, content)
        return path

    def read_fit(self, relative: str) -> Fit:
        """A saved fit, read once for each process."""
        return _read_fit(self.path(relative))


def write_plain_file(path: str, plain: Any) -> None:
    """Write plain data as an uncompressed `.npz` file."""
    with files.filesystem(path).create(path) as file:
        write_plain(file, plain)


def read_plain_file(path: str) -> Any:
    """The inverse of `write_plain_file`. It holds no copy of the file beside the arrays."""
    with files.filesystem(path).open(path) as file:
        return read_plain(io.BufferedReader(file, _READ_BYTES))


def removed(what: object) -> FeatpackError:
    """The error for a job that has lost `what` while it ran."""
    return FeatpackError(f"the job's files were removed while it ran ({what}), so it published nothing. Run it again.")


def stage_of(state: bytes | None) -> Stage | None:
    """The stage in the content of a state file."""
    return None if state is None else json.loads(state)["stage"]


def job_of(relative: str) -> str | None:
    """The job whose folder a path is in."""
    match = _IN_JOB.match(relative)
    return match[1] if match else None


@lru_cache(maxsize=4)
def _read_fit(path: str) -> Fit:
    return Fit.from_files(files.read_bytes(path), files.read_bytes(fit_arrays_path(path)))
