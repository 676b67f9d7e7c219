"""Categorical columns through jobs and commands."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack import storage
from featpack.pipeline import Config, run, run_fit
from featpack.quantization import ConfigError, DataError
from featpack.storage import Output, RowStore, load_fit
from featpack.storage.categories import column, counts
from support.categories import by_frequency, clicks
from support.data import write_shards
from support.jobs import command, pack

NAMES = ["country", "shop", "tags"]


def values(store, name):
    return store.to_reader([name]).read_all()[name].to_pylist()


def category(folder, name, run=None):
    table = Output(folder).table()
    quality = table.read_quality(None if run is None else table.entry.runs[run])
    return next(each for each in quality.categories if each.name == name)


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord"])
def test_rows_store_codes_by_frequency(tmp_path, capsys, shard_format):
    table = clicks()
    store = pack(tmp_path, table, id="id", categorical=NAMES, format=shard_format)
    assert store.fit.feature_names == ["price"] and store.table.output.manifest.format_version == 2
    for name in NAMES:
        assert list(store.vocabulary(name)) == by_frequency(table[name].to_pylist())
        assert values(store, name) == table[name].to_pylist()
    codes = store.take(["country"])["country"]
    assert codes.type == pa.int8() and store.vocabulary("country")[codes] == table["country"].to_pylist()
    assert store.vocabulary("country").counts.tolist() == np.bincount(codes).tolist()
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_any_sharding_gives_the_same_fit_beyond_the_memory_bound(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    table = pa.table({"user": [f"u{number}" for number in random.integers(0, 4000, 6000)]})
    options = {"categorical": "user", "max_categories": 300}
    roomy = pack(tmp_path / "roomy", table, **options)
    assert list(roomy.vocabulary("user")) == by_frequency(table["user"].to_pylist(), 300)
    monkeypatch.setattr(counts, "MAX_HELD_BYTES", 4000)
    monkeypatch.setattr(counts, "_MAX_RUNS", 4)
    shuffled = table.take(random.permutation(len(table)))
    assert pack(tmp_path / "tight", shuffled, num_shards=13, **options).fit.fit_id == roomy.fit.fit_id
    storage.pack(iter(shuffled.to_batches(500)), tmp_path / "stream", **options)
    storage.pack(iter(shuffled.to_batches(500)), tmp_path / "reused", fit=tmp_path / "stream")
    run_fit(Config(statistics=[tmp_path / "reused"], output=tmp_path / "refit"))
    for name in ("stream", "refit"):
        assert load_fit(tmp_path / name).fit_id == roomy.fit.fit_id
    assert not [*tmp_path.rglob("spill/*"), *tmp_path.rglob("staged/*")]


def test_limits_by_column(tmp_path, capsys):
    table, source = clicks(), write_shards(tmp_path / "in", clicks())
    flags = ["--categorical", "country,shop", "--max-categories", "3,shop=off", "--min-count", "shop=4"]
    printed = command(capsys, "run", "--input", source, "--output", tmp_path / "out", "--workers", 1, *flags)
    store = RowStore(tmp_path / "out")
    assert list(store.vocabulary("country")) == [None, None, "jp", "us", "de"]
    assert list(store.vocabulary("shop")) == by_frequency(table["shop"].to_pylist(), min_count=4)
    expected = [{None: 0, "jp": 2, "us": 3, "de": 4}.get(value, 1) for value in table["country"].to_pylist()]
    assert store.take(["country"])["country"].to_pylist() == expected
    found = category(tmp_path / "out", "country")
    assert (found.size, found.distinct, found.unknown, found.missing) == (5, 7, expected.count(1), expected.count(0))
    assert f"country (5 codes, {found.unknown_share:.2%} unknown)" in printed.out


def test_the_fit_id_covers_the_vocabulary(tmp_path):
    ids = {pack(tmp_path / value, {"a": [1.0, 2], "c": [value] * 2}, categorical="c").fit.fit_id for value in "xy"}
    assert len(ids) == 2


def test_a_table_without_categories_has_no_trace_of_them(tmp_path):
    pack(tmp_path, clicks())
    assert Output(tmp_path / "out").manifest.format_version == 1
    assert not [path for path in (tmp_path / "out").rglob("*.json") if '"categor' in path.read_text()]


def test_csv_cells_stay_as_written(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("zip,size,v\n7,1.50,0.1\n7,1.5,0.2\n10,NA,0.3\n,1.50,0.4\n")
    (tmp_path / "b.csv").write_text("zip,size,v\n007,1.5,0.1\n7,2,0.2\n")
    run(Config(input=tmp_path / "a.csv", output=tmp_path / "out", categorical="zip,size", workers=1))
    run(Config(input=tmp_path / "b.csv", output=tmp_path / "out", append=True, workers=1))
    store = RowStore(tmp_path / "out")
    assert list(store.vocabulary("size"))[2:] == ["1.50", "1.5", "NA"] and store.fit.feature_names == ["v"]
    assert store.take(["zip"])["zip"].to_pylist() == [2, 2, 3, 0, 1, 2]
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0
    run(Config(input=tmp_path / "*.csv", output=tmp_path / "both", categorical="z*", features="v,z*", workers=1))
    assert list(load_fit(tmp_path / "both").vocabulary("zip"))[2:] == ["7", "007", "10"]


def test_json_lines_with_lists_and_struct_fields(tmp_path):
    rows = [
        {"tags": ["a", None], "geo": {"city": "x"}},
        {"tags": None, "geo": {"city": "y"}},
        {"tags": [], "geo": None},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(Config(input=tmp_path / "in.jsonl", output=tmp_path / "out", categorical="tags,geo.city", workers=1))
    store = RowStore(tmp_path / "out")
    assert store.take(["tags", "geo.city"]).to_pydict() == {"tags": [[2, 0], None, []], "geo.city": [2, 3, 0]}
    assert store.fit.codes(rows)["geo.city"].tolist() == [2, 3, 0]


def test_data_frame_types(tmp_path):
    frame = pd.DataFrame({"kind": pd.Categorical(["b", "a", "b"], ["z", "a", "b"]), "n": [3, None, 3]})
    frame["raw"], frame["flag"] = [b"\xff", b"\xff", None], [True, False, False]
    storage.pack(frame, tmp_path / "out", categorical="*")
    found = {name: list(each)[2:] for name, each in load_fit(tmp_path / "out").vocabularies.items()}
    assert found == {"kind": ["b", "a"], "n": [3], "raw": [b"\xff"], "flag": [False, True]}


def test_a_fraction_is_a_bad_row(tmp_path):
    with pytest.raises(DataError, match=r"\.parquet, row 1.*column 'c': 2.5 is not an exact integer"):
        pack(tmp_path, {"c": [[1.0, 3], [2.5]]}, sizes=[2], categorical="c")


@pytest.mark.parametrize("lean", [False, True])
def test_an_append_keeps_the_codes_and_judges_drift(tmp_path, capsys, lean):
    before = pack(tmp_path, clicks(), id="id", categorical=NAMES, lean=lean).fit
    same, other = clicks(seed=1, first_id=400), clicks(seed=2, first_id=800)
    other = other.set_column(2, "country", [["br"] * 100 + other["country"].to_pylist()[100:]])
    for name, table in (("same", same), ("other", other)):
        run(Config(input=write_shards(tmp_path / name, table), output=tmp_path / "out", append=True, workers=1))
    store = RowStore(tmp_path / "out")
    assert store.fit.fit_id == before.fit_id and values(store, "country")[400:800] == same["country"].to_pylist()
    assert [store.table.read_quality(run).drifted_features() for run in store.table.entry.runs] == [[], [], ["country"]]
    new = category(tmp_path / "out", "country", 2)
    assert new.unknown == 100 and new.unknown_share == 100 / (400 - other["country"].null_count)
    described = command(capsys, "inspect", tmp_path / "out", "--json").json
    assert described["categories"][0]["unknown"] == 100 and described["passed_through"] == ["id"]
    assert any("country" in warning and "unknown" in warning for warning in described["warnings"])


def test_a_long_tail_of_new_values_is_no_drift(tmp_path):
    first, second = (pa.table({"c": np.random.default_rng(seed).zipf(1.2, 5000)}) for seed in (0, 1))
    storage.pack(first, tmp_path / "a", categorical="c")
    storage.pack(second, tmp_path / "b", fit=tmp_path / "a")
    found = category(tmp_path / "b", "c")
    assert found.unknown_share > 0.15 and found.drifted is False and found.drift < 0.03
    assert found.expected_unknown_share == pytest.approx(found.unknown_share, abs=0.03)


def test_statistics_of_parts_give_the_vocabulary_of_the_whole(tmp_path):
    table = clicks()
    for index in range(2):
        source = write_shards(tmp_path / f"in{index}", table[200 * index :][:200])
        run_fit(Config(input=source, output=tmp_path / str(index), categorical=NAMES, max_categories=2, workers=1))
    run_fit(Config(statistics=[tmp_path / "0", tmp_path / "1"], output=tmp_path / "both", max_categories=9))
    assert list(load_fit(tmp_path / "both").vocabulary("shop")) == by_frequency(table["shop"].to_pylist(), 9)
    assert not Output(tmp_path / "both").table().read_quality().warnings


def test_statistics_that_were_cut_warn(tmp_path, monkeypatch):
    monkeypatch.setattr(column, "DEFAULT_MAX_CATEGORIES", 5)
    for name in "ab":
        storage.pack(clicks(), tmp_path / name, categorical="shop", max_categories=5)
    run_fit(Config(statistics=[tmp_path / "a", tmp_path / "b"], output=tmp_path / "both"))
    assert "only the most frequent values of shop" in str(Output(tmp_path / "both").table().quality()["warnings"])


@pytest.mark.parametrize("has_rare", [False, True])
def test_a_sample_that_lacks_a_category_is_not_kept(tmp_path, has_rare):
    countries = ["jp", "us", "jp"] * 2000
    countries[2500] = "de" if has_rare else "jp"
    store = pack(tmp_path, {"country": countries}, categorical="country", fit_rows=60)
    assert (store.table.entry.fit_rows is None) == has_rare and values(store, "country") == countries
    assert store.vocabulary("country").counts.sum() == 6000


def test_plan_report_and_decode(tmp_path, capsys):
    table = clicks()
    pack(tmp_path, table.append_column("y", [["no", "yes"] * 200]), label="y", categorical=[*NAMES, "y"])
    for arguments in ([tmp_path / "out"], ["--input", tmp_path / "in", "--categorical", "country", "--workers", 1]):
        planned = command(capsys, "plan", *arguments, "--json").json
        assert planned["tables"]["default"]["categorical"]["country"] == 9
        assert "country" in planned["config"]["categorical"]
    assert command(capsys, "report", tmp_path / "out", "--output", tmp_path / "r.html").status == 0
    assert "Categorical columns" in (tmp_path / "r.html").read_text()
    command(capsys, "decode", tmp_path / "out", "--output", tmp_path / "d.parquet")
    assert pq.read_table(tmp_path / "d.parquet", columns=NAMES).to_pydict() == table.select(NAMES).to_pydict()


def test_verify_finds_a_changed_category(tmp_path, capsys):
    pack(tmp_path, {"c": ["a", "b", "a"]}, categorical="c")
    found = command(capsys, "verify", tmp_path / "out", "--source", write_shards(tmp_path / "b", {"c": ["a"] * 3}))
    assert found.status and "column 'c': the source's code is 2" in found.out + found.err


def test_an_output_as_input_keeps_its_categories(tmp_path):
    table = clicks()
    limits = {"country": 3, "shop": 2}
    first = pack(tmp_path, table, id="id", categorical=NAMES, keep="shop", max_categories=limits)
    run(Config(input=tmp_path / "out", output=tmp_path / "again", bits=4, workers=1))
    second = RowStore(tmp_path / "again")
    assert second.fit.vocabularies == first.fit.vocabularies
    assert second.take(["shop", "shop.original", "tags"]) == first.take(["shop", "shop.original", "tags"])
    warnings = str(second.table.quality()["warnings"])
    assert "values of country that its vocabulary lacks" in warnings and "values of shop" not in warnings


def test_a_label_has_codes_and_new_rows_may_lack_it(tmp_path):
    table = {"a": [1.0, 2, 3], "y": ["cat", "dog", "dog"]}
    store = pack(tmp_path, table, label="y", categorical="y")
    assert store.take(["y"])["y"].to_pylist() == [3, 2, 2]
    assert store.table.class_means()["label"].to_pylist() == ["cat", "dog"]
    storage.pack({"a": [1.0]}, tmp_path / "new", fit=tmp_path / "out")
    assert RowStore(tmp_path / "new").take(["y"])["y"].to_pylist() == [0] and store.fit.codes({"a": 1.0}) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "id", "categorical": "id"}, "the --id and must stay exact"),
        ({"src": "id", "dst": "shop", "categorical": "shop"}, "the --dst and must stay exact"),
        ({"categorical": "contry"}, "no column 'contry'.*country"),
        ({"categorical": "country", "drop": "country"}, "--drop names country"),
        ({"categorical": "country", "min_count": "shop=2"}, "no categorical column 'shop'"),
        ({"categorical": "country", "max_categories": 0}, "max_categories"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        storage.pack(clicks(), tmp_path / "out", **options)


def test_a_reused_fit_refuses_other_options_and_columns(tmp_path):
    storage.pack(clicks(), tmp_path / "a", categorical="country")
    for options, message in (({"categorical": "shop"}, "has country"), ({"min_count": 3}, "3 for country")):
        with pytest.raises(ConfigError, match=message):
            storage.pack(clicks(), tmp_path / "b", fit=tmp_path / "a", **options)
    with pytest.raises(DataError, match="needs the categorical column 'country'"):
        storage.pack(clicks().drop_columns("country"), tmp_path / "b", fit=tmp_path / "a")


def test_serving_gives_the_stored_codes_for_any_form_of_request(tmp_path):
    table = clicks(30)
    store = pack(tmp_path, table, categorical=NAMES)
    fit, stored = load_fit(tmp_path / "out"), store.take(NAMES).to_pydict()
    stored["tags"] = [tags + [0] * (3 - len(tags)) for tags in stored["tags"]]
    for request in (table, table.to_pandas(), table.to_pydict(), table.to_pylist()):
        assert {name: codes.tolist() for name, codes in fit.codes(request).items()} == stored
    for row in range(30):
        for request in (table.to_pylist()[row], table.to_pandas().iloc[row]):
            one = {name: codes.tolist() for name, codes in fit.codes(request).items()}
            tags = [code for code in stored["tags"][row] if code] or [0]
            assert one == {"country": [stored["country"][row]], "shop": [stored["shop"][row]], "tags": [tags]}
    assert fit.codes({"country": "xx", "shop": None, "tags": ["new"]})["tags"].tolist() == [[1]]
    with pytest.raises(DataError, match="needs the column 'tags'"):
        fit.codes({"country": "jp", "shop": 1})
