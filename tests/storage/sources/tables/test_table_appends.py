"""What an append finds new in a table. These go through the source alone, which is far quicker than a job."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.types import DoubleType

from featpack.quantization import ConfigError, DataError
from featpack.storage.sources import InputOptions, Roles, load_source, open_source
from support.tables import FORMATS, Delta, Iceberg, Lance, day

pytestmark = pytest.mark.slow


class Packed:
    """The runs of an output, and the ids that each has."""

    def __init__(self, path):
        self.path, self.runs, self.ids = str(path), {}, {}

    def append(self, name=None, roles=None, **options):
        """Returns the new ids, sorted."""
        name, options = name or f"run{len(self.runs)}", InputOptions(**options)
        others = {key: run for key, run in self.runs.items() if key != name}
        source = open_source([self.path], options).without_packed(others, options, roles or Roles())
        if not source.fragments:
            return []
        survey = source.survey(Roles())
        source.check_duplicates(survey, others)
        self.runs[name] = run = load_source(source.kind, json.loads(json.dumps(source.to_plain())), options)
        batches = (batch for piece in survey.pieces for batch in run.read(piece, pa.schema({"id": pa.int64()}), 99))
        self.ids[name] = sorted(i for batch in batches for i in batch.data["id"].to_pylist())
        return self.ids[name]


def ids(*days):
    return [i for number in days for i in day(number)["id"].to_pylist()]


@pytest.fixture(params=FORMATS)
def table(request, tmp_path):
    return request.param(tmp_path / "t", day(1))


@pytest.fixture
def packed(table):
    return Packed(table.path)


def test_compactions_change_nothing_even_once_their_history_is_gone(table, packed):
    assert packed.append() == ids(1)
    table.append(day(2))
    assert packed.append() == ids(2)
    table.compact()
    assert packed.append() == []
    table.append(day(3))
    table.compact()
    table.append(day(4))
    assert packed.append() == ids(3, 4)
    table.expire()
    table.append(day(5))
    assert packed.append() == ids(5)


def test_rows_that_were_compacted_and_vacuumed_are_not_guessed_at(table, packed):
    packed.append()
    table.append(day(2))
    table.compact()
    table.expire()
    with pytest.raises(DataError, match=r"may only have been compacted.*--overwrite"):
        packed.append()


@pytest.mark.parametrize("how", ["rewrite", "positions", "after a compaction"])
def test_deleted_rows_are_reported_with_a_way_out_that_works(table, packed, how):
    packed.append("first")
    table.append(day(2))
    if how == "after a compaction":
        table.compact()
    else:
        packed.append("second")
    table.delete_positions([5]) if how == "positions" else table.delete("id = 105")
    with pytest.raises(DataError, match=rf"changed or deleted .* version {table.version}.*--run-name first\.$"):
        packed.append()
    packed.append("first")
    assert sorted(i for each in packed.ids.values() for i in each) == [i for i in ids(1, 2) if i != 105]


def test_changes_to_rows_that_are_not_packed_are_no_obstacle(table, packed):
    packed.append(where="day != 2")
    table.append(day(2))
    table.append(day(3))
    table.delete("id = 305")
    assert packed.append(where="day != 2") == [i for i in ids(3) if i != 305]
    table.delete("id = 205")
    assert packed.append(where="day != 2") == []


def test_each_filter_has_runs_of_its_own(table, packed):
    table.append(day(2))
    assert (packed.append("one", where="day = 1"), packed.append("two", where="day = 2")) == (ids(1), ids(2))
    table.delete("id = 105")
    assert packed.append("one", where="day = 1") == [i for i in ids(1) if i != 105]
    for where in (None, "day >= 2", "price > 0"):
        with pytest.raises(ConfigError, match=r"the run (one|two) read .* could be there twice"):
            packed.append(where=where)


def test_a_backfill_gives_the_run_its_own_rows_again(table, packed):
    versions = {}
    for number in (2, 3, 4):
        table.append(day(number))
        versions[number] = table.version
        packed.append(f"day{number}")
    table.compact()
    table.append(day(5))
    assert packed.append("day5") == ids(5)
    assert packed.append("day3", snapshot=versions[3]) == ids(3)
    assert packed.append("day2", snapshot=versions[2]) == ids(1, 2)
    assert packed.append("day3") == ids(3)
    assert packed.append(snapshot=versions[2]) == packed.append() == []


def test_an_older_version_is_not_packed_twice_under_other_file_names(table, packed):
    first = table.version
    table.append(day(2))
    table.compact()
    packed.append()
    with pytest.raises(DataError, match="may hold rows of the older version"):
        packed.append(snapshot=first)


def test_a_replaced_table_is_refused_and_another_one_is_not(table, packed, tmp_path):
    packed.append()
    packed.path = type(table)(tmp_path / "other", day(2)).path
    assert packed.append() == ids(2)
    shutil.rmtree(table.path)
    packed.path = type(table)(table.path, day(3)).path
    with pytest.raises(DataError, match=r"replaced by another table.*--overwrite"):
        packed.append()


@pytest.mark.parametrize("format", [Delta, Lance])
def test_a_moved_table_is_the_same_table(format, tmp_path):
    table = format(tmp_path / "t", day(1))
    packed = Packed(table.path)
    packed.append()
    table.append(day(2))
    table.compact()
    packed.path = str(Path(table.path).rename(tmp_path / "moved"))
    assert packed.append() == ids(2)


def test_a_shallow_clone_has_the_rows_of_its_original(tmp_path):
    table, clone = Delta(tmp_path / "t", day(1)), Delta(tmp_path / "clone", day(2))
    [added] = table.actions("add")
    clone.commit({"add": added | {"path": f"file://{table.path}/{added['path']}"}})
    assert Packed(clone.path).append(where="id > 0") == ids(1, 2)
    packed = Packed(table.path)
    packed.append()
    packed.path = clone.path
    with pytest.raises(DataError, match=r"would be there twice.*--allow-duplicates"):
        packed.append()


def test_a_rollback_is_a_deletion(tmp_path):
    table = Iceberg(tmp_path / "t", day(1))
    packed, first = Packed(table.path), table.version
    table.append(day(2))
    packed.append()
    table.table.manage_snapshots().rollback_to_snapshot(first).commit()
    with pytest.raises(DataError, match="changed or deleted"):
        packed.append()


def test_a_lance_column_may_be_added_but_not_updated(tmp_path):
    table = Lance(tmp_path / "t", day(1))
    packed = Packed(table.path)
    packed.append()
    table.append(day(2))
    table.open().add_columns({"twice": "price * 2"})
    assert packed.append() == ids(2)
    table.open().merge_insert("id").when_matched_update_all().execute(pa.table({"id": [105], "price": [9.0]}))
    with pytest.raises(DataError, match="changed or deleted"):
        packed.append()


def test_a_lance_column_of_nulls_that_is_filled_in_is_a_change(tmp_path):
    table = Lance(tmp_path / "t", day(1))
    table.open().add_columns(pa.field("score", pa.float64()))
    packed = Packed(table.path)
    packed.append()
    table.open().add_columns({"twice": "price * 2"})
    assert packed.append() == []
    table.update_in_place(pa.table({"id": [105], "score": [9.0]}))
    with pytest.raises(DataError, match="changed or deleted"):
        packed.append()


def test_lance_rows_that_pass_the_filter_once_a_column_is_rewritten_are_new(tmp_path):
    table = Lance(tmp_path / "t", day(1))
    table.append(day(2))
    table.open().add_columns({"ready": "day = 2"})
    packed = Packed(table.path)
    assert packed.append(where="ready") == ids(2)
    table.update_in_place(pa.table({"id": [105], "ready": [True]}))
    assert packed.append(where="ready") == [105]
    assert packed.append(where="ready") == []


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_that_was_replaced_by_another_of_its_name_is_a_change_if_it_is_used(format, tmp_path):
    mapped = {"configuration": {"delta.columnMapping.mode": "name"}} if format is Delta else {}
    table = format(tmp_path / "t", day(1), **mapped)
    packed, filtered = Packed(table.path), Packed(table.path)
    packed.append()
    filtered.append(where="price > 0 OR price IS NULL")
    if format is Lance:
        table.open().drop_columns(["price"])
        table.open().add_columns({"price": "cast(id AS double)"})
    elif format is Iceberg:
        table.table.update_schema().delete_column("price").commit()
        table.table.update_schema().add_column("price", DoubleType()).commit()
    else:
        other = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
        table.change_schema(lambda fields: fields[3].update(metadata=other))
    assert packed.append(roles=Roles(features=("emb",))) == []
    message = r"the column 'price' .* has been replaced .* --overwrite"
    for roles in (Roles(features=("price",)), Roles(stored=pa.schema({"price": pa.float64()}))):
        with pytest.raises(DataError, match=message):
            packed.append(roles=roles)
    with pytest.raises(DataError, match=message):
        filtered.append(where="price > 0 OR price IS NULL")


def test_the_way_out_names_the_filter_and_is_not_a_run_without_rows(table, packed):
    table.append(day(2))
    packed.append("first", where="id < 200")
    table.delete("id = 105")
    with pytest.raises(DataError, match=r"--append --where 'id < 200' --run-name first\.$"):
        packed.append(where="id < 200")
    table.delete("id < 200")
    packed = Packed(table.path)
    packed.append("second")
    table.append(day(3))
    packed.append("third")
    table.delete("day = 2")
    with pytest.raises(DataError, match=r"--overwrite in place of --append\.$"):
        packed.append()


@pytest.mark.parametrize("puffin", [False, True])
def test_iceberg_deletes_in_a_new_file_leave_the_packed_ones_alone(tmp_path, puffin):
    table = Iceberg(tmp_path / "t", day(1))
    packed = Packed(table.path)
    packed.append()
    table.append(day(2))
    table.delete_positions([5], puffin, file=1)
    assert packed.append() == [i for i in ids(2) if i != 205]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_commits_and_reruns_packs_each_row_once(table, packed, seed):
    choose, days, files = random.Random(seed), [1], 1
    where = {"where": "country = 'jp'"} if seed % 2 else {}
    for _ in range(8):
        days.append(len(days) + 1)
        table.append(day(days[-1]))
        if (files := files + 1) > 1 and choose.random() < 0.5:
            table.compact()
            files = 1
        if choose.random() < 0.6:
            packed.append(choose.choice([None, None, *packed.runs]), **where)
    packed.append(**where)
    assert sorted(i for each in packed.ids.values() for i in each) == sorted(table.rows(**where)["id"].to_pylist())
