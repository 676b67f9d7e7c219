"""Delta, Iceberg and Lance tables that their own libraries write, behind one interface.

deltalake and pyiceberg can read deletion vectors and delete files, but not write them. Those are written here from the
formats' specifications, and `rows()` has the library read them back.
"""

import json
import os
import struct
import time
import uuid
import zlib
from datetime import timedelta
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from support.data import normal


def day(number, rows=60):
    """Rows with the ids from `100 * number`."""
    x = normal(rows, 5, seed=number)
    return pa.table(
        {
            "id": 100 * number + np.arange(rows),
            "day": pa.array([number] * rows, pa.int32()),
            "country": [["jp", "de", None][row % 3] for row in range(rows)],
            "price": x[:, 0].astype(np.float64),
            "emb": pa.array(x[:, 1:].tolist(), pa.list_(pa.float32())),
        }
    )


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def _s3_settings():
    """For writers, inside `stores.pointing_at`."""
    names = {"endpoint": "AWS_ENDPOINT_URL", "region": "AWS_DEFAULT_REGION"}
    names |= {"access_key_id": "AWS_ACCESS_KEY_ID", "secret_access_key": "AWS_SECRET_ACCESS_KEY"}
    return {key: os.environ[name] for key, name in names.items()}


def _storage_options(path):
    return {"allow_http": "true"} | {f"aws_{k}": v for k, v in _s3_settings().items()} if "://" in path else None


class Delta:
    kind = "delta"

    def __init__(self, path, rows, partition=None, **options):
        self.path = str(path)
        self._options = _storage_options(self.path)
        write_deltalake(self.path, rows, partition_by=partition, storage_options=self._options, **options)

    def open(self, version=None):
        return DeltaTable(self.path, version, self._options)

    @property
    def version(self):
        return self.open().version()

    def rows(self, where=None, version=None):
        return pa.table(self.open(version).scan(predicate=where))

    def append(self, rows, **options):
        write_deltalake(self.path, rows, mode="append", storage_options=self._options, **options)

    def delete(self, where):
        self.open().delete(where)

    def compact(self):
        assert self.open().optimize.compact()["numFilesRemoved"]

    def vacuum(self):
        assert self.open().vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)

    def expire(self):
        """Keep only the latest version."""
        self.vacuum()
        self.open().create_checkpoint()
        for commit in sorted(Path(self.path, "_delta_log").glob("*.json"))[:-1]:
            commit.unlink()

    def actions(self, name):
        commits = sorted(Path(self.path, "_delta_log").glob("*.json"))
        lines = [json.loads(line) for commit in commits for line in commit.read_text().splitlines()]
        return [line[name] for line in lines if name in line]

    def commit(self, *actions):
        lines = [{"commitInfo": {"timestamp": int(time.time() * 1000), "operation": "TEST"}}, *actions]
        Path(self.path, f"_delta_log/{self.version + 1:020}.json").write_text("\n".join(map(json.dumps, lines)))

    def change_schema(self, change):
        """`change` edits the list of fields."""
        metadata = self.actions("metaData")[-1]
        schema = json.loads(metadata["schemaString"])
        change(schema["fields"])
        self.commit({"metaData": metadata | {"schemaString": json.dumps(schema)}})

    def delete_positions(self, positions):
        """Give the first file a deletion vector. Returns the path of that."""
        added, name = self.actions("add")[0], uuid.uuid4()
        content = struct.pack("<I", 1681511377) + BitMap64(positions).serialize()
        path = Path(self.path, f"deletion_vector_{name}.bin")
        path.write_bytes(b"\1" + struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content)))
        vector = {"storageType": "u", "pathOrInlineDv": _z85(name.bytes), "offset": 1}
        vector |= {"sizeInBytes": len(content), "cardinality": len(positions)}
        features = sorted({"deletionVectors", *(self.open().protocol().reader_features or ())})
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        self.commit(
            {"protocol": protocol | {"readerFeatures": features, "writerFeatures": features}},
            {"remove": {"path": added["path"], "dataChange": True, "deletionTimestamp": int(time.time() * 1000)}},
            {"add": added | {"deletionVector": vector}},
        )
        return path


def _z85(content):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(content) // 4}I", content)
    return "".join(digits[word // 85**place % 85] for word in words for place in (4, 3, 2, 1, 0))


class _DeleteManifestWriter(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class Iceberg:
    kind = "iceberg"

    def __init__(self, path, rows, partition=None, catalog_folder=None, **properties):
        self.path = str(path)
        self.uri = f"sqlite:///{catalog_folder or Path(path).parent}/{uuid.uuid4().hex}.db"
        store = {f"s3.{key.replace('_', '-')}": v for key, v in _s3_settings().items()} if "://" in self.path else {}
        self.catalog = SqlCatalog("lake", uri=self.uri, **store)
        self.catalog.create_namespace("ml")
        location = self.path if store else f"file://{path}"
        self.table = self.catalog.create_table("ml.features", rows.schema, location, properties=properties)
        with self.table.update_spec() as spec:
            for name in partition or ():
                spec.add_identity(name)
        if len(rows):
            self.append(rows)

    def in_catalog(self, monkeypatch):
        """Configure the catalog as a user would. Returns the table's URL."""
        monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", self.uri)
        return "iceberg://lake/ml.features"

    @property
    def version(self):
        return self.table.current_snapshot().snapshot_id

    def rows(self, where=None, version=None):
        return self.table.scan(where or "true", snapshot_id=version).to_arrow()

    def append(self, rows):
        self.table.append(rows)

    def delete(self, where):
        self.table.delete(where)

    def data_files(self):
        return [task.file for task in self.table.scan().plan_files()][::-1]

    def compact(self):
        """pyiceberg has no compaction, so this commits what Spark's `rewrite_data_files` does."""
        written = list(_dataframe_to_data_files(self.table.metadata, self.rows(), self.table.io))
        self.commit(Operation.REPLACE, written, manifest.ManifestWriterV2, keep=False)

    def vacuum(self):
        current = {file.file_path for file in self.data_files()}
        for path in Path(self.path, "data").rglob("*.parquet"):
            if f"file://{path}" not in current:
                path.unlink()

    def expire(self):
        self.vacuum()
        old = [snapshot.snapshot_id for snapshot in self.table.snapshots()[:-1]]
        self.table.maintenance.expire_snapshots().by_ids(old).commit()

    def commit(self, operation, files, writer_class, keep=True):
        table, io, parent = self.table, self.table.io, self.table.current_snapshot()
        number, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
        own, listing = (f"{table.location()}/metadata/{number}-{name}.avro" for name in ("m0", "list"))
        with writer_class(table.spec(), table.schema(), io.new_output(own), number, "null") as writer:
            for file in files:
                writer.add(manifest.ManifestEntry.from_args(status=1, snapshot_id=number, data_file=file))
        with manifest.write_manifest_list(2, io.new_output(listing), number, self.version, sequence, "null") as lister:
            lister.add_manifests([writer.to_manifest_file(), *(parent.manifests(io) if keep else ())])
        snapshot = Snapshot(
            snapshot_id=number,
            parent_snapshot_id=self.version,
            sequence_number=sequence,
            manifest_list=listing,
            summary=Summary(operation),
            schema_id=table.schema().schema_id,
        )
        head = SetSnapshotRefUpdate(ref_name="main", type=SnapshotRefType.BRANCH, snapshot_id=number)
        table._do_commit((AddSnapshotUpdate(snapshot=snapshot), head), ())

    def add_file(self, path, content, format="PARQUET", rows=1, partition=None):
        file = manifest.DataFile.from_args(
            content=content,
            file_path=f"file://{path}",
            file_format=manifest.FileFormat(format),
            partition=partition or Record(),
            record_count=rows,
            file_size_in_bytes=path.stat().st_size,
        )
        is_data = content == manifest.DataFileContent.DATA
        writer = manifest.ManifestWriterV2 if is_data else _DeleteManifestWriter
        self.commit(Operation.APPEND if is_data else Operation.DELETE, [file], writer)
        return path

    def delete_positions(self, positions, puffin=False, file=0):
        """Delete rows of a file with a delete file, or a deletion vector. Returns the path of that."""
        target, path = self.data_files()[file], Path(self.path, f"data/deletes-{uuid.uuid4()}")
        if puffin:
            path.write_bytes(_puffin(target.file_path, positions))
        else:
            pq.write_table(pa.table({"file_path": [target.file_path] * len(positions), "pos": positions}), path)
        content = manifest.DataFileContent.POSITION_DELETES
        return self.add_file(path, content, "PUFFIN" if puffin else "PARQUET", len(positions), target.partition)


def _puffin(data_file, positions):
    content = b"\xd1\xd3\x39\x64" + BitMap64(positions).serialize()
    blob = struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))
    entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
    properties = {"referenced-data-file": data_file, "cardinality": str(len(positions))}
    footer = json.dumps({"blobs": [entry | {"length": len(blob), "properties": properties}]}).encode()
    return b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"


class Lance:
    kind = "lance"

    def __init__(self, path, rows, partition=None, **options):
        self.path = str(path)
        self._options = _storage_options(self.path)
        lance.write_dataset(rows, self.path, storage_options=self._options, **options)

    def open(self, version=None):
        return lance.dataset(self.path, version, storage_options=self._options)

    @property
    def version(self):
        return self.open().version

    def rows(self, where=None, version=None):
        return self.open(version).to_table(filter=where)

    def append(self, rows):
        lance.write_dataset(rows, self.path, mode="append", storage_options=self._options)

    def delete(self, where):
        self.open().delete(where)

    def delete_positions(self, positions):
        ids = self.open().get_fragments()[0].take(list(positions), ["id"])["id"].to_pylist()
        self.delete(f"id IN ({', '.join(map(str, ids))})")

    def update_in_place(self, rows):
        """Rewrite some columns of the first fragment, joined by id. Its other data files stay."""
        dataset = self.open()
        fragment, fields = dataset.get_fragments()[0].update_columns(rows, left_on="id")
        update = lance.LanceOperation.Update(updated_fragments=[fragment], fields_modified=fields)
        lance.LanceDataset.commit(self.path, update, read_version=dataset.version)

    def compact(self):
        assert self.open().optimize.compact_files().fragments_removed

    def vacuum(self):
        assert self.open().cleanup_old_versions(timedelta(0), delete_unverified=True).old_versions

    expire = vacuum


FORMATS = [Delta, Iceberg, Lance]
