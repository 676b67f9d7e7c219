"""A seeded random life of an output, beside a plain dict of what it should hold."""

import random
from pathlib import Path

import pyarrow.parquet as pq

from featpack.reader import PackedDataset
from featpack.storage import Output, RowStore, load_fit
from support.editing import assert_whole, rows_with
from support.operations import featpack


class LivingTable:
    """`runs` has each run's rows, as a dict from id to packed row. A run that has none keeps its place."""

    def __init__(self, folder, seed, format):
        self.folder, self.output, self.random = Path(folder), Path(folder) / "out", random.Random(seed)
        self.files = self.ids = 0
        ids = self.fresh_ids(30)
        featpack(*self.job(path := self.file(ids), "r0", "--id", "id", "--label", "label", "--format", format))
        self.fit, self.jobs = load_fit(self.output), []
        self.runs = {"r0": self.packed(path)}

    def fresh_ids(self, count):
        self.ids += count
        ids = list(range(self.ids - count, self.ids))
        return ids if self.random.random() < 0.5 else self.random.sample(ids, count)

    def some_ids(self, most):
        held = [key for rows in self.runs.values() for key in rows]
        return self.random.sample(held, self.random.randint(1, min(most, len(held) - 1))) if len(held) > 1 else []

    def file(self, ids):
        self.files += 1
        pq.write_table(rows_with(ids, self.files), path := self.folder / f"{self.files}.parquet")
        return path

    def packed(self, path):
        table = pq.read_table(path)
        return dict(zip(table["id"].to_pylist(), map(bytes, self.fit.encode(table)), strict=True))

    def job(self, path, name, *flags):
        shards = self.random.randint(1, 3)
        return [
            "run",
            "--input",
            path,
            "--output",
            self.output,
            "--run-name",
            name,
            "--num-shards",
            shards,
            "--workers",
            1,
            *flags,
        ]

    def choose(self):
        """A command's words, and a function from the runs before it to those after."""
        steps = [
            self.append,
            self.upsert,
            self.upsert,
            self.delete,
            self.delete,
            self.drop,
            self.backfill,
            self.compact,
        ]
        return self.random.choice([*steps, self.rerun, self.clean])()

    def append(self):
        name, path = f"r{self.files}", self.file(self.fresh_ids(self.random.randint(1, 20)))
        return self.job(path, name, "--append"), lambda runs: runs | {name: self.packed(path)}

    def upsert(self):
        name, path = f"r{self.files}", self.file(self.some_ids(12) + self.fresh_ids(self.random.randint(1, 3)))
        new = self.packed(path)
        return self.job(path, name, "--upsert"), lambda runs: _without(runs, new) | {name: new}

    def backfill(self):
        """New values for some of a run's ids, for fresh ones, and for others, of which later runs keep theirs."""
        name = self.random.choice(list(self.runs))
        ids = dict.fromkeys([*list(self.runs[name])[::2], *self.some_ids(5), *self.fresh_ids(2)])
        new = self.packed(path := self.file(list(ids)))

        def apply(runs):
            names = list(runs)
            earlier, later = (
                {key: runs[key] for key in part}
                for part in (names[: names.index(name)], names[names.index(name) + 1 :])
            )
            kept = {key: row for key, row in new.items() if not any(key in rows for rows in later.values())}
            return _without(earlier, new) | {name: kept} | later

        return self.job(path, name, "--upsert", "--restore-deleted"), apply

    def delete(self):
        ids = [*self.some_ids(8), -1]
        self.files += 1
        (path := self.folder / f"{self.files}.txt").write_text("".join(f"{key}\n" for key in ids))
        return ["delete", self.output, "--ids", path, "--workers", 1], lambda runs: _without(runs, ids)

    def drop(self):
        if len(live := [name for name, rows in self.runs.items() if rows]) < 3:
            return self.append()
        name = self.random.choice(live)
        return ["delete", self.output, "--run", name, "--workers", 1], lambda runs: runs | {name: {}}

    def compact(self):
        flags = self.random.choice([[], [], [], *(["--format", name] for name in ("arrow", "parquet", "tfrecord"))])
        return [
            "compact",
            self.output,
            "--shard-size",
            self.random.choice([600, 2000, 10**6]),
            "--workers",
            1,
            *flags,
        ], dict

    def rerun(self):
        """The latest job of a run, which has done its work."""
        return (self.random.choice(self.jobs), dict) if self.jobs else self.clean()

    def clean(self):
        return ["clean", self.output], dict

    def committed(self, words, apply):
        self.runs = apply(self.runs)
        if words[0] == "run" and words not in self.jobs:
            name = words[words.index("--run-name") + 1]
            self.jobs = [
                *(job for job in self.jobs if name not in job),
                [word for word in words if word != "--restore-deleted"],
            ]

    def held(self):
        store = RowStore(self.output)
        rows = list(zip(store.take(["id"])["id"].to_pylist(), map(bytes, store.packed(slice(None))), strict=True))
        return {run.name: rows[span.start : span.stop] for run, span in store.table.entry.run_spans() if run.rows}

    def expected(self, runs=None):
        return {name: list(rows.items()) for name, rows in (self.runs if runs is None else runs).items() if rows}

    def check(self):
        held = self.held()
        assert list(held.items()) == list(self.expected().items())
        ids, name = [key for rows in held.values() for key, _ in rows], self.random.choice(list(held))
        assert RowStore(self.output).rows_of(ids).tolist() == list(range(len(ids)))
        (batch,) = PackedDataset(self.output, shuffle=False, batch_size=10**4, runs=[name])
        assert batch["id"].tolist() == list(self.runs[name])
        table = Output(self.output).table()
        assert table.statistics().rows == table.quality()["rows"] == len(ids) + table.entry.removed_rows
        assert_whole(self.output)


def _without(runs, ids):
    return {name: {key: row for key, row in rows.items() if key not in ids} for name, rows in runs.items()}
