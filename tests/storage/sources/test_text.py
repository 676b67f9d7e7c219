import gzip
import json

import pyarrow as pa
import pytest

from featpack.quantization import ConfigError, DataError
from featpack.storage.sources import InputOptions
from support.inputs import put, read

CLEAN = 'id,a,v,name\n007,0.5,"[0.1, 0.2]",NA\n8,,"[3, 4e1]",é b\n9,2,,\n'
COLUMNS = {"id": ["007", "8", "9"], "a": [0.5, None, 2], "v": [[0.1, 0.2], [3, 40], None], "name": ["NA", "é b", None]}
NAMED = {"id": "id", "features": ("a", "v"), "exact": ("name",)}


def separated(mark):
    return CLEAN.replace(", ", "~").replace(",", mark).replace("~", ", ")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        separated(";"),
        separated("\t").replace('"', ""),
        separated(" , "),
        "\n,,,\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,,\n"),
        "|||\n" + separated("|"),
        CLEAN.replace("\n", "\n  \n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("\n", ",\n").replace("name,", "name"),
        CLEAN.replace("NA\n", "NA,,\n"),
        CLEAN.replace("id,a,v,name", '" ID",A ,V,Name'),
        CLEAN.replace("[0.1, 0.2]", "[ 0.1  0.2 ]"),
        *(CLEAN.replace("8,,", f"8,{word},") for word in ("NA", " n/a ", "NULL", "None", "NaN", "\\N", "#N/A", "?")),
        gzip.compress(CLEAN.encode()),
    ],
)
@pytest.mark.parametrize("parts", [1, 40])
def test_untidy_csv_gives_the_clean_result(tmp_path, content, parts):
    got = read(put(tmp_path / "a.csv", content), parts=parts, **NAMED)
    assert (got.columns, got.problems) == (COLUMNS, [])


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), r"line 3 is not UTF-8.*--encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        ("Report\n\n" + CLEAN, "--skip-rows", {"skip_rows": 1}),
        ("Report,,,\n" + CLEAN, "--skip-rows", {"skip_rows": 1}),
        ("Report, 2024\nby us\n" + CLEAN, "--skip-rows", {"skip_rows": 2}),
        (separated(":"), "--delimiter", {"delimiter": ":"}),
    ],
)
def test_a_refusal_names_the_option_that_then_works(tmp_path, content, message, options):
    path = put(tmp_path / "a.csv", content)
    with pytest.raises(DataError, match=rf"a\.csv.*{message}"):
        read(path)
    assert read(path, parts=3, **options).columns == COLUMNS


def test_a_title_above_semicolons_and_a_missing_header(tmp_path):
    with pytest.raises(DataError, match="--skip-rows"):
        read(put(tmp_path / "a.csv", "Report\na;b\n0.5;1\n"))
    with pytest.raises(DataError, match="--no-header"):
        read(put(tmp_path / "a.csv", "1,0.5\n2,1.5\n"))
    assert read(tmp_path / "a.csv", no_header=True, parts=9).columns == {"f0": [1, 2], "f1": [0.5, 1.5]}


@pytest.mark.parametrize(("line", "warned"), [("u1,7,0.5", True), ("0,1,2", False), ("a,1,2", False)])
def test_a_header_that_could_be_data_gets_a_warning(tmp_path, line, warned):
    notes = read(put(tmp_path / "a.csv", f"{line}\n4,5,0.5\n")).notes
    assert any("--no-header" in note for note in notes) == warned


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a,b\n0.5,1\nNA,NA\n1.5,2\n"),
        ("a.csv", "a,b\n0.5,1\n\n \n,NA\n1.5,2\n\n"),
        ("a.csv", 'a\n0.5\n""\n1.5\n'),
        ("a.jsonl", '{"a": 0.5}\n{}\n\n{"a": 1.5}\n'),
        ("a.jsonl", '{"a": 0.5}\n{"a": null}\n{"a": 1.5}\n'),
    ],
)
@pytest.mark.parametrize("parts", [1, 20])
def test_a_row_of_missing_values_is_a_row(tmp_path, name, content, parts):
    got = read(put(tmp_path / name, content), parts=parts)
    assert (got.columns["a"], got.problems, got.empty_rows) == ([0.5, None, 1.5], [], 0)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b\n0.5,1\n,\n\n1.5,2\n,\n", {}),
        ('a,b\n0.5,1\n"",""\n \n1.5,2\n , ,\n', {}),
        ("a\n0.5\n\n1.5\n\n", {}),
        ("a\r\n0.5\r\n \r\n1.5\r\n,", {}),
        (",\n0.5,1\n,\n1.5,2\n", {"no_header": True}),
        ("\n0.5\n\n1.5\n", {"no_header": True}),
    ],
)
@pytest.mark.parametrize("parts", [1, 20])
def test_an_empty_row_that_could_be_data_is_counted(tmp_path, content, options, parts):
    got = read(path := put(tmp_path / "a.csv", content), parts=parts, **options)
    assert (got.table[0].to_pylist(), got.problems, got.empty_rows) == ([0.5, 1.5], [], 2)
    kept = read(path, parts=parts, keep_empty_rows=True, **options)
    expected = [None, 0.5, None, 1.5] if options else [0.5, None, 1.5, None]
    assert (kept.table[0].to_pylist(), kept.problems, kept.empty_rows) == (expected, [], 0)


def test_a_first_value_may_be_missing_without_a_header(tmp_path):
    assert read(put(tmp_path / "a.csv", '""\n0.5\n'), no_header=True, parts=5).columns == {"f0": [None, 0.5]}


def test_a_file_is_never_skipped_in_silence(tmp_path):
    put(tmp_path / "1.csv", "::\n||\na:b\n0.5:1\n")
    put(tmp_path / "2.csv", ":\n")
    got = read(tmp_path, delimiter=":")
    assert (got.columns["a"], got.notes) == ([0.5], [f"Skipped as having only empty rows: {tmp_path / '2.csv'}."])


def test_a_decimal_comma(tmp_path):
    path = put(tmp_path / "a.csv", "a;v\n1,5;[0,1, 2]\n2;[1, 2]\n1.234;\n")
    assert "line 2 (row 0" in read(path).problems[0] and "--decimal" in read(path).problems[0]
    got = read(path, decimal=",")
    assert got.columns == {"a": [1.5, 2, None], "v": [[0.1, 2], [1, 2], None]}
    assert len(got.problems) == 1 and "line 4" in got.problems[0]


@pytest.mark.parametrize("cell", ["oops", '"1,234.5"', "0x10", "5.5%", "1.2.3"])
def test_a_stray_word_is_a_bad_row_and_never_makes_text(tmp_path, cell):
    path = put(tmp_path / "a.csv", f"a,b\n1.5,1\n\n{cell},2\n2.5,3\n")
    got = read(path)
    assert got.columns["a"] == [1.5, None, 2.5]
    assert len(got.problems) == 1 and "line 4 (row 1, counting from 0), a: " in got.problems[0]
    assert read(path, only=["b"]).problems == got.problems
    assert not read(path, dropped=("a",), only=["b"]).problems
    assert read(path, text_columns="a").columns["a"][0] == "1.5"


def test_missing_can_be_spelt_by_the_user(tmp_path):
    assert read(put(tmp_path / "a.csv", "a\n-999\nx\n.5"), missing="-999,x").columns == {"a": [None, None, 0.5]}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ("1 -2", pa.int64()),
        ("1 9223372036854775807", pa.int64()),
        ("1 18446744073709551615", pa.uint64()),
        ("1 18446744073709551616", pa.string()),
        ("1 02", pa.string()),
        ("1 2 x", pa.string()),
        ("1 1e3", pa.float64()),
        ("True false", pa.bool_()),
        ("2020-01-01 10.0.0.1", pa.string()),
        ("[1] [2]", pa.list_(pa.int64())),
    ],
)
def test_the_type_of_a_column(tmp_path, cells, kind):
    got = read(put(tmp_path / "a.csv", "a,b\n" + "".join(f"{cell},0.5\n" for cell in cells.split())))
    assert (got.table["a"].type, got.table["a"].null_count, got.problems) == (kind, 0, [])


def test_an_id_is_never_a_float(tmp_path):
    assert read(put(tmp_path / "a.csv", "id,a\n1.10,1\n1e5,2\n"), id="id").columns["id"] == ["1.10", "1e5"]


@pytest.mark.parametrize(
    ("name", "head", "line"), [("a.csv", "n,id\n", "{},{}\n"), ("a.jsonl", "", '{{"n": {}, "id": {}}}\n')]
)
def test_a_feature_that_looks_like_integers_until_late(tmp_path, name, head, line):
    early, late = "".join(line.format(i, i) for i in range(30_000)), line.format(0.5, '"007"')
    small = {"sample_rows": 1, "batch_rows": 9999}
    for given in (small, {"batch_rows": 9999}):
        got = read(put(tmp_path / name, head + early + late), id="id", **given)
        assert (got.columns["n"][-1], got.columns["id"][-1], got.problems) == (0.5, "007", [])
    path = put(tmp_path / name, head + early + line.format(0.5, 1) + early)
    assert read(path, features=("n",), **small).columns["n"][30_000] == 0.5
    (problem,) = read(path, parts=3, **small).problems
    assert f"line {30_001 + bool(head)}," in problem and "--features" in problem


def test_quoted_line_ends_are_one_row_wherever_the_file_is_cut(tmp_path):
    path = put(tmp_path / "a.csv", "t,a\n" + '"one\n2,""3""",0.5\n5" disk,1\n' * 5000 + "x,oops\n")
    got = read(path, parts=5, sample_rows=1, batch_rows=9999)
    assert (got.pieces, got.columns["t"][:-1]) == (5, ['one\n2,"3"', '5" disk'] * 5000)
    assert "line 15002," in got.problems[0]


def test_a_split_inside_a_quote_that_the_sample_missed_is_an_error(tmp_path):
    rows = "x,0.5\n" * 30_000
    path = put(tmp_path / "a.csv", f't,a\n{rows}"{"y,1.5" + chr(10) * 50}z",2\n{rows}')
    with pytest.raises(DataError, match="--sample-rows"):
        read(path, parts=2, sample_rows=1, batch_rows=9999)
    assert len(read(path, parts=2, sample_rows=10**5, batch_rows=9999).table) == 60_001


@pytest.mark.parametrize("rest", ["2,b\n", '2,b\n3,"c"\n'])
def test_an_open_quote_cannot_swallow_rows(tmp_path, rest):
    with pytest.raises(DataError, match="line 2 opens a quote"):
        read(put(tmp_path / "a.csv", f'a,t\n1,"a\n{rest}'))


def test_rows_of_the_wrong_length_keep_their_place(tmp_path):
    got = read(put(tmp_path / "a.csv", "a,b\n1,2\n3\n4,5\n6,7,8\n9,1\n"), batch_rows=2)
    assert got.columns["a"] == [1, None, 4, None, 9]
    assert [problem.split(", ")[1] for problem in got.problems] == ["line 3 (row 1", "line 5 (row 3"]


def test_shards_match_by_name_and_duplicates_are_refused(tmp_path):
    put(tmp_path / "1.csv", "emb_0,b\n1,\n")
    put(tmp_path / "2.tsv", "B\tEMB_0\n0.5\t2.5\n")
    put(tmp_path / "3.csv", "emb_0,b\n")
    assert read(tmp_path).columns == {"emb_0": [1, 2.5], "b": [None, 0.5]}
    assert read(tmp_path / "2.tsv", features=("emb_*",)).table.column_names == ["B", "emb_0"]
    assert read(put(tmp_path / "4.csv", ",a,A\n0,1,2\n")).columns == {"column_0": [0], "a": [1], "A": [2]}
    with pytest.raises(DataError, match="duplicate column names: 'a'"):
        read(put(tmp_path / "4.csv", "a,a \n1,2\n"))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
def test_a_line_past_the_limit_is_refused(tmp_path, name):
    content = gzip.compress(b"a\n") + gzip.compress(b"1" * 2**20) * 1000
    with pytest.raises(DataError, match="line 2 is longer than the limit of 64 MiB"):
        read(put(tmp_path / name, content))


@pytest.mark.parametrize("given", [{"delimiter": ";;"}, {"encoding": "rot13"}, {"encoding": "x"}, {"width": 0}])
def test_bad_options(given):
    with pytest.raises(ConfigError, match=next(iter(given))):
        InputOptions(**given)


RECORDS = [{"id": "007", "a": 0.5, "v": [1, 2.5], "day": "2020-01-01"}, {"id": "8", "a": None, "v": None, "day": None}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.rstrip(),
        LINES.replace("\n", "\r\n \r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace('"a": null', '"a": "NA"'),
        LINES.replace('"a": null, ', ""),
        LINES.replace('"a": null', '" A": null'),
        LINES.replace('"a"', '"A"').replace("0.5", '" 0.5"'),
        LINES.replace('"8"', "8"),
        gzip.compress(LINES.encode()),
    ],
)
@pytest.mark.parametrize("parts", [1, 30])
def test_untidy_json_lines_give_the_clean_result(tmp_path, content, parts):
    got = read(put(tmp_path / "part-0", content), parts=parts, id="id", features=("a", "v"))
    assert (got.table.to_pylist(), got.problems) == (RECORDS, [])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"a": "oops"}', "a: 'oops' is not a number"),
        ('{"a": true}', "a: True is not a number"),
        ('{"v": [1, "x"]}', "v: 'x' is not a number"),
        ('{"v": 3}', "v: 3 is not a list"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('{"a": 1} {"a": 2}', "not one JSON object"),
        ('{"a": 1', "not one JSON object"),
        ("null", "not one JSON object"),
        ('{"day": "\\ud800"}', "day: "),
        ('{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "not one JSON object"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_json_line_keeps_its_place(tmp_path, line, problem):
    got = read(put(tmp_path / "a.jsonl", f"{LINES}\n{line}\n{LINES}"))
    assert got.table.to_pylist()[3:] == RECORDS
    assert len(got.problems) == 1 and "line 4 (row 2," in got.problems[0] and problem in got.problems[0]


def test_json_objects_give_dotted_columns_and_a_late_key_is_reported(tmp_path):
    lines = '{"user": {"age": 1.5, "tags": ["a"]}, "meta": {"n": 1}}\n' * 3000
    path = put(tmp_path / "a.jsonl", lines + '{"new": 1}\n' + lines)
    got = read(path, sample_rows=1, batch_rows=9999)
    assert got.table[:1].to_pylist() == [{"user.age": 1.5, "user.tags": ["a"], "meta": {"n": 1}}]
    assert len(got.problems) == 1 and "line 3001" in got.problems[0] and "new: the sample" in got.problems[0]
    assert read(path, batch_rows=9999).columns["new"][3000] == 1


def test_records_that_leave_out_their_nulls_keep_the_order_of_keys(tmp_path):
    put(tmp_path / "1.jsonl", '{"c": 1}\n{"b": 1, "c": 1, "d": 1}\n')
    put(tmp_path / "2.jsonl", '{"a": 1, "b": 1}\n')
    assert read(tmp_path).table.column_names == ["a", "b", "c", "d"]


@pytest.mark.parametrize("indent", [None, 1])
def test_one_json_document_is_refused(tmp_path, indent):
    with pytest.raises(DataError, match="not JSON Lines"):
        read(put(tmp_path / "a.json", json.dumps(RECORDS, indent=indent)))
