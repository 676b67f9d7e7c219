"""The job as an Airflow task. Needs the `airflow` extra."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from airflow.providers.common.compat.sdk import AirflowFailException  # Its module differs between releases.
from airflow.sdk import BaseOperator, Context

from ...quantization.errors import ConfigError, DataError, GateError
from .child import EDIT_COMMANDS, ChildJob


class FeatpackOperator(BaseOperator):
    """Runs a featpack command, and returns its result by XCom: for a job, the manifest's path and the metrics.

    Bad options, bad data and a failed gate fail the task without retries. After any other failure, a retry resumes
    the job. `input`, `output_dir`, `fit` and `run_name` override both `options` and `config`. Every argument listed
    here except `command` is templated.

    Args:
        input: One or more input paths, as for `--input`.
        output_dir: The output folder. Airflow reserves the name `output` for an operator's XCom.
        fit: An earlier output whose fit is applied.
        run_name: The name of the run, as for `--run-name`.
        config: One or more YAML config files.
        options: Any config keys, such as `upsert`, which override those in the files, and `dry_run`. For a delete or a
            compaction, the keywords of `featpack.pipeline.delete` or `compact`, such as `ids` or `runs`.
        env: Extra environment variables for the command.
        command: `"run"` to fit and pack, `"fit"` to fit only, `"delete"` or `"compact"`.
        **kwargs: Passed to Airflow's `BaseOperator`.

    Raises:
        ConfigError: `command` is none of those, or does not take one of the other arguments.
    """

    template_fields: Sequence[str] = ("input", "output_dir", "fit", "run_name", "config", "options", "env")

    def __init__(
        self,
        *,
        input: str | Sequence[str] | None = None,
        output_dir: str | None = None,
        fit: str | None = None,
        run_name: str | None = None,
        config: str | Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        command: Literal["run", "fit", "delete", "compact"] = "run",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})
        if command not in ("run", "fit", *EDIT_COMMANDS):
            raise ConfigError(f"command must be 'run', 'fit', 'delete' or 'compact', not {command!r}.")
        if command in EDIT_COMMANDS and (input or fit or run_name or not output_dir):
            raise ConfigError(f"command={command!r} needs `output_dir`, and takes no `input`, `fit` or `run_name`.")
        self.input, self.output_dir, self.fit, self.run_name = input, output_dir, fit, run_name
        self.config, self.options, self.env, self.command = config, options, env, command
        self._job: ChildJob | None = None

    def execute(self, context: Context) -> dict[str, Any]:
        """Run the command in a child process, and wait for it.

        Args:
            context: Airflow's task context. Unused.

        Returns:
            The manifest's path and the metrics, such as `fit_id`, `rows` and `nmse`. After a delete, a compaction or a
            dry run, the counts of rows and shards, and as `not_found` the number of ids that no row had.

        Raises:
            AirflowFailException: Bad options, bad data or a failed gate. Airflow does not retry these.
            FeatpackError: Any other failure.
        """
        named = {"input": self.input, "output": self.output_dir, "fit": self.fit, "run_name": self.run_name}
        options = {**(self.options or {}), **{key: value for key, value in named.items() if value is not None}}
        self._job = ChildJob(self.command, [self.config] if isinstance(self.config, str) else self.config, options)
        try:
            return self._job.run(lambda line: self.log.info("%s", line), {**os.environ, **(self.env or {})})
        except (ConfigError, DataError, GateError) as error:
            raise AirflowFailException(str(error)) from None

    def on_kill(self) -> None:
        """Cancel the running job."""
        if self._job:
            self._job.cancel()
