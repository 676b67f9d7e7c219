"""What cannot be read is refused by name, before anything is written."""

import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent

from featpack.storage.errors import AccessDeniedError, StoreUnavailableError
from featpack.storage.sources.tables.libraries import library_errors
from support.inputs import read
from support.jobs import command
from support.tables import FORMATS, Delta, Iceberg, Lance, day

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FORMATS)
def table(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("lake") / "t", day(1))


@pytest.fixture
def refusal(capsys, tmp_path):
    def run(status, path, *flags):
        outcome = command(capsys, "run", "--input", path, "--output", tmp_path / "out", *flags)
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err and ".rs:" not in outcome.err
        assert not (tmp_path / "out").exists()
        return outcome.err

    return run


@pytest.mark.parametrize("snapshot", ["77", "-1", "9" * 19, "2001-01-01"])
def test_an_absent_snapshot(table, refusal, snapshot):
    message = refusal(2, table.path, f"--snapshot={snapshot}")
    assert "has no such version" in message and f"Its latest is {table.version}" in message


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("nope > 1", "nope"),
        ("id > 1 price < 0", "is not a filter"),
        ("id > 1; DROP TABLE t", "is not a filter"),
        ("id > 1) OR (id < 1", "parentheses"),
        ("price < random()", "random would pick other rows"),
    ],
)
def test_a_bad_filter(table, refusal, where, words):
    assert words in refusal(2, table.path, "--where", where)


def test_options_that_do_not_fit_a_table(table, refusal, tmp_path, capsys):
    assert "no rows that pass --where country = 'fr'" in refusal(3, table.path, "--where", "country = 'fr'")
    assert "--snapshot nightly" in refusal(2, table.path, "--snapshot", "nightly")
    assert "Use --id COLUMN" in refusal(2, table.path, "--id-file", "ids.txt")
    assert "as the only --input" in refusal(2, table.path, "--input", table.path + "/")
    assert "as the only --input" in refusal(2, Path(table.path).parent)
    inside = command(capsys, "run", "--input", table.path, "--output", f"{table.path}/packed")
    assert inside.status == 2 and "clean-up would delete it" in inside.err


def test_a_missing_extra(table, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, {"delta": "deltalake", "iceberg": "pyiceberg", "lance": "lance"}[table.kind], None)
    assert f"pip install 'featpack[{table.kind}]'" in refusal(2, table.path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_vacuumed_version(format, refusal, tmp_path):
    table = format(tmp_path / "t", day(1))
    first = table.version
    table.append(day(2))
    table.compact()
    table.vacuum()
    status, words = (2, "keeps it no longer") if table.kind == "lance" else (3, "A vacuum or clean-up")
    assert words in refusal(status, table.path, "--snapshot", first)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("damage", ["absent", "cut"])
@pytest.mark.parametrize("target", ["data", "deletions"])
def test_a_lost_or_damaged_file(format, damage, target, refusal, tmp_path):
    table = format(tmp_path / "t", day(1))
    table.append(day(2))
    [data, *_] = sorted(
        [*tmp_path.rglob("*.parquet"), *tmp_path.rglob("*.lance")], key=lambda path: path.stat().st_mtime
    )
    deletions = table.delete_positions([1, 2]) or next(tmp_path.rglob("_deletions/*"))
    path = data if target == "data" else deletions
    path.unlink() if damage == "absent" else path.write_bytes(path.read_bytes()[:20])
    assert table.path in refusal(3, table.path)


def test_a_delta_feature_that_cannot_be_read(refusal, tmp_path):
    for feature in ("typeWidening", "somethingNew"):
        table = Delta(tmp_path / feature.lower(), day(1))
        features = {"readerFeatures": [feature], "writerFeatures": [feature]}
        table.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
        assert feature in refusal(3, table.path)


@pytest.mark.parametrize(
    ("content", "format", "words"),
    [
        (DataFileContent.EQUALITY_DELETES, "PARQUET", "has equality deletes"),
        (DataFileContent.DATA, "AVRO", "has AVRO files"),
        (DataFileContent.DATA, "PARQUET", "it has no field ids"),
    ],
)
def test_an_iceberg_file_that_cannot_be_read(refusal, tmp_path, content, format, words):
    table = Iceberg(tmp_path / "t", day(1))
    pq.write_table(day(1), tmp_path / "odd")
    table.add_file(tmp_path / "odd", content, format)
    message = refusal(3, table.path)
    assert words in message and f"{tmp_path}/odd" in message


def test_an_iceberg_folder_whose_current_table_is_in_doubt(refusal, tmp_path):
    old = Iceberg(tmp_path / "t", day(1))
    old.append(day(2))
    Iceberg(tmp_path / "t", day(3))
    assert "several Iceberg tables" in refusal(3, old.path)
    shutil.copy(old.table.metadata_location.removeprefix("file://"), tmp_path / "t/metadata/00002-rival.metadata.json")
    assert "several latest versions" in refusal(3, old.path)


def test_a_missing_catalog_or_table(refusal, tmp_path, monkeypatch):
    assert "there is no catalog 'lake'" in refusal(2, "iceberg://lake/ml.features")
    url = Iceberg(tmp_path / "t", day(1)[:0]).in_catalog(monkeypatch)
    assert "has no table ml.other" in refusal(2, "iceberg://lake/ml.other")
    assert "iceberg://CATALOG/NAMESPACE.TABLE" in refusal(2, "iceberg://lake/features")
    assert "has no rows" in refusal(3, url)
    assert "no files there" in refusal(2, tmp_path / "t/metadata/9.metadata.json")


@pytest.mark.parametrize("url", ["s3://key:hun/ter2@bucket/t", "iceberg://lake/ml.t?token=hunter2"])
def test_a_url_with_a_secret_is_refused_and_not_shown(refusal, url):
    message = refusal(2, url)
    assert "password, key or token" in message and "ter2" not in message


@pytest.mark.parametrize(
    ("text", "kind"),
    [("403 Forbidden", AccessDeniedError), ("503 Service Unavailable", StoreUnavailableError)],
)
def test_a_library_error_keeps_its_kind_and_loses_its_secrets(monkeypatch, text, kind):
    monkeypatch.setenv("SOME_TOKEN", "hunter1")
    with pytest.raises(kind) as raised, library_errors("it failed", settings=[("s3.secret-access-key", "hunter2")]):
        raise OSError(f"{text}: hunter1 hunter2 postgresql://me:hunter3@db/x https://s/y?X-Amz-Signature=hunter4")
    assert "hunter" not in str(raised.value) and "@db/x" in str(raised.value)


def test_a_folder_that_is_both_a_delta_and_an_iceberg_table(refusal, tmp_path):
    stale = Iceberg(tmp_path / "t", day(1))
    Delta(stale.path, day(2))
    assert f"Name the one that is written to: {stale.path}/_delta_log" in refusal(2, stale.path)
    for path, number in ((f"{stale.path}/_delta_log/", 2), (stale.table.metadata_location, 1)):
        assert read(path).columns["id"] == day(number)["id"].to_pylist()


def test_a_filter_on_a_lance_table_in_the_legacy_format(refusal, tmp_path):
    table = Lance(tmp_path / "t", day(1), data_storage_version="legacy")
    assert "legacy file format" in refusal(2, table.path, "--where", "id > 130")
    assert len(read(table.path).table) == 60
