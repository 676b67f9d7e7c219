"""The `featpack` command as a child process, so that a step can cancel it and Beam stays out of the orchestrator."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...quantization.errors import FeatpackError, error_for

_FEATPACK = [sys.executable, "-P", "-c", "from featpack.pipeline.cli import main; main()"]
EDIT_COMMANDS = ("delete", "compact")
_CANCEL_SECONDS = 60
_SIZE_KEYS = ("bytes_per_row", "stored_bytes", "codec_bytes", "folder_bytes")
_METRIC_KEYS = ("manifest", "output", "fit_id", "rows", "rejected", *_SIZE_KEYS, "nmse", "warnings")


class ChildJob:
    """One run of `featpack COMMAND`. `options` are config keys, and override the files in `configs`."""

    def __init__(self, command: str, configs: Sequence[str], options: Mapping[str, Any]) -> None:
        self._command, self._configs, self._options = command, configs, options
        self._process: subprocess.Popen[str] | None = None
        self._cancelled = False

    def run(self, log: Callable[[str], object], environment: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Run the command, pass each line of its stderr to `log`, and return the manifest's path and the metrics.

        Raises the error that matches a nonzero exit status. Any exception while waiting cancels the job.
        """
        with tempfile.TemporaryDirectory() as folder, Path(folder, "stdout").open("w+") as stdout:
            options = json.loads(json.dumps({**self._options}, default=str))
            is_edit, is_dry = self._command in EDIT_COMMANDS, bool(options.pop("dry_run", False))
            if is_edit:
                arguments = [options.pop("output"), *self._configs, *_edit_flags(options, folder)]
            else:
                arguments = [*self._configs, _options_file(options, folder)]
            words = [*_FEATPACK, self._command, *arguments, "--json", *["--dry-run"] * is_dry]
            with subprocess.Popen(
                words, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True, errors="replace"
            ) as self._process:
                try:
                    if self._cancelled:
                        self._process.terminate()
                    for line in self._process.stderr or ():
                        log(line.rstrip())
                    status = self._process.wait()
                finally:
                    self._process.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._process.wait(_CANCEL_SECONDS)
                    self._process.kill()
            stdout.seek(0)
            last_line = "".join(stdout.readlines()[-1:])
        if not last_line.startswith("{"):
            raise FeatpackError(f"featpack ended with status {status} and no result. The same step resumes the job.")
        if status:
            raise error_for(status, json.loads(last_line).get("message", last_line))
        result: dict[str, Any] = json.loads(last_line)
        return result | {"not_found": len(result["not_found"])} if is_edit or is_dry else _metrics(result)

    def cancel(self) -> None:
        """Send SIGTERM without waiting, so a signal handler may call this. `run` raises once the job has stopped."""
        self._cancelled = True
        if self._process:
            self._process.terminate()


def _options_file(options: Mapping[str, Any], folder: str) -> str:
    """A file carries values of any type and length, and keeps them out of the process list."""
    path = Path(folder, "options.yaml")
    path.write_text(yaml.safe_dump({**options, "no_wait": False}, sort_keys=False))
    return str(path)


def _edit_flags(options: dict[str, Any], folder: str) -> list[str]:
    """The flags for the keywords of `delete` or `compact`. Ids go in a file, to stay out of the process list."""
    runs = options.pop("runs", [])
    if isinstance(options.get("ids"), list):
        import pyarrow as pa
        import pyarrow.parquet as pq

        from ...storage.access.id_keys import as_ids

        pq.write_table(pa.table({"ids": as_ids(options["ids"])[0]}), path := Path(folder, "ids.parquet"))
        options["ids"] = str(path)
    words = [f"--run={run}" for run in ([runs] if isinstance(runs, str) else runs)]
    for key, value in options.items():
        flag, text = f"--{key.replace('_', '-')}", ",".join(value) if isinstance(value, list) else value
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={json.dumps(text) if isinstance(text, dict) else text}")
    return words


def _metrics(description: Mapping[str, Any]) -> dict[str, Any]:
    """Select metrics that do not grow with features or classes, since orchestrators store them in a database."""
    metrics = {key: description[key] for key in _METRIC_KEYS if key in description}
    if "tables" in description:
        return metrics | {"tables": {name: _metrics(table) for name, table in description["tables"].items()}}
    if "run" in description:  # After an append, the error of the new rows, as for the features below.
        metrics["nmse"] = description["run"]["nmse"]
    features = (*description["features"], *description["sparse"])
    if any(feature.get("scale") for feature in features):  # What --max-error judges.
        errors = [feature["scaled_nmse" if feature["scale"] else "nmse"] for feature in features]
        metrics["max_scaled_nmse"] = None if None in errors else max(errors)
    if categories := description.get("categories"):
        metrics["max_unknown_share"] = max(column["unknown_share"] for column in categories)
    for key in ("nmse", "clipped_share", "missing_share"):
        values = [feature.get(key) for feature in features]
        metrics[f"max_{key}"] = max(values) if values and None not in values else None  # None means unknown.
    return metrics
