"""The last step of a job: account for every row, write the metadata, and replace the manifest."""

import json
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa

from ..quantization.classes import ClassSums
from ..quantization.errors import DataError, FeatpackError, GateError, listing
from ..quantization.plain import from_bytes, to_bytes
from ..quantization.scheme import get_scheme, scheme_names
from ..quantization.statistics import Statistics
from ..quantization.summary import Summary
from . import files
from .errors import ManifestError
from .fit import Fit
from .manifest import MANIFEST, Manifest, Run, Table, encode_schema
from .output import Output
from .packing import ShardColumns
from .plan import Fitted, Plan, Receipt, TablePlan
from .publish import publish, published_name, table_prefix, withdrawn
from .quality import assess, failed_gates
from .shards import shard_format


def check_bad_share(table: TablePlan, rejected: int, read: int, example: str) -> None:
    if rejected > table.max_bad_share * read:
        raise DataError(
            f"{rejected:,} of {read:,} rows are bad, over the {table.max_bad_share:g} that --max-bad-share allows. "
            f"The first: {example}"
        )


def commit(plan: Plan, receipts: Sequence[Receipt], parts: Mapping[int, Mapping[str, Summary]]) -> Manifest:
    """`parts` holds each table's merged summaries from pass 2. Running this twice is harmless."""
    path = f"{plan.output}/{MANIFEST}"
    current = files.read_if_present(path)
    if ((current and files.checksum(current)) or None) == plan.base:
        manifest = _Commit(plan, current).manifest(receipts, parts)
        if not files.filesystem(path).swap(path, current, manifest.to_bytes()):
            current = files.read_if_present(path)
        else:
            current = manifest.to_bytes()
    committed = _parse(current, path)
    if committed is None or committed.job != plan.job:
        raise FeatpackError(f"another job changed {plan.output} while this one ran, so this one published nothing.")
    publish(plan.output, committed)
    for receipt in receipts:
        for scratch in filter(None, (receipt.summaries, receipt.rejects)):
            plan.folder.delete(scratch)
    return committed


def _parse(content: bytes | None, path: str) -> Manifest | None:
    try:
        return None if content is None else Manifest.parse(content, path)
    except ManifestError:  # --overwrite may replace a damaged manifest.
        return None


class _Commit:
    def __init__(self, plan: Plan, current: bytes | None) -> None:
        self._plan, self._folder = plan, plan.folder
        self._before = _parse(current, MANIFEST)
        self._base = Output(plan.output) if plan.append and self._before else None
        self._checksums = dict(self._base.manifest.checksums) if self._base else {}

    def manifest(self, receipts: Sequence[Receipt], parts: Mapping[int, Mapping[str, Summary]]) -> Manifest:
        plan, tables = self._plan, dict(self._base.manifest.tables) if self._base else {}
        by_unit = {receipt.unit: receipt for receipt in receipts}
        if plan.pack and (sorted(by_unit) != list(range(len(plan.units))) or len(by_unit) != len(receipts)):
            raise FeatpackError(f"the runner gave {len(receipts)} results for {len(plan.units)} units of work.")
        for index, table in enumerate(plan.tables):
            own = [by_unit[unit] for unit in sorted(by_unit) if plan.units[unit].table == index]
            tables[table.name] = self._table(index, own, parts.get(index, {}), tables.get(table.name))
        listed = {path for table in tables.values() for path in table.metadata_paths()}
        manifest = Manifest(
            featpack_version=version("featpack"),
            job=plan.job,
            request=plan.request,
            rows=sum(table.rows for table in tables.values()),
            config=plan.config,
            tables=tables,
            checksums={p: self._checksums.get(p) or files.file_checksum(self._folder.path(p)) for p in sorted(listed)},
        )
        manifest.withdrawn = withdrawn(plan.output, self._before, manifest)
        return manifest

    def _write(self, path: str, content: bytes) -> str:
        self._folder.write(path, content)
        self._checksums[path] = files.checksum(content)
        return path

    def _table(self, index: int, receipts: list[Receipt], parts: Mapping[str, Summary], old: Table | None) -> Table:
        table, fitted = self._plan.tables[index], self._folder.read_fitted(index)
        assert fitted is not None
        fit, meta = self._folder.read_fit(fitted.fit), self._folder.attempt(index, "meta")
        first = (
            Statistics.from_plain(from_bytes(files.read_bytes(self._folder.path(fitted.summaries))))
            if fitted.summaries
            else None
        )
        statistics = Statistics({**(first.parts if first else {}), **parts})
        columns, rejects = ShardColumns(table.spec, fit, table.format), self._join_rejects(receipts, meta)
        if self._plan.pack:
            self._account(table, fitted, receipts, rejects)
        quality = self._assess(table, fit, statistics, receipts, rejects)
        summaries = self._write(f"{meta}/summaries.npz", to_bytes(statistics.to_plain()))
        quality_path = self._write(f"{meta}/quality.json", json.dumps(quality, indent=1).encode())
        runs = list(old.runs) if old else []
        if self._plan.pack:
            run = self._run(table, receipts, rejects, summaries, quality_path)
            names = [earlier.name for earlier in runs]
            if run.name in names:
                runs[names.index(run.name)] = run
            else:
                runs.append(run)
            if len(runs) > 1:
                assert old and self._base
                others = [r.summaries for r in runs if r is not run] if run.name in names else [old.summaries]
                for path in others:
                    statistics = statistics.merge(self._base.summaries(path))
                quality = assess(table.spec, fit, statistics, table.baseline)
                summaries = self._write(f"{meta}/all-summaries.npz", to_bytes(statistics.to_plain()))
                quality_path = self._write(f"{meta}/all-quality.json", json.dumps(quality, indent=1).encode())
        from .tfmd import schema_pbtxt, statistics_pb

        classes = statistics.classes
        entry = Table(
            fit_id=fit.fit_id,
            rows=sum(run.rows for run in runs),
            bytes_per_row=fit.codec.bytes_per_row,
            format=table.format,
            packed_column=columns.packed_column,
            id=table.spec.id,
            label=table.spec.label,
            edges=table.spec.edges,
            arrow_schema=encode_schema(columns.schema),
            fit=fitted.fit,
            summaries=summaries,
            quality=quality_path,
            schema_pbtxt=self._write(f"{meta}/schema.pbtxt", schema_pbtxt(table.spec, statistics)),
            statistics_pb=self._write(f"{meta}/statistics.pb", statistics_pb(table.spec, statistics, quality)),
            class_means=self._write(f"{meta}/class_means.arrow", _class_file(classes))
            if classes and classes.labels
            else None,
            runs=runs,
        )
        entry.companions = self._companions(table.name, fit, entry, columns.for_gigl)
        return entry

    def _account(self, table: TablePlan, fitted: Fitted, receipts: list[Receipt], rejects: str | None) -> None:
        """Rows planned = rows counted in pass 1 = rows read in pass 2 = rows written + rows rejected."""
        for receipt in receipts:
            pieces = list(self._plan.pieces(receipt.unit))
            counts = {"read in pass 2": receipt.read, "written or rejected": receipt.shard.rows + receipt.rejected}
            if fitted.counted:
                counts["counted in pass 1"] = fitted.counted.get(receipt.unit, 0)
            if all(piece.rows is not None for piece in pieces):
                counts["listed by the files"] = sum(piece.rows or 0 for piece in pieces)
            if len(set(counts.values())) > 1:
                found = ", ".join(f"{count:,} {what}" for what, count in counts.items())
                raise DataError(f"the rows of {listing({piece.file.path for piece in pieces})} do not add up: {found}.")
        read = sum(receipt.read for receipt in receipts)
        if not read:
            raise DataError(f"the input has no rows: {listing(file.path for file in table.files)}.")
        if rejects:
            with files.filesystem(self._plan.output).open(self._folder.path(rejects)) as file:
                example = json.JSONDecoder().raw_decode(file.read(2**27).decode(errors="replace"))[0]
            place = f"{example['place']}, column {example['column']!r}: {example['reason']}"
            rejected = sum(receipt.rejected for receipt in receipts)
            check_bad_share(table, rejected, read, f"{place} All are in {self._folder.path(rejects)}.")

    def _join_rejects(self, receipts: list[Receipt], meta: str) -> str | None:
        sources, system = [r.rejects for r in receipts if r.rejects], files.filesystem(self._plan.output)
        if not sources:
            return None
        with system.create(self._folder.path(f"{meta}/rejects.jsonl")) as sink:
            for source in sources:
                with system.open(self._folder.path(source)) as file:
                    shutil.copyfileobj(file, sink)
        return f"{meta}/rejects.jsonl"

    def _assess(
        self, table: TablePlan, fit: Fit, statistics: Statistics, receipts: list[Receipt], rejects: str | None
    ) -> dict[str, Any]:
        quality = assess(table.spec, fit, statistics, table.baseline)
        notes = [("input", note) for note in table.notes]
        if rejects:
            rejected = sum(receipt.rejected for receipt in receipts)
            notes.append(("rejected", f"{rejected:,} bad rows were skipped. They are in {self._folder.path(rejects)}."))
        passed = sum(receipt.passed_bytes for receipt in receipts)
        packed = sum(receipt.shard.rows for receipt in receipts) * fit.codec.bytes_per_row
        if passed > packed > 0 and not fit.sparse:
            text = f"The columns passed through ({listing(table.spec.passed)}) outweigh the packed features"
            notes.append(("passed", f"{text}, {passed / packed:.1f} to 1. Leave out what you do not need with --drop."))
        quality["warnings"] += [{"kind": kind, "features": [], "message": message} for kind, message in notes]
        if failed := failed_gates(quality, table.max_clipped, table.max_error):
            where = f" in the table {table.name}" if len(self._plan.tables) > 1 else ""
            raise GateError("\n".join([f"a quality gate failed{where}, so nothing was published.", *failed]))
        return quality

    def _run(self, table: TablePlan, receipts: list[Receipt], rejects: str | None, summaries: str, quality: str) -> Run:
        shards, kind = [receipt.shard.model_copy() for receipt in receipts], shard_format(table.format)
        for index, shard in enumerate(shards if kind.published else ()):
            shard.staged = shard.path
            shard.path = published_name(table.name, self._plan.job, index, len(shards), kind.suffix)
        return Run(
            name=self._plan.run_name,
            request=self._plan.request,
            rows=sum(shard.rows for shard in shards),
            rejected=sum(receipt.rejected for receipt in receipts),
            rejects=[rejects] if rejects else [],
            plan=self._folder.plan,
            summaries=summaries,
            quality=quality,
            shards=shards,
        )

    def _companions(self, name: str, fit: Fit, entry: Table, for_gigl: bool) -> dict[str, str]:
        prefix, texts = table_prefix(name), {}
        if fit.codec.scheme in scheme_names():  # A fit may come from a user's scheme that is not installed here.
            texts = get_scheme(fit.codec.scheme).companions(fit.codec, entry.edges is not None)
        if for_gigl:
            from .gigl_output import companions

            texts |= companions(fit, entry, self._folder.path(prefix).rstrip("/"))
        return {prefix + file: text for file, text in texts.items()}


def _class_file(classes: ClassSums) -> bytes:
    unsigned = isinstance(classes.labels[-1], int) and classes.labels[-1] >= 2**63
    width = classes.sums.shape[1]
    means = pa.LargeListArray.from_arrays(np.arange(len(classes.labels) + 1) * width, classes.means.reshape(-1))
    table = pa.table(
        {"label": pa.array(classes.labels, pa.uint64() if unsigned else None), "rows": classes.rows, "means": means}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
