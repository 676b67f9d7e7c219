"""No row is lost to a header or a quote."""

import gzip

import pandas as pd
import pytest

from featpack.quantization import ConfigError, DataError
from featpack.storage.sources import InputOptions
from support.inputs import advised, put, read, refusal


@pytest.mark.parametrize(
    "first", ["0,100,200,-0.8", "3,1,2,7", "7,7,7,7", "u1,5,9,0.5", "0,NA,NA,NA", "5,,,", "0,1,2,0.5", "true,1,0,1"]
)
def test_a_first_row_of_data_is_never_a_header(tmp_path, first):
    lead = {"u": "u2", "t": "false"}.get(first[0], "4")
    path = put(tmp_path / "a.csv", f"{first}\n" + f"{lead},101,201,2\n{lead},102,202,0.5\n")
    assert "--no-header" in refusal(path)
    got = read(path, no_header=True, parts=5)
    assert (got.table.shape, got.problems) == ((3, 4), [])


@pytest.mark.parametrize("header", ["0,1,2", ",0,1", "1,2,3", "RI,Na,Mg", "2019,2020,2021", "age,10,50"])
def test_names_that_are_numbers_stay_a_header(tmp_path, header):
    got = read(put(tmp_path / "a.csv", f"{header}\n0.5,1.5,2.5\n"))
    assert (got.table.shape, got.notes) == ((1, 3), [])


def test_a_doubtful_header_is_settled_by_an_option(tmp_path):
    path = put(tmp_path / "a.csv", "400.5,401.5\n0.1,0.2\n")
    assert "--has-header" in refusal(path)
    assert read(path, has_header=True).columns == {"400.5": [0.1], "401.5": [0.2]}
    assert "--no-header" in read(put(path, "0,1\n0,2\n1,2\n")).notes[0]


@pytest.mark.parametrize("mark", ["\t", ","])
def test_the_first_row_may_end_in_empty_fields(tmp_path, mark):
    rows = [["1", "", "ab", "", ""], ["0", "5", "cd", "ef", ""], ["1", "6", "", "gh", "ij"]]
    path = put(tmp_path / "a.txt", "".join(mark.join(row) + "\n" for row in rows))
    assert "--no-header" in refusal(path)
    got = read(path, no_header=True, parts=4)
    assert (got.columns["f1"], got.columns["f4"], got.problems) == ([None, 5, 6], [None, None, "ij"], [])


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("0.5,1,\n1.5,2,\n", [0.5, 1]),
        ("a;b|c,0.5\nd,1.5\ne,2.5\n", ["a;b|c", 0.5]),
        ('"a;b",0.5\n"c;d",1.5\n', ["a;b", 0.5]),
        ("a, b\t0.5\nc, d\t1.5\n", ["a, b", 0.5]),
        ("|,0.5\nd,1.5\ne,2.5\n", ["|", 0.5]),
    ],
)
def test_no_header_works_whatever_the_first_row_holds(tmp_path, content, first):
    got = read(put(tmp_path / "a.csv", content), no_header=True)
    assert (list(got.table.to_pylist()[0].values()), len(got.table)) == (first, content.count("\n"))


@pytest.mark.parametrize("titles", [['"Best', "b", 'a 12"'], ['"Best', "b", '"Next']])
def test_stray_quotes_cannot_swallow_rows(tmp_path, titles):
    path = put(tmp_path / "a.tsv", "id\ttitle\ts\n" + "".join(f"{i}\t{t}\t0.5\n" for i, t in enumerate(titles)))
    assert "line 2 opens a quote" in (message := refusal(path)) and "--quote none" in message
    assert read(path, quote="none", parts=9).columns["title"] == titles


def test_a_value_may_hold_lines_that_look_like_rows(tmp_path):
    path = put(tmp_path / "a.csv", 'id,t,s\n1,"a,0.5\n2,b",0.5\n')
    assert "--quote '\"'" in refusal(path)
    assert read(path, quote='"').columns["t"] == ["a,0.5\n2,b"]


def test_quotes_that_a_value_loses_get_a_warning(tmp_path):
    path = put(tmp_path / "a.tsv", 't\ts\n"Weird Al" sings\t0.5\n')
    assert "line 2" in read(path).notes[0] and "--quote none" in read(path).notes[0]
    got = read(path, quote="none")
    assert (got.columns["t"], got.notes) == (['"Weird Al" sings'], [])


@pytest.mark.parametrize("title", ['A "big" box', 'a 12"', '"', 'say "a", "b"', 'a "b"\nc'])
def test_backslashes_before_quotes_as_spark_writes_them(tmp_path, title):
    cell = title.replace('"', '\\"')
    path = put(tmp_path / "a.csv", f'id,title,s\n0,x,0.5\n1,"{cell}",1.5\n2,"c:\\\\",2.5\n')
    assert "--escape '\\'" in refusal(path)
    got = read(path, escape="\\", parts=20)
    assert (got.columns["title"], got.problems) == (["x", title, "c:\\"], [])


def test_another_quote(tmp_path):
    path = put(tmp_path / "a.csv", "'t','s'\n'a,\nb',0.5\n\"c,1.5\n")
    assert read(path, quote="'", parts=9).columns == {"t": ["a,\nb", '"c'], "s": [0.5, 1.5]}


WORDS = [",", "the", '"', ";", "|", "null", '""', "'s", "-", "2", "\xa0", "\\", '"a']


@pytest.mark.parametrize(("head", "end"), [("", ""), (f"{len(WORDS)} 2\n", " ")], ids=["glove", "fasttext"])
@pytest.mark.parametrize("name", ["a.txt", "a.vec", "a.vec.gz"])
def test_word_vectors_read_with_the_options_of_one_message(tmp_path, name, head, end):
    content = (head + "".join(f"{word} {i}.5 -1e-05{end}\n" for i, word in enumerate(WORDS))).encode()
    path = put(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    got = read(path, parts=7, **advised(refusal(path)))
    assert got.columns == {"f0": WORDS, "f1": [i + 0.5 for i in range(len(WORDS))], "f2": [-1e-5] * len(WORDS)}
    assert (got.problems, got.notes) == ([], [])


def test_a_matrix_from_savetxt(tmp_path):
    path = put(tmp_path / "a.txt", "1.000e+00 2.500e+00\n3.000e+00 4.500e+00\n")
    assert read(path, **advised(refusal(path))).columns == {"f0": [1, 3], "f1": [2.5, 4.5]}


@pytest.mark.parametrize(
    "given",
    [{"quote": "ab"}, {"escape": ""}, {"quote": ";", "delimiter": ";"}, {"has_header": True, "no_header": True}],
)
def test_bad_options(given):
    with pytest.raises(ConfigError, match=next(iter(given)).replace("_", "-")):
        InputOptions(**given)


def test_a_number_above_the_header_is_a_title(tmp_path):
    with pytest.raises(DataError, match="--skip-rows"):
        read(put(tmp_path / "a.csv", "2024\na,b\n0.5,1\n"))


@pytest.mark.parametrize(
    "content", ["5\n0.5\n1.5\n", "u0,5\nu1,0.5\n", "u0,0\nu1,0.5\n", "0,1\n1,0.5\n", "u0,,x\nu1,0.5,y\n"]
)
def test_a_short_first_row_that_passes_for_names_gets_a_warning(tmp_path, content):
    path = put(tmp_path / "a.csv", content)
    assert "--no-header" in read(path).notes[0]
    assert len(read(path, no_header=True).table) == content.count("\n")


@pytest.mark.parametrize("first", ["0,0,0", "u0,,"])
def test_a_first_row_of_zeros_or_blanks_is_data(tmp_path, first):
    path = put(tmp_path / "a.csv", f"{first}\n0.5,1.5,2.5\n")
    assert "--no-header" in refusal(path)
    assert read(path, no_header=True).columns["f2"][1] == 2.5


@pytest.mark.parametrize("names", [["0"], ["0", "1"], ["[0, 10]", "[10, 20]"], ["(0.5, 1.0]", "(1.0, 2.0]"]])
def test_names_that_pandas_gives_are_a_header(tmp_path, names):
    pd.DataFrame([[0.5] * len(names)], columns=names).to_csv(tmp_path / "a.csv", index=False)
    got = read(tmp_path / "a.csv")
    assert (got.columns, got.notes) == ({name: [0.5] for name in names}, [])


@pytest.mark.parametrize("names", ["0 1", "0 1 2", "id 0 1"])
def test_spaced_columns_keep_a_header_of_numbers(tmp_path, names):
    path = put(tmp_path / "a.txt", f"{names}\n{' '.join('0.5' for _ in names.split())}\n")
    assert read(path, **advised(refusal(path))).columns == {name: [0.5] for name in names.split()}
